"""A run of disjoint groups: a parent folder that holds one ordinary run for each group."""

import re
from pathlib import Path

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.run_folder import RunFolder
from fedwitness.settings import Settings

GROUPS = "groups"
_NAME = re.compile(r"\d+-of-([1-9]\d{0,3})")


def group_folder(parent: Path, group: int, groups: int) -> Path:
    """Give the folder of one group's run."""
    return parent / GROUPS / f"{group:0{len(str(groups))}}-of-{groups}"


def group_counts(parent: Path) -> set[int]:
    """How many groups the folders in `parent` say that there are."""
    return {int(match[1]) for path in (parent / GROUPS).glob("*") if (match := _NAME.fullmatch(path.name))}


def group_runs(settings: Settings, parent: Path) -> dict[Path, Settings]:
    """Where each group is trained, and its settings. `parent` is new, empty, or holds these groups."""
    groups, found = settings.clients.groups, group_counts(parent)
    if found - {groups} or (parent / paths.LEDGER).exists():
        raise InputError(
            f"{parent} was started with {max(found - {groups}, default='no')} groups, not {groups}."
        )
    if not found and parent.exists() and (not parent.is_dir() or any(parent.iterdir())):
        raise InputError(f"{parent} is not an empty folder. A run needs one of its own.")
    clients = (settings.clients.model_copy(update={"group": group}) for group in range(groups))
    return {
        group_folder(parent, group, groups): settings.model_copy(update={"clients": own})
        for group, own in enumerate(clients)
    }


def run_folders(folder: str | Path) -> list[Path]:
    """The runs of the folder's groups, or the folder itself if it has none."""
    folder = Path(folder)
    counts = group_counts(folder)
    if (folder / paths.LEDGER).exists() or not counts:
        return [folder]
    if len(counts) > 1:
        raise EvidenceError(f"{folder / GROUPS} mixes the groups of different runs.")
    (count,) = counts
    folders = [group_folder(folder, group, count) for group in range(count)]
    if missing := next((each for each in folders if not each.is_dir()), None):
        raise EvidenceError(f"{missing} is missing. Restore it, or resume the run.")
    return folders


def folder_of(folder: str | Path, client: str) -> Path:
    """The run that has this client, or else the first."""
    first, *others = run_folders(folder)
    return next((each for each in others if client in RunFolder.open(each).clients), first)
