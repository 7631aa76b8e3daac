"""Keeping an app's metrics, and sending a run's to TensorBoard and MLflow through their own libraries."""

import logging
import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from fedwitness.errors import InputError
from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.evaluations import (
    MOST_OF_AN_APP,
    Evaluation,
    Scores,
    Source,
    numbers_in,
    record_evaluation,
)
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder
from fedwitness.settings.app import MetricsSettings

RUN_TAG = "fedwitness.run"  # the run's public key, by which a resumed run finds its own again
MLFLOW_BATCH = 1000  # its limit for one call
# MLflow reports its use to its makers, and retries a silent server for many minutes.
MLFLOW_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
RETRY_SECONDS = 120.0  # a try at a silent store holds the round up for as long as its timeouts

Sink = Callable[[Scores, int], None]

logger = logging.getLogger(__name__)


class _Store:
    """One place for metrics. While it fails they are held back, and it is left alone for a while."""

    def __init__(self, name: str, connect: Callable[[], Sink], may_be_down: bool) -> None:
        self._name, self._connect, self._next_try = name, connect, -math.inf
        self._held: deque[tuple[Scores, int]] = deque()
        self._sink: Sink | None = None
        try:
            self._sink = connect()
        except ImportError as error:
            raise InputError(f"metrics.{name} needs `pip install 'fedwitness[{name}]'`.") from error
        except Exception as error:  # MLflow passes on whatever its database or HTTP client raises
            if not may_be_down:
                raise InputError(f"metrics.{name} cannot be used: {_without_logins(error)}") from None
            self._pause(error)

    def send(self, scores: Scores, round: int) -> None:
        self._held.append((scores, round))
        if time.monotonic() >= self._next_try:
            self._flush()

    def close(self) -> None:
        self._flush()
        if self._held:
            first, last = self._held[0][1], self._held[-1][1]
            logger.warning("The metrics of rounds %d to %d never reached %s.", first, last, self._name)

    def _flush(self) -> None:
        try:
            while self._held:
                self._sink = self._sink or self._connect()
                self._sink(*self._held[0])
                self._held.popleft()
        except Exception as error:
            self._pause(error)

    def _pause(self, error: Exception) -> None:
        self._next_try = time.monotonic() + RETRY_SECONDS
        logger.warning("Metrics are held back until %s answers: %s", self._name, _without_logins(error))


class Tracker:
    """Sends a run's metrics to the stores that `settings` name.

    One that cannot be opened for a new run is a mistake in the settings. Any later failure stops nothing.
    """

    def __init__(self, settings: MetricsSettings, run: Recorder) -> None:
        self._run = run
        self._stores = [
            _Store(name, partial(connect, settings, run), may_be_down=bool(run.copies))
            for name, connect in (("tensorboard", _tensorboard), ("mlflow", _mlflow))
            if getattr(settings, name)
        ]
        for store in self._stores:
            run.before_close.append(store.close)

    def log(self, source: Source, metrics: Mapping[str, object] | None, round: int) -> None:
        """Keep and send an app's own metrics. A private run keeps none of clients', which have no noise."""
        scores = numbers_in(metrics or {}, MOST_OF_AN_APP)
        if scores and (source == "central" or not self._run.settings.privacy):
            record_evaluation(self._run, Evaluation(round=round, clients={}, app={source: scores}))
        self._send(_under(source, scores), round)

    def log_round(self, checkpoint: Checkpoint, further: Mapping[str, float]) -> None:
        figures = checkpoint.model_dump(include={"accuracy", "seconds", "update_clip", "model_clip", "noise"})
        figures |= {"updates": len(checkpoint.contributions), "epsilon": checkpoint.facts.get("epsilon")}
        self._send(_under("round", numbers_in(figures | dict(further))), checkpoint.round)

    def log_sites(self, means: Scores, sites: Mapping[str, Scores], round: int) -> None:
        scores = _under("sites", means)
        for name, own in sites.items():
            scores |= _under("site/" + re.sub(r"[^\w-]", lambda c: f"_{ord(c[0]):x}", name), own)
        self._send(scores, round)

    def _send(self, scores: Scores, round: int) -> None:
        for store in self._stores if scores else ():
            store.send(scores, round)


def _under(group: str, scores: Scores) -> Scores:
    """Give the scores under names that both stores take, and that neither reads as a path."""
    return {group + "/" + re.sub(r"[^\w -]", "_", name): value for name, value in scores.items()}


def _without_logins(error: Exception) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", f"{type(error).__name__}: {error}")[:300]


def _name_of(run: Evidence) -> str:
    return f"{run.folder.resolve().name}-{run.start.public_key[:8]}"


def _tensorboard(settings: MetricsSettings, run: Evidence) -> Sink:
    from torch.utils.tensorboard import SummaryWriter

    folder = Path(settings.tensorboard or "", _name_of(run))
    writer = SummaryWriter(str(folder))

    def write(scores: Scores, round: int) -> None:
        for name, value in scores.items():
            writer.add_scalar(name, value, round)
        writer.flush()

    return write


def _mlflow(settings: MetricsSettings, run: Evidence) -> Sink:
    os.environ.update({**MLFLOW_DEFAULTS, **os.environ, "MLFLOW_DISABLE_TELEMETRY": "true"})
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    client, key = MlflowClient(settings.mlflow), run.start.public_key
    known = client.get_experiment_by_name(settings.experiment)
    experiment = known.experiment_id if known else client.create_experiment(settings.experiment)
    earlier = client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{key}'", max_results=1)
    own = (
        earlier[0] if earlier else client.create_run(experiment, tags={RUN_TAG: key}, run_name=_name_of(run))
    )

    def write(scores: Scores, round: int) -> None:
        metrics = [Metric(name, value, int(1000 * time.time()), round) for name, value in scores.items()]
        for start in range(0, len(metrics), MLFLOW_BATCH):
            client.log_batch(own.info.run_id, metrics[start : start + MLFLOW_BATCH])
        # After every round, since a server that is killed, or a classic app, never says that it has ended.
        client.set_terminated(own.info.run_id)

    return write
