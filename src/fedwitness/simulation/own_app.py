"""A user's own Flower app on simulated nodes."""

from collections.abc import Callable
from pathlib import Path

from flwr.clientapp import ClientApp

from fedwitness.evidence.entries import Checkpoint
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
