"""Made-up inputs like a model's example, on which its mark is kept faint. No client's data is needed."""

import torch
from torch import Tensor
from torch.nn import functional

from fedwitness.models.interface import Batch, Input, Interface
from fedwitness.watermark.keys import Keys, Stream
from fedwitness.watermark.recipe import AnchorRecipe

INTERPOLATIONS = {1: "linear", 2: "bilinear", 3: "trilinear"}


def has_variation(given: Batch) -> bool:
    """Whether the batch has any two different values, which a placeholder such as zeros has not."""
    return any(each.min() < each.max() for each in given)


def make_probes(
    keys: Keys, interface: Interface, given: Batch, count: int, recipe: AnchorRecipe
) -> list[Tensor]:
    """A batch of `count` inputs: those that are `given`, and then made-up ones like them."""
    batch = []
    for at, kind in enumerate(interface.inputs):
        like = given[at] if given else torch.ones(1, *kind.shape)
        made = _like(like, kind, keys.stream("probes", at), count, recipe).to(getattr(torch, kind.dtype))
        batch.append(torch.cat([like.to(made.dtype), made])[:count] if has_variation(given) else made)
    return batch


def _like(given: Tensor, kind: Input, stream: Stream, count: int, recipe: AnchorRecipe) -> Tensor:
    shape = (count, *kind.shape)
    if kind.vocabulary:
        return torch.tensor(stream.below(kind.vocabulary, count * given[0].numel())).view(shape)
    if not getattr(torch, kind.dtype).is_floating_point:  # masks, lengths and labels have rules of their own
        return given[torch.arange(count) % len(given)]
    if given.min() == given.max():
        return _noise(stream, shape, recipe.smooth_cells).sigmoid()
    given = given.float()
    # The columns of a table each have their own scale.
    over = 0 if given.ndim == 2 and len(given) >= recipe.rows_for_statistics else None
    return given.mean(over) + given.std(over, correction=0) * _noise(stream, shape, recipe.smooth_cells)


def _noise(stream: Stream, shape: tuple[int, ...], cells: int) -> Tensor:
    """Noise of about unit variance. Every second example is smooth along any axes after the channels."""
    white = stream.gaussian(*shape)
    if mode := INTERPOLATIONS.get(len(shape) - 2):
        coarse = white[(slice(None, None, 2), slice(None), *[slice(cells)] * (len(shape) - 2))]
        white[::2] = functional.interpolate(coarse, shape[2:], mode=mode, align_corners=True)
    return white
