"""A user's own Flower app on simulated nodes."""

from collections.abc import Callable
from pathlib import Path

from flwr.clientapp import ClientApp

from fedwitness.errors import InputError
from fedwitness.evidence.entries import Checkpoint, Program
from fedwitness.evidence.programs import digests_of
from fedwitness.evidence.run_record import RunRecord
from fedwitness.server.host import Host
from fedwitness.settings import Settings
from fedwitness.simulation.backends import open_grid
from fedwitness.simulation.gpu import DEFAULT_WORKER_BYTES


def simulate_app(settings: Settings, out: Path, resume: bool, on_round: Callable[[Checkpoint], None]) -> Path:
    """Run the app that the settings name into the run folder `out`."""
    host = Host(settings, out, resume, on_round)
    with host.app.importable():
        clients = host.app.load("clientapp", ClientApp), settings.clients.count
        with open_grid(*clients, settings.simulation, settings.device, DEFAULT_WORKER_BYTES) as grid:
            grid.set_run_config(host.run_config)
            host.run(grid)
    return out


def check_same_app(run: RunRecord, settings: Settings) -> None:
    """Raise InputError unless all the run's copies went out with the app and run config that are named."""
    host = Host(settings, run.folder, True, lambda _: None)
    now = digests_of(host.code, host.run_config)
    if any((p.digests.code, p.digests.settings) != (now.code, now.settings) for p in run.of_kind(Program)):
        raise InputError(f"{run.folder} was trained with other code, or another run config, in its app.")
