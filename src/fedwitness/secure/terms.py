"""A site's update and metrics as whole numbers, and what their sums mean."""

import json
import math
from collections.abc import Mapping

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from fedwitness.defences.buffer_units import in_units
from fedwitness.defences.clipping import VOTE_BITS, VOTES_AN_OCTAVE
from fedwitness.secure.masks import Blocks
from fedwitness.secure.messages import Mask, Refusal, Train
from fedwitness.tensors import State, as_real, norm

PARAMETERS, STATISTICS = "parameters", "statistics"  # the blocks of an update. All others are metrics.
BALANCE = "balance"  # a further vote: the norm of the head's change summed over its outputs, over its own
WORD, METRIC_WORD = np.dtype(np.int32), np.dtype(np.int64)
# The norms of a sum's terms add up to at most this. So a sum of no greater norm did not wrap around, and
# would not with any one honest term taken out.
SPAN = 2**29
ROUNDING = 1e-9  # relative: more than a norm, and a product, in float64 can be wrong by
CHUNK = 1 << 16  # values that stay in the cache
LEVELS = 2**VOTE_BITS
METRIC_STEPS, LARGEST_METRIC = 2**28, 2.0**34  # their product fits in a word
METRIC_DECIMALS = 7  # that the rounding of the terms leaves right, so that a mean of ones is 1
HALF_PRECISION = 2**-7  # a client may hold a frozen tensor in bfloat16
FROZEN = (
    "it changes {}, which is frozen in the server's model and cannot thaw under secure sums. Give it "
    "requires_grad there, or set model.freeze_backbone to keep it as it is"
)
LABEL = TypeAdapter(tuple[str, str, bool])  # a metric's record, its name, and whether it is a list

Metrics = dict[str, dict[str, float | list[float]]]  # by record and name


def update_of(sent: State, reply: State, asked: Train) -> tuple[State, State]:
    """The reply minus the copy that was sent, as flat blocks, and its votes. What it lacks is unchanged."""
    if unknown := reply.keys() - sent.keys():
        raise Refusal(f"tensor {min(unknown)!r:.80} is not part of the model")
    if not reply.keys() & {*asked.parameters}:
        raise Refusal("the reply holds none of the trained tensors")

    def before(key: str) -> Tensor:
        return as_real(sent[key])

    def after(key: str) -> Tensor:
        tensor, original = as_real(reply.get(key, sent[key])), before(key)
        if tensor.shape != original.shape and not tensor.numel() == original.numel() == 1:
            raise Refusal(f"tensor {key} has shape {tuple(tensor.shape)}, not {tuple(original.shape)}")
        return tensor.reshape(original.shape).to(torch.promote_types(original.dtype, torch.float32))

    for key in asked.frozen:
        if not after(key).float().allclose(before(key).float(), HALF_PRECISION, 1e-7, equal_nan=True):
            raise Refusal(FROZEN.format(key))
    old, new = ({n: read(key).double() for n, key in asked.statistics.items()} for read in (before, after))
    sizes = [before(key).numel() for key in asked.parameters]
    update = {PARAMETERS: torch.empty(sum(sizes), dtype=torch.float32)}
    for key, part in zip(asked.parameters, update[PARAMETERS].split(sizes), strict=True):
        torch.sub(after(key).flatten(), before(key).flatten(), out=part)
    if old:
        update[STATISTICS] = torch.cat([each.flatten() for each in in_units(old, new).values()]).float()
    lengths = {name: norm([block]) for name, block in update.items()}
    if not math.isfinite(sum(lengths.values())):
        raise Refusal("the update holds NaN or infinity")
    if asked.head:
        rows = after(asked.head[0]) - before(asked.head[0])
        lengths[BALANCE] = norm([rows.sum(asked.head[1])]) / norm([rows]) if rows.any() else 1
    return update, {name: _vote(length) for name, length in lengths.items()}


def _vote(length: float) -> Tensor:
    """A one at the level of that norm, rounded up. A sum of votes is a histogram."""
    level = math.ceil(VOTES_AN_OCTAVE * math.log2(length)) + LEVELS // 2 if length else 0
    return (torch.arange(LEVELS) == min(max(level, 0), LEVELS - 1)).int()


def lengths_in(histogram: np.ndarray) -> list[float]:
    """The norms that a sum of votes stands for, shortest first."""
    levels = np.repeat(np.arange(LEVELS), histogram).tolist()
    return [2 ** ((level - LEVELS // 2) / VOTES_AN_OCTAVE) if level else 0.0 for level in levels]


def words_of(update: State, order: Mask) -> Blocks:
    """Clip each block and round it towards zero, so that its norm is at most its clip times its scale.

    The words take the place of the `update` in memory.
    """
    words = {}
    for name, block in update.items():
        clip, scale, length = order.clips[name], order.scales[name], norm([block])
        if clip * scale > SPAN * (1 + ROUNDING):
            raise Refusal("the term that the server asks for would not fit in the sum")
        factor = scale * (1 - ROUNDING) * min(1, clip / length) if length else 0
        for part in block.split(CHUNK):
            part.view(torch.int32).copy_(part.double().mul_(factor))
        words[name] = block.numpy().view(WORD)
    return words


def metrics_of(records: Mapping[str, Mapping[str, object]]) -> State:
    """The numbers and lists of numbers among these metrics, as blocks. All else stays at the site."""
    blocks = {}
    for record, metrics in records.items():
        for name, value in metrics.items():
            values = value if isinstance(value, list) else [value]
            if values and all(isinstance(v, int | float) and abs(v) < LARGEST_METRIC for v in values):
                label = json.dumps([record, name, isinstance(value, list)])
                blocks[label] = torch.tensor(values, dtype=torch.float64)
    return blocks


def metric_words(metrics: State, share: float) -> Blocks:
    """A site's terms of the metrics' weighted means."""
    return {label: (t * (share * METRIC_STEPS)).round().long().numpy() for label, t in metrics.items()}


def means_in(total: Blocks, share: float) -> Metrics:
    """The metrics' means, given the `share` of the weight that the summed sites have together."""
    means: Metrics = {}
    for label in sorted(total.keys() - {PARAMETERS, STATISTICS}):
        record, name, is_list = LABEL.validate_json(label)
        values = (total[label] / (share * METRIC_STEPS)).round(METRIC_DECIMALS).tolist()
        means.setdefault(record, {})[name] = values if is_list else values[0]
    return means
