"""One run for each disjoint group of clients, all on one start of the backend."""

from collections.abc import Callable, Mapping
from pathlib import Path

from flwr.serverapp import Grid

from fedwitness.data import Dataset
from fedwitness.errors import InputError
from fedwitness.evidence.creation import is_run
from fedwitness.evidence.groups import GROUPS, group_runs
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
    """Train each group's run with `simulate_one`, on clients that are started once."""
    if not resume and any(map(is_run, (out / GROUPS).glob("*"))):
        raise InputError(f"{out} already holds a run. Resume it, or choose another folder.")
    runs = group_runs(settings, out)

    def serve(grid: Grid, names: Mapping[int, str]) -> None:
        for folder, own in runs.items():
            members = set(map(client_name, own.clients.members))
            simulate_one(own, folder, (grid, {node: name for node, name in names.items() if name in members}))

    run_federation(settings, serve, dataset=data, run=out)
    return out
