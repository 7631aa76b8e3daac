"""Running a server against simulated clients, in this process or on Ray."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from flwr.app import Context, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedwitness.client.app import make_client_app
from fedwitness.data import Dataset, load_dataset
from fedwitness.errors import InputError
from fedwitness.flower._internals import SUPERLINK_NODE_ID, telemetry
from fedwitness.overrides import overridden
from fedwitness.settings import Settings, parse_settings
from fedwitness.settings.task import SimulationSettings
from fedwitness.simulation.gpu import DEFAULT_WORKER_BYTES, worker_bytes
from fedwitness.simulation.inline import inline_grid
from fedwitness.simulation.nodes import SimulatedGrid, client_name
from fedwitness.simulation.sites import SimulatedSites, data_settings


def run_federation(
    settings: Settings,
    server_main: Callable[[Grid, Mapping[int, str]], None],
    members: Sequence[int] | None = None,
    *,
    dataset: Dataset | None = None,
    run: Path | None = None,
) -> None:
    """Start the clients and call `server_main(grid, names_by_node_id)` in this thread.

    `members` limits the federation to those partitions. Pass `dataset` if it is already loaded. Under
    [site_privacy], `run` is the run's folder, which has the sites' accounts.
    """
    count, on_ray = settings.clients.count, settings.simulation.backend == "ray"
    members = range(count) if members is None else members
    if not members or len(set(members)) != len(members) or min(members) < 0 or max(members) >= count:
        raise InputError(f"The members of a federation must be distinct numbers from 0 to {count - 1}.")
    assert run or not settings.site_privacy
    # Ray shows each worker its own card as the only one.
    device = settings.device.partition(":")[0] if on_ray else settings.device
    sites = SimulatedSites(settings, dataset or load_dataset(data_settings(settings)), members, device, run)
    gpu_bytes = DEFAULT_WORKER_BYTES
    if on_ray and settings.device != "cpu":
        gpu_bytes = worker_bytes(sites.new_model(), sites.input_shape, settings.training.batch_size)
    app = make_client_app(sites)
    with (
        _quiet_flower(),
        open_grid(app, len(members), settings.simulation, settings.device, gpu_bytes) as grid,
    ):
        server_main(grid, {node: client_name(members[at]) for node, at in grid.partitions.items()})


def run_apps(
    server_app: ServerApp,
    client_app: ClientApp,
    count: int,
    simulation: SimulationSettings | Mapping[str, Any] | None = None,
    device: str = "auto",
    *,
    run_config: UserConfig | None = None,
) -> None:
    """Simulate any Flower apps, wrapped or not, and return when the ServerApp does.

    Args:
        server_app: A `ServerApp` of either API.
        client_app: A `ClientApp` of either API.
        count: The number of nodes.
        simulation: The keys of `[simulation]`, as a dict. The default backend is Ray.
        device: Which GPUs Ray's workers get, if any.
        run_config: What both apps find in `context.run_config`, as under `flwr run`.
    """
    if count < 1:
        raise InputError(f"A simulation needs at least one node, not {count}.")
    simulation = parse_settings({"simulation": simulation or {}, "device": device}).simulation
    with open_grid(client_app, count, simulation, device, DEFAULT_WORKER_BYTES) as grid:
        grid.set_run_config(run_config or {})
        server_app(
            grid, Context(grid.run.run_id, SUPERLINK_NODE_ID, {}, RecordDict(), dict(run_config or {}))
        )


@contextmanager
def open_grid(
    app: ClientApp, count: int, simulation: SimulationSettings, device: str, gpu_bytes: int
) -> Iterator[SimulatedGrid]:
    """Start `count` nodes that run the app, on the backend that the settings name."""
    # Flower read its variable when it was imported, so setting that now would be too late.
    with overridden(telemetry, FLWR_TELEMETRY_ENABLED="0"):
        if simulation.backend == "inline":
            with inline_grid(app, count, simulation.round_timeout) as inline:
                yield inline
        elif find_spec("ray") is None:
            raise InputError('Ray is not installed. Set simulation.backend = "inline" to run without it.')
        else:
            from fedwitness.simulation.ray_backend import ray_grid  # slow to import

            with ray_grid(app, count, simulation, device, gpu_bytes) as grid:
                yield grid


@contextmanager
def _quiet_flower() -> Iterator[None]:
    """Failures reach the server as error replies, and it reports them in its own words."""
    with overridden(logging.getLogger("flwr"), disabled=True):
        yield
