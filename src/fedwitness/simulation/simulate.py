"""A whole run, from its settings."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path

from flwr.serverapp import Grid

from fedwitness.client.private_training import check_private_model
from fedwitness.data import Dataset, load_dataset
from fedwitness.evidence.entries import Checkpoint
from fedwitness.models import build_model
from fedwitness.server.federation import Federation
from fedwitness.server.opening import open_run
from fedwitness.server.started import as_started
from fedwitness.server.starting import KnownData
from fedwitness.settings import Settings
from fedwitness.simulation.accounts import open_accounts
from fedwitness.simulation.adaptive.coalition import Coalition, check_knowledge
from fedwitness.simulation.adaptive.federation import WatchedFederation
from fedwitness.simulation.backdoor import Backdoor
from fedwitness.simulation.backends import run_federation
from fedwitness.simulation.groups import Clients, simulate_groups
from fedwitness.simulation.nodes import client_name
from fedwitness.simulation.own_app import simulate_app
from fedwitness.simulation.sites import data_settings


def simulate(
    settings: Settings,
    out: str | Path,
    resume: bool = False,
    *,
    on_round: Callable[[Checkpoint], None] = lambda _: None,
    dataset: Dataset | None = None,
    clients: Clients | None = None,
) -> Path:
    """Train a federation on this machine or a Ray cluster, and return the run folder.

    Args:
        settings: What `load_settings` returns.
        out: The run folder: new or empty.
        resume: Go on from the last finished round, or start if there is no run yet.
        on_round: Is called with each round's `checkpoint` entry of the ledger.
        dataset: `settings.data`, if already loaded. Its type is not public.
        clients: The clients, if already started. Their type is not public.
    """
    if settings.app:
        return simulate_app(settings, Path(out), resume, on_round)
    settings, started = as_started(settings, Path(out)) if resume else (settings, None)
    data = dataset or load_dataset(data_settings(settings), started)
    if settings.clients.groups > 1 and settings.clients.group is None:

        def one_group(own: Settings, folder: Path, started: Clients) -> None:
            simulate(own, folder, resume, on_round=on_round, dataset=data, clients=started)

        return simulate_groups(settings, Path(out), resume, data, one_group)
    backdoor = Backdoor(settings.attack, data, client_name) if settings.attack else None
    check_knowledge(settings)
    model = build_model(settings.model, data.input_shape, data.classes, settings.seed)
    if settings.site_privacy:
        check_private_model(copy.deepcopy(model), data.input_shape)
    known = KnownData(data.training_digest, data.encoding, data.x_test)
    issuer = open_run(Path(out), settings, model, data.input_shape, data.classes, resume, data=known)

    def serve(grid: Grid, names: Mapping[int, str]) -> None:
        window = 2 * getattr(grid, "workers", 1)  # keeps every worker busy while the next copy is marked
        usual = issuer, settings, grid, lambda: names, data
        if backdoor and backdoor.attack.adapts:
            coalition = Coalition(backdoor, settings, data, issuer)
            federation: Federation = WatchedFederation(
                *usual, window=window, adversary=backdoor, coalition=coalition
            )
        else:
            federation = Federation(*usual, window=window, adversary=backdoor)
        for checkpoint in federation.rounds():
            on_round(checkpoint)

    with issuer.run:
        if not issuer.run.copies:
            open_accounts(settings, data, Path(out))
        if clients:
            serve(*clients)
        elif issuer.run.latest.round < settings.rounds:
            run_federation(settings, serve, settings.clients.members, dataset=data, run=Path(out))
    return Path(out)
