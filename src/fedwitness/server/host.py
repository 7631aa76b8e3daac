"""Running a user's ServerApp, whose wrapper then takes its run folder and its settings from us."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

from flwr.app import Context, RecordDict, UserConfig
from flwr.serverapp import Grid, ServerApp

from fedwitness.errors import FedwitnessError, InputError
from fedwitness.evidence.entries import Checkpoint
from fedwitness.files import is_disk_full
from fedwitness.flower._internals import SUPERLINK_NODE_ID, classic_rounds
from fedwitness.flower.app_folder import AppFolder
from fedwitness.server.engine import Engine
from fedwitness.server.training_round import TrainingRound
from fedwitness.settings import Settings, parse_settings

NOT_WRAPPED = (
    "The ServerApp must wrap its strategy in fedwitness.WitnessStrategy or ClassicWitnessStrategy, and leave "
    "the sending of models to it."
)

logger = logging.getLogger(__name__)
current_host: ContextVar["Host | None"] = ContextVar("host", default=None)


class Guest(Protocol):
    """What a host needs of the wrapper in its app."""

    engine: Engine

    def hook(self, watch: bool = True) -> AbstractContextManager[None]: ...

    def close(self) -> None: ...


class Host:
    """Runs a user's ServerApp in a simulation. A deployment adds sites that come and go."""

    window: int | None = None  # how many copies may be out at once, if not the wrapper's own choice

    def __init__(
        self, settings: Settings, folder: Path, resume: bool, on_round: Callable[[Checkpoint], None]
    ) -> None:
        assert settings.app
        self.settings, self.folder, self.resume, self.on_round = settings, folder, resume, on_round
        self.app = AppFolder.open(settings.app.path)
        self.run_config: UserConfig = self.app.run_config(settings.app.config)
        self.code = self.app.digest(self.app.read(self.app.contents(settings.app.include)[0]))
        self.guest: Guest | None = None
        self.announced: int | None = None  # the rounds that the app means to run
        self._server_app: ServerApp | None = None
        self._has_new_guest = False

    def run(self, grid: Grid) -> Guest:
        """Run the ServerApp to its end, while the app is `importable`."""
        token, self._has_new_guest = current_host.set(self), False
        try:
            self._server_app = self.app.load("serverapp", ServerApp)
            context = Context(grid.run.run_id, SUPERLINK_NODE_ID, {}, RecordDict(), dict(self.run_config))
            self._server_app(grid, context)
        except Exception as error:
            if isinstance(error, FedwitnessError) or is_disk_full(error):
                raise
            logger.exception("The ServerApp raised an exception.")
            raise InputError(f"The ServerApp failed: {type(error).__name__}: {error}") from error
        finally:
            current_host.reset(token)
            if self.guest:
                self.guest.close()
        if self.guest is None:
            raise InputError(NOT_WRAPPED)
        return self.guest

    def settings_over(self, own: Settings) -> Settings:
        """Give a new wrapper's `own` settings, overruled by those of the configuration."""
        if self._has_new_guest:
            raise InputError("The ServerApp wraps two strategies, and one run folder can hold only one.")
        self._has_new_guest = True
        ours = self.settings.model_dump(exclude_unset=True, exclude={"app"})
        if self.settings.model.factory:  # even the default folder is relative to the configuration's file
            ours["model"]["folder"] = self.settings.model.folder
        return parse_settings(_overruled(own.model_dump(exclude_unset=True), ours, ""))

    @property
    def rounds(self) -> int | None:
        return self.announced or (classic_rounds(self._server_app) if self._server_app else None)

    def welcome(self, guest: Guest) -> None:
        """Take note of the wrapper, each time that it has opened the run."""
        self.guest = guest
        guest.engine.programs.describe(self.code, self.run_config)

    def name_of(self, node: int) -> str | None:
        return None

    def before_training(self, number: int) -> None:
        pass

    def before_aggregating(self, round: TrainingRound) -> None:
        pass


def _overruled(own: dict[str, Any], ours: dict[str, Any], prefix: str) -> dict[str, Any]:
    merged = own | ours
    for key in own.keys() & ours.keys():
        if isinstance(own[key], dict) and isinstance(ours[key], dict):
            merged[key] = _overruled(own[key], ours[key], f"{prefix}{key}.")
        elif own[key] != ours[key]:
            logger.warning("%s%s of the configuration overrules that of the app's wrapper.", prefix, key)
    return merged
