"""One run for each disjoint group of clients, all on one start of the backend."""

from collections.abc import Callable, Mapping
from pathlib import Path

from flwr.serverapp import Grid

from fedwitness.data import Dataset
from fedwitness.errors import InputError
from fedwitness.evidence.groups import group_counts, group_folder
from fedwitness.settings import Settings
from fedwitness.simulation.backends import run_federation
from fedwitness.simulation.nodes import client_name

Clients = tuple[Grid, Mapping[int, str]]


def simulate_groups(
    settings: Settings,
    out: Path,
    resume: bool,
    data: Dataset,
    simulate_one: Callable[[Settings, Path, Clients], object],
) -> Path:
    groups, found = settings.clients.groups, group_counts(out)
    if found and not resume:
        raise InputError(f"{out} already holds a run. Resume it, or choose another folder.")
    if found - {groups}:
        raise InputError(f"{out} was started with {max(found - {groups})} groups, not {groups}.")
    if not found and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. A run needs one of its own.")

    def serve(grid: Grid, names: Mapping[int, str]) -> None:
        for group in range(groups):
            clients = settings.clients.model_copy(update={"group": group})
            members = set(map(client_name, clients.members))
            nodes = {node: name for node, name in names.items() if name in members}
            own = settings.model_copy(update={"clients": clients})
            simulate_one(own, group_folder(out, group, groups), (grid, nodes))

    run_federation(settings, serve, dataset=data)
    return out
