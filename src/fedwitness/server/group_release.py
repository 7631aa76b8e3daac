"""Handing a client the models of all groups, since only their vote is certified."""

from pathlib import Path
from typing import Any

from fedwitness.errors import InputError
from fedwitness.evidence.groups import folder_of, run_folders
from fedwitness.evidence.run_folder import RunFolder
from fedwitness.server.release import Which, choose, release


def release_groups(
    run: Path, client: str, out: Path, *, new_client: bool = False, round: Which = None, **options: Any
) -> list[Path]:
    """Write a marked copy from each group, named after it. That gives the client no say in the group.

    `options` are those of `release`. The round "best" is each group's own.
    """
    folders, own = run_folders(run), folder_of(run, client)
    if len(folders) == 1:
        raise InputError(f"{run} has no groups. Leave out --every-group.")
    if out.exists() and not out.is_dir():
        raise InputError(f"With --every-group, --out must name a folder, and {out} is a file.")
    for each in folders:  # so that a group without that round is found before any copy is recorded
        choose(RunFolder.open(each), round, options.get("metric"), options.get("direction"))
    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Its own group comes first, since only that one knows whether the name is right, or was revoked.
    return [
        release(
            each,
            client,
            out / f"{each.name}.safetensors",
            new_client=new_client or each != own,
            round=round,
            **options,
        )
        for each in sorted(folders, key=lambda each: each != own)
    ]
