"""A whole run, from its settings."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from flwr.serverapp import Grid

from fedwitness.data import Dataset, load_dataset
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Checkpoint
from fedwitness.models import build_model
from fedwitness.server.federation import Federation
from fedwitness.server.opening import open_run
from fedwitness.settings import Settings
from fedwitness.simulation.backends import run_federation


def simulate(
    settings: Settings,
    out: str | Path,
    resume: bool = False,
    *,
    on_round: Callable[[Checkpoint], None] = lambda _: None,
    members: Sequence[int] | None = None,
    dataset: Dataset | None = None,
) -> Path:
    """Train a federation into the run folder `out`. `dataset` is `settings.data`, if already loaded."""
    if settings.data is None:
        raise InputError("A simulation needs a [data] table, with a name, a path or domains.")
    data = dataset or load_dataset(settings.data)
    model = build_model(settings.model, data.input_shape, data.classes, settings.seed)
    issuer = open_run(Path(out), settings, model, data.input_shape, data.classes, resume)
    # Enough to keep every worker busy while the next copy is marked.
    window = 2 * (settings.simulation.workers or os.cpu_count() or 1)

    def serve(grid: Grid, names: Mapping[int, str]) -> None:
        for checkpoint in Federation(issuer, settings, grid, lambda: names, data, window=window).rounds():
            on_round(checkpoint)

    with issuer.run:
        if issuer.run.latest.round < settings.rounds:
            run_federation(settings, serve, members, dataset=data)
    return Path(out)
