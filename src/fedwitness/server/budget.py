"""A run's privacy budget. The ledger is its only memory, so no crash or resume can forget a release."""

import logging
from collections.abc import Mapping

from pydantic import JsonValue
from torch import nn

from fedwitness.errors import InputError
from fedwitness.evidence.entries import Linked, Spend
from fedwitness.evidence.recording import Recorder
from fedwitness.privacy.accounting import epsilon_spent, noise_for_budget
from fedwitness.randomness import SecretRandom
from fedwitness.settings import Settings

logger = logging.getLogger(__name__)


def check_setup(settings: Settings, model: nn.Module, simulated: bool) -> None:
    """Refuse a private run that is unsound for reasons that its settings alone do not show."""
    privacy = settings.privacy
    if privacy is None and settings.aggregation.rule != "topagg":
        return
    tracking = [name for name, layer in model.named_modules() if getattr(layer, "track_running_stats", False)]
    if tracking and not settings.model.freeze_backbone:
        why = "would leave the clients without noise" if privacy else "are not part of a TopAgg vote"
        raise InputError(
            f"Layer {tracking[0]} keeps running statistics of the data, which {why}. Use GroupNorm or "
            "LayerNorm in its place, or model.freeze_backbone with pretrained weights."
        )
    if privacy is None:
        return
    if privacy.sampling_rate < 1 and not simulated:
        raise InputError(
            "privacy.sampling_rate is for simulations. Elsewhere the draw cannot be kept secret: traffic and "
            "receipts show who took part. Leave it out, and let every client train."
        )
    if privacy.epsilon and privacy.noise_multiplier:
        first = epsilon_spent(privacy.noise_multiplier, 1, privacy.delta, privacy.sampling_rate)
        if first > privacy.epsilon:
            raise InputError(
                f"With privacy.noise_multiplier = {privacy.noise_multiplier:g}, one round costs epsilon "
                f"{first:.3g}, and privacy.epsilon is {privacy.epsilon:g}. Raise either."
            )


def check_rule(run: Recorder, name: str) -> None:
    """Refuse, in a private run, a rule that [privacy] cannot account for."""
    if run.settings.privacy and name not in ("private-mean", "topagg"):
        raise InputError(
            f"{name} aggregates in its own way, which [privacy] cannot account for. Wrap FedAvg, or a "
            "strategy that aggregates as it does, such as FedProx."
        )


def expected_clients(settings: Settings) -> float:
    """Give the fixed number of clients that scales a sum. The real number would tell of each of them."""
    rate = settings.privacy.sampling_rate if settings.privacy else 1
    return rate * (settings.clients.per_round or len(settings.clients.members))


def secretly_sampled(run: Recorder, nodes: Mapping[int, str]) -> Mapping[int, str]:
    """Draw the round's nodes, each on a secret coin of its own."""
    privacy = run.settings.privacy
    if privacy is None or privacy.sampling_rate == 1:
        return nodes
    for client in nodes.values():
        run.enrol(client)  # a copy depends on its client's row, so the rows must not follow the draw
    coins = SecretRandom()
    return {node: client for node, client in nodes.items() if coins.random() < privacy.sampling_rate}


def is_exhausted(run: Recorder) -> bool:
    """Whether one more round would overspend. If so, the user is told."""
    privacy = run.settings.privacy
    if privacy is None or privacy.epsilon is None or _next_spend(run).epsilon <= privacy.epsilon:
        return False
    logger.warning(
        "The privacy budget of epsilon %g is spent, so training stops after round %d.",
        privacy.epsilon,
        run.latest.round,
    )
    return True


def spend(run: Recorder) -> Spend:
    """Pay for one noisy sum. Call it before the noise is drawn."""
    if is_exhausted(run):
        raise InputError(f"The privacy budget of {run.folder} is spent. It can train no further.")
    return run.record(_next_spend(run))


def facts_of(paid: Spend) -> dict[str, JsonValue]:
    """Give the privacy figures of a spend, for the round's checkpoint."""
    return paid.model_dump(exclude={*Linked.model_fields, "kind", "round"})


def _next_spend(run: Recorder) -> Spend:
    privacy, earlier = run.settings.privacy, run.of_kind(Spend)
    assert privacy is not None
    multiplier = earlier[0].noise_multiplier if earlier else privacy.noise_multiplier
    if multiplier is None:
        assert privacy.epsilon is not None
        multiplier = noise_for_budget(
            privacy.epsilon, run.settings.rounds, privacy.delta, privacy.sampling_rate
        )
    releases = len(earlier) + 1
    return Spend(
        round=run.latest.round + 1,
        noise_multiplier=multiplier,
        sampling_rate=privacy.sampling_rate,
        delta=privacy.delta,
        epsilon=epsilon_spent(multiplier, releases, privacy.delta, privacy.sampling_rate),
        epsilon_if_sampling_known=epsilon_spent(multiplier, releases, privacy.delta),
    )
