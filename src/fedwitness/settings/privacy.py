"""Differential privacy for clients and for examples, TopAgg, and the set-ups that would break a guarantee."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fedwitness.settings.aggregation import AggregationSettings
from fedwitness.settings.section import Section
from fedwitness.settings.task import ClientSettings, DataSettings

# The noise grows with the clip, so "auto", which only stops outliers, would drown the updates.
PRIVATE_DEFAULTS = {"weights": "equal", "update_clip": 1.0, "model_clip": "off", "noise": "off"}


class PrivacySettings(Section):
    """The [privacy] table: client-level differential privacy."""

    epsilon: float | None = Field(None, ge=1e-3, le=1e4)
    """The budget. Alone, it sets the least noise that lasts for `rounds`."""
    delta: float = Field(1e-5, ge=1e-12, lt=1)
    """The guarantee's delta. Keep it well under 1 / the number of clients."""
    noise_multiplier: float | None = Field(None, ge=1e-3, le=1e6)
    """The noise's standard deviation over what one client can add to the sum. Alone, the run reports what it
    spends. With `epsilon`, training stops when that is spent."""
    sampling_rate: float = Field(1.0, ge=1e-4, le=1)
    """In simulations, each client joins each round with this chance, on a secret coin. It saves computation;
    for the same epsilon, accuracy is no better."""

    @model_validator(mode="after")
    def _has_noise(self) -> Self:
        if self.epsilon is None and self.noise_multiplier is None:
            raise ValueError("give epsilon, noise_multiplier or both")
        return self


class SitePrivacySettings(Section):
    """The [site_privacy] table: simulated sites train as under `fedwitness client --epsilon`."""

    epsilon: float = Field(ge=0.1, le=1e3)
    """Each site's budget for each of its examples, over all rounds."""
    delta: float = Field(1e-5, ge=1e-12, le=0.01)
    """The guarantee's delta. Keep it well under 1 / the number of a site's examples."""
    max_grad_norm: float = Field(1.0, ge=1e-6, le=1e6)
    """The L2 norm to which each example's gradient is clipped. It scales the steps, as `training.lr` does."""


class TopAggSettings(Section):
    """The [topagg] table: the size of the ballots and of the step."""

    top_k: PositiveInt | None = None
    """Signs for each client. By default, a tenth of the trainable weights."""
    clip: PositiveFloat = 1e-5
    """Changes this large vote their plain sign. A larger value keeps more of their size."""
    threshold: float = Field(0.1, ge=0, le=1)
    """The tally that moves a weight, as a share of the clients that a round expects."""
    step: PositiveFloat = 0.002
    """How far a weight moves. The default suits the built-in CNN; a linear model wants ten times that."""


def with_private_defaults(table: Any) -> Any:
    """The whole configuration, with the defaults that suit its [privacy] and [site_privacy] tables."""
    if not isinstance(table, Mapping) or all(table.get(key) is None for key in ("privacy", "site_privacy")):
        return table
    if isinstance(data := table.get("data"), Mapping) and data.get("label"):
        table = {**table, "data": {"encode_from": "test", **data}}
    aggregation = table.get("aggregation", {})
    if table.get("privacy") is None or not isinstance(aggregation, Mapping):
        return table
    return {**table, "aggregation": {**PRIVATE_DEFAULTS, **aggregation}}


def check_privacy(
    aggregation: AggregationSettings, clients: ClientSettings, data: DataSettings | None
) -> None:
    """Raise ValueError with every setting under which [privacy] would not hold."""
    _refuse("privacy", *_unnoised(clients, data), *_conflicts(aggregation, clients))


def check_site_privacy(clients: ClientSettings, data: DataSettings | None) -> None:
    """Raise ValueError with every setting under which [site_privacy] would not hold."""
    _refuse("site_privacy", *_unnoised(clients, data))


def _refuse(table: str, *conflicts: str) -> None:
    if conflicts:
        raise ValueError(f"[{table}] cannot keep its promise:" + "".join(f"\n    {c}" for c in conflicts))


def _unnoised(clients: ClientSettings, data: DataSettings | None) -> Iterator[str]:
    if data and data.label and data.encode_from == "all":
        yield 'data.encode_from = "all" publishes means and categories of the training rows. Use "test".'
    if clients.evaluate:
        yield "clients.evaluate records each client's accuracy on its own data, without noise. Turn it off."


def _conflicts(aggregation: AggregationSettings, clients: ClientSettings) -> Iterator[str]:
    if aggregation.rule not in ("fedavg", "topagg"):
        yield (
            f'aggregation.rule = "{aggregation.rule}" lets one client change what the others count for. '
            'Use "fedavg" or "topagg".'
        )
    if aggregation.weights != "equal":
        yield 'aggregation.weights = "examples" lets a large client outweigh the noise. Use "equal".'
    if aggregation.update_clip == "off" and aggregation.rule != "topagg":
        yield 'aggregation.update_clip = "off" leaves the effect of one client unbounded. Give a number.'
    if "count" not in clients.model_fields_set:
        yield "clients.count is missing. The sum is divided by it, as the number of replies would leak."
    if clients.per_round:
        yield (
            "clients.per_round draws by the seed, which hides nobody, and one client's absence lets another "
            "in. Use privacy.sampling_rate."
        )
