"""The images to ask about. They depend on unmarked models and on the suspect's answers, never on a code."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fedwitness.data import as_inputs
from fedwitness.data.images import conform, to_tensor
from fedwitness.data.labels import spread
from fedwitness.errors import InputError
from fedwitness.watermark.code.calibration import centred
from fedwitness.watermark.images import Shape, eight_bit, make_anchors
from fedwitness.watermark.keys import Keys
from fedwitness.watermark.recipe import AnchorRecipe

CELL_SIZES = (1, 2, 1, 3, 2, 4)
BALANCING_STEPS = 6
BATCH_VALUES = 1 << 17
CPU_BATCH_VALUES = 3 << 14  # a larger batch's activations leave the cache, and take fresh pages every time
CHOICE = 4  # given inputs looked at for each query: more would gain little


def batch_size_for(images: Tensor) -> int:
    """How many such images go in a batch, so that a backward pass fits in memory."""
    return max(8, (CPU_BATCH_VALUES if images.is_cpu else BATCH_VALUES) // images[0].numel())


def opening_queries(keys: Keys, budget: int, shape: Shape, recipe: AnchorRecipe) -> Tensor:
    """Images for a tenth of the budget, which tell the run's model that the suspect is nearest to."""
    count = max(budget // 10, min(budget, 32))
    scenes = make_anchors(keys, count // 2, shape, recipe)  # a model may give every speckle the same label
    return eight_bit(torch.cat([speckles(keys, 0, count - len(scenes), shape), scenes]))


def speckles(keys: Keys, wave: int, count: int, shape: Shape) -> Tensor:
    """Bright cells on black, of many sizes and densities. Codes are hidden from natural images, not these."""
    if len(shape) != 3:
        return keys.stream("queries", wave).uniform(count, *shape)
    images = torch.empty(count, *shape)
    for first, cell in enumerate(CELL_SIZES[:count]):
        some = images[first :: len(CELL_SIZES)]
        grid = [-(-side // cell) for side in shape[1:]]
        density = 0.05 + 0.45 * keys.stream("query density", wave, first).uniform(len(some), 1, 1, 1)
        cells = keys.stream("queries", wave, first).uniform(len(some), shape[0], *grid) < density
        some.copy_(interpolate(cells.float(), shape[1:]))
    return images


def on_ties(images: Tensor, score: Callable[[Tensor], Tensor], rivals: int) -> Tensor:
    """Nudge each image until its `rivals` likeliest classes tie. There the faintest change shows."""
    return torch.cat([_balanced(batch, score, rivals) for batch in images.split(batch_size_for(images))])


@torch.enable_grad()
def _balanced(images: Tensor, score: Callable[[Tensor], Tensor], rivals: int) -> Tensor:
    for _ in range(BALANCING_STEPS):
        images = images.detach().requires_grad_()
        scores = score(images)
        gaps = centred(scores.topk(min(rivals, scores.shape[1])).values).square().sum(1)
        (slope,) = torch.autograd.grad(gaps.sum(), images)
        slope = slope * (((images > 0) | (slope < 0)) & ((images < 1) | (slope > 0)))
        # Newton's step on the length of the gaps, which is exact for two rivals and a linear model.
        length = 2 * gaps.to(slope) / (slope.flatten(1).square().sum(1) + 1e-20)
        step = slope * length.view(-1, *[1] * (slope.ndim - 1))
        images = (images - step.nan_to_num(0, 0, 0)).clamp(0, 1)
    return eight_bit(images.detach())


def given_inputs(inputs: npt.ArrayLike | Tensor, shape: Shape) -> Tensor:
    """The user's own queries: images of any usual layout and size, brought to [0, 1], or rows as they are."""
    try:
        array = inputs.detach().cpu().numpy() if isinstance(inputs, Tensor) else np.asarray(inputs)
    except (ValueError, TypeError):
        raise InputError("`inputs` must be one array, with an input in each row.") from None
    if len(shape) != 3 and array.shape[1:] != shape:
        raise InputError(
            f"`inputs` has shape {array.shape}, and the run's model takes rows of shape {shape}."
        )
    found = to_tensor(array, "`inputs`", signals=len(shape) == 2)
    return conform(found, shape[0], (shape[1], shape[2]), "`inputs`") if len(shape) == 3 else found


def most_doubtful(inputs: Tensor, count: int, score: Callable[[Tensor], Tensor]) -> Tensor:
    """The `count` inputs of which the model is least sure, in their order. A sure answer tells little."""
    if len(inputs) <= count:
        return as_inputs(inputs)
    inputs = inputs[spread(len(inputs), CHOICE * count)]
    batches = inputs.split(batch_size_for(inputs))
    sureness = torch.cat([score(as_inputs(batch)).softmax(1).square().sum(1) for batch in batches])
    return as_inputs(inputs[sureness.argsort()[:count].sort().values])
