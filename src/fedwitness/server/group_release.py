"""Handing a client the models of all groups, since only their vote is certified."""

from pathlib import Path

from torch import nn

from fedwitness.errors import InputError
from fedwitness.evidence.groups import folder_of, run_folders
from fedwitness.server.release import release


def release_groups(
    run: Path, client: str, out: Path, *, model: nn.Module | None = None, new_client: bool = False
) -> list[Path]:
    """Write a marked copy from each group, named after it. That gives the client no say in the group."""
    folders, own = run_folders(run), folder_of(run, client)
    if len(folders) == 1:
        raise InputError(f"{run} has no groups. Leave out --every-group.")
    if out.exists() and not out.is_dir():
        raise InputError(f"With --every-group, --out must name a folder, and {out} is a file.")
    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Its own group comes first, since only that one knows whether the name is right, or was revoked.
    return [
        release(
            each, client, out / f"{each.name}.safetensors", model=model, new_client=new_client or each != own
        )
        for each in sorted(folders, key=lambda each: each != own)
    ]
