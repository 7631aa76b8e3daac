"""The run folder of a wrapped strategy, whose ledger holds only the settings that the wrapper applies."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.creation import is_run
from fedwitness.evidence.recording import Recorder
from fedwitness.models.evaluation import evaluating
from fedwitness.models.rebuilding import settings_that_rebuild
from fedwitness.server.issuer import Issuer
from fedwitness.server.opening import open_run
from fedwitness.settings import Settings, load_settings, parse_settings
from fedwitness.tensors import tied_names

SettingsLike = Settings | Mapping[str, Any] | str | Path | None

APPLIED = ("version", "device", "model", "watermark", "aggregation", "privacy")

logger = logging.getLogger(__name__)


class WrappedRun:
    def __init__(
        self, folder: Path, model: nn.Module, shape: tuple[int, ...], settings: SettingsLike, averages: bool
    ) -> None:
        if isinstance(settings, str | Path):
            settings = load_settings(settings)
        elif not isinstance(settings, Settings):
            settings = parse_settings(settings or {})
        if settings.attack or settings.clients.groups > 1:
            raise InputError("[attack] and clients.groups are for `fedwitness simulate`, not for a wrapper.")
        if not averages and settings.aggregation.rule != "fedavg":
            raise InputError(
                f'aggregation.rule is "{settings.aggregation.rule}", but the wrapped strategy aggregates in '
                "its own way. Wrap FedAvg, or leave the rule out."
            )
        aggregation = settings.aggregation
        if aggregation.update_clip == "off" and "liars" not in aggregation.model_fields_set:
            # One unclipped update can own the mean whatever it weighs, so a cut would only change the app.
            settings = settings.model_copy(
                update={"aggregation": aggregation.model_copy(update={"liars": 0})}
            )
        self._folder, self._model, self._shape = folder, model, shape
        with torch.random.fork_rng(devices=[]):  # a seeded app must draw the same numbers as unwrapped
            self._classes = _classes(model, shape)
            self._settings = _with_factory(settings, model, shape)
        self.rounds = settings.rounds if "rounds" in settings.model_fields_set else None
        self.takes_plain_mean = settings.aggregation.rule == "fedavg" and not settings.privacy
        self.tied_names = tied_names(model)

    def open(self, resume: bool) -> Issuer:
        try:
            return self._open(resume)
        except InputError:
            if not self._discard_if_unused():
                raise
        return self._open(resume=False)

    def _open(self, resume: bool) -> Issuer:
        return open_run(
            self._folder,
            self._settings,
            self._model,
            self._shape,
            self._classes,
            resume,
            built_from_settings=False,
            applied=_applied(self._settings),
        )

    def _discard_if_unused(self) -> bool:
        """A start that was refused leaves a run from which nothing was sent. It must not block the retry."""
        if not is_run(self._folder):
            return False
        with Recorder(self._folder) as run:
            if not run.wrapped or run.copies or run.latest.round:
                return False
            logger.warning("%s holds a run that never sent a copy. A new run replaces it.", self._folder)
            (self._folder / paths.UNFINISHED).touch()
        return True


def _applied(settings: Settings) -> dict[str, Any]:
    """The app chooses its clients, their data and their training, so the ledger must not speak of those."""
    applied: dict[str, Any] = dict.fromkeys(APPLIED, True)
    if settings.privacy or settings.aggregation.rule == "topagg":
        applied |= {"topagg": True, "clients": {"count", "per_round"}}  # they scale the sum
    if settings.privacy and settings.privacy.noise_multiplier is None:
        applied["rounds"] = True  # the budget is spread over that many
    return applied


def _with_factory(settings: Settings, model: nn.Module, shape: tuple[int, ...]) -> Settings:
    if settings.model.name or settings.model.factory:
        return settings
    if found := settings_that_rebuild(model, shape):
        table = settings.model.model_copy(update={"factory": found.factory, "folder": found.folder})
        return settings.model_copy(update={"model": table})
    logger.warning(
        "The run cannot rebuild this model by itself. Set model.factory, or give `fedwitness trace` and "
        "`fedwitness release` the option --model."
    )
    return settings


def _classes(model: nn.Module, input_shape: tuple[int, ...]) -> int:
    try:
        with evaluating(model):
            return int(model(torch.zeros(2, *input_shape).to(next(model.parameters()))).shape[1])
    except Exception as error:
        raise InputError(
            f"This model cannot be marked: it must give a row of class scores for each input of shape "
            f"{input_shape} ({error})."
        ) from error
