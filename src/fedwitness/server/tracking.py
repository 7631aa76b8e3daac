"""Sending a run's metrics to TensorBoard and MLflow, through their own libraries."""

import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from fedwitness.errors import InputError
from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.evaluations import Scores, numbers_in
from fedwitness.evidence.reading import Evidence
from fedwitness.settings.app import MetricsSettings

RUN_TAG = "fedwitness.run"  # the run's public key, by which a resumed run finds its own again
MLFLOW_BATCH = 1000  # its limit for one call
# MLflow reports its use to its makers, and retries a silent server for many minutes.
MLFLOW_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}

Sink = Callable[[Scores, int], None]

logger = logging.getLogger(__name__)


class Tracker:
    """A store that cannot be opened is a mistake in the settings. One that fails later stops nothing."""

    def __init__(self, settings: MetricsSettings, run: Evidence) -> None:
        self._sinks: dict[str, Sink] = {}
        for name, is_set, connect in (
            ("tensorboard", settings.tensorboard, _tensorboard),
            ("mlflow", settings.mlflow, _mlflow),
        ):
            try:
                self._sinks |= {name: connect(settings, run)} if is_set else {}
            except ImportError as error:
                raise InputError(f"metrics.{name} needs `pip install 'fedwitness[{name}]'`.") from error
            except Exception as error:  # MLflow passes on whatever its database or HTTP client raises
                raise InputError(f"metrics.{name} cannot be used: {_without_logins(error)}") from None

    def log(self, group: str, metrics: Mapping[str, object] | None, round: int) -> None:
        self._send(_under(group, metrics or {}), round)

    def log_round(self, checkpoint: Checkpoint, further: Mapping[str, float]) -> None:
        figures = checkpoint.model_dump(include={"accuracy", "seconds", "update_clip", "model_clip", "noise"})
        figures |= {"updates": len(checkpoint.contributions), "epsilon": checkpoint.facts.get("epsilon")}
        self.log("round", figures | dict(further), checkpoint.round)

    def log_sites(self, means: Scores, sites: Mapping[str, Scores], round: int) -> None:
        scores = _under("sites", means)
        for name, own in sites.items():
            scores |= _under("site/" + re.sub(r"[^\w-]", lambda c: f"_{ord(c[0]):x}", name), own)
        self._send(scores, round)

    def _send(self, scores: Scores, round: int) -> None:
        for name, sink in self._sinks.items() if scores else ():
            try:
                sink(scores, round)
            except Exception as error:
                logger.warning("round %d: metrics did not reach %s: %s", round, name, _without_logins(error))


def _under(group: str, metrics: Mapping[str, object]) -> Scores:
    return {f"{group}/{name}": value for name, value in numbers_in(metrics).items()}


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
