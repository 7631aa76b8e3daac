"""The run folder of a wrapped strategy, whose ledger holds only the settings that the wrapper applies."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedwitness.errors import InputError
from fedwitness.evidence.creation import is_run
from fedwitness.evidence.recording import Recorder
from fedwitness.models import adapters, pretrained
from fedwitness.models.discovery import Discovery
from fedwitness.models.plain import plain
from fedwitness.models.rebuilding import settings_that_rebuild, tried
from fedwitness.models.sharing import shared_in, usual_parts, usually_shared
from fedwitness.server.host import current_host
from fedwitness.server.issuer import Issuer
from fedwitness.server.opening import discard, open_run
from fedwitness.server.starting import WrappedApp
from fedwitness.settings import Settings, load_settings, parse_settings
from fedwitness.tensors import State, as_real
from fedwitness.wrappers.riders import model_keys

SettingsLike = Settings | Mapping[str, Any] | str | Path | None

APPLIED = ("version", "device", "model", "watermark", "aggregation", "privacy")

logger = logging.getLogger(__name__)


class WrappedRun:
    """Settles a wrapper's folder and settings, and opens its run."""

    def __init__(
        self,
        folder: str | Path | None,
        model: nn.Module,
        found: Discovery,
        settings: SettingsLike,
        averages: bool,
    ) -> None:
        self.host = current_host.get()
        if self.host:
            if folder is not None:
                logger.warning(
                    "The run goes into %s, and the wrapper's own run is ignored.", self.host.folder
                )
            folder = self.host.folder
        if folder is None:
            raise InputError("Give run, a new folder for the evidence, outside the Flower app's own folder.")
        if isinstance(settings, str | Path):
            settings = load_settings(settings)
        elif not isinstance(settings, Settings):
            settings = parse_settings(settings or {})
        if self.host:
            settings = self.host.settings_over(settings)
        if settings.attack or settings.clients.groups > 1:
            raise InputError("[attack] and clients.groups are for `fedwitness simulate`, not for a wrapper.")
        if settings.site_privacy:
            raise InputError(
                "[site_privacy] is for the built-in loop. In your own ClientApp, train with Opacus's "
                "PrivacyEngine."
            )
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
        self._folder, self._model, self._found = Path(folder), plain(model), found
        self._shared = usually_shared(self._model)
        with torch.random.fork_rng(devices=[]):  # a seeded app must draw the same numbers as unwrapped
            if not is_run(self._folder):  # a run's factory can no longer be changed
                settings = settings.model_copy(update={"model": tried(settings.model, model, found)})
            self._settings = _with_factory(settings, model, found)
        self.rounds = settings.rounds if "rounds" in settings.model_fields_set else None
        self.aggregation, self.bounded = settings.aggregation, True  # the latter as `WrappedApp` has it
        self.takes_plain_mean = settings.aggregation.rule == "fedavg" and not settings.privacy

    def open(self, resume: bool) -> Issuer:
        """Open the run. One that is refused, but never sent a copy, is replaced by a new one."""
        try:
            return self._open(resume)
        except InputError:
            if not self.discard_if_unused():
                raise
        logger.warning("%s held a run that never sent a copy. A new run replaces it.", self._folder)
        return self._open(resume=False)

    def names_of(self, sent: State) -> list[str]:
        """The model's names for what the app sends, which riders may follow."""
        sent, whole = {key: as_real(tensor) for key, tensor in sent.items()}, self._model.state_dict()
        try:
            return shared_in(self._model, sent)
        except InputError:
            for count in sorted({len(whole), *map(len, usual_parts(self._model))}, reverse=True):
                with suppress(InputError):
                    return shared_in(self._model, {key: sent[key] for key in model_keys(sent, whole, count)})
            raise

    @contextmanager
    def sharing(self, names: list[str]) -> Iterator[None]:
        """Have new runs share these tensors, unless the run that is opened in the block is refused."""
        before, self._shared = self._shared, names
        try:
            yield
        except InputError:
            self._shared = before
            raise

    def _open(self, resume: bool) -> Issuer:
        return open_run(
            self._folder,
            self._settings,
            self._model,
            self._found.interface.inputs[0].shape,
            self._found.interface.classes,
            resume,
            built_from_settings=False,
            app=WrappedApp(_applied(self._settings), self._found, self._shared, self.bounded),
        )

    def discard_if_unused(self) -> bool:
        """Discard a run that sent nothing, so that a refused start does not block the retry."""
        if not is_run(self._folder):
            return False
        with Recorder(self._folder) as run:
            if not run.wrapped or run.copies or run.latest.round:
                return False
            discard(run)
        return True


def _applied(settings: Settings) -> dict[str, Any]:
    """The app chooses its clients, their data and their training, so the ledger must not speak of those."""
    applied: dict[str, Any] = dict.fromkeys(APPLIED, True)
    if settings.privacy or settings.aggregation.rule == "topagg":
        applied |= {"topagg": True, "clients": {"count", "per_round"}}  # they scale the sum
    if settings.privacy and settings.privacy.noise_multiplier is None:
        applied["rounds"] = True  # the budget is spread over that many
    return applied


def _with_factory(settings: Settings, model: nn.Module, found: Discovery) -> Settings:
    if settings.model.name or settings.model.factory:
        return settings
    if own := settings_that_rebuild(model, found):
        table = settings.model.model_copy(update={"factory": own.factory, "folder": own.folder})
        return settings.model_copy(update={"model": table})
    if not (adapters.adapters_of(model) or adapters.config_of(model) or pretrained.config_of(model)):
        logger.warning(
            "The run cannot rebuild this model by itself. Set model.factory, or give `fedwitness release` "
            "the option --model."
        )
    return settings
