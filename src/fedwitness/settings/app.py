"""A user's own Flower app, and where a run's metrics go."""

from typing import Any

from pydantic import Field

from fedwitness.settings.section import LocalPath, Section

# The app has its own data, training and sampling.
NOT_FOR_APPS = (
    *("data", "training", "attack", "site_privacy", "model.weights", "model.freeze_backbone"),
    *("clients.evaluate", "clients.groups", "clients.per_round", "privacy.sampling_rate"),
    *("deployment.input_shape", "deployment.classes"),
)


class AppSettings(Section):
    """The [app] table: a user's own Flower app."""

    path: LocalPath
    """The app's folder."""
    include: list[str] = Field(default_factory=list)
    """Patterns of further files that sites need, such as `"conf/*.yaml"`. `*` matches slashes too."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Values for `context.run_config`, over those of `pyproject.toml`. Every site gets them, so put no secret
    in either."""


class MetricsSettings(Section):
    """The [metrics] table: the stores that get a run's metrics."""

    tensorboard: LocalPath | None = None
    """A folder, in which each run gets one of its own. It needs the extra `tensorboard`."""
    mlflow: str | None = Field(None, min_length=1, repr=False)  # it may hold a password
    """A tracking URI, as MLflow takes it. It needs the extra `mlflow`. MLflow's telemetry is turned off."""
    experiment: str = Field("fedwitness", min_length=1)
    """MLflow's experiment."""


def is_given(settings: Section, key: str) -> bool:
    """Whether the configuration itself sets that dotted key."""
    first, _, rest = key.partition(".")
    if first not in settings.model_fields_set or (value := getattr(settings, first)) is None:
        return False
    return not rest or is_given(value, rest)
