"""A reply of a few bits a weight, when the server aggregates by TopAgg."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from fedwitness.privacy import ballots
from fedwitness.tensors import State, trainable_names


def as_requested(trained: State, received: State, model: nn.Module, config: Mapping[str, Any]) -> State:
    """Give the trained weights, or a ballot on their changes if the server asked for one."""
    if ballots.TOP_K not in config:
        return trained
    update = {name: trained[name] - received[name] for name in trainable_names(model)}
    if not all(change.isfinite().all() for change in update.values()):
        raise ValueError("training diverged: the update holds NaN or infinity")
    return ballots.fill_in(update, config[ballots.TOP_K], config[ballots.CLIP])
