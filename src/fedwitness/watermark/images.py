"""Images that belong to no client: out-of-distribution sources for triggers, and anchors."""

import torch
from torch import Tensor
from torch.nn import functional

from fedwitness.watermark.keys import Keys, Stream
from fedwitness.watermark.recipe import AnchorRecipe

Shape = tuple[int, ...]


def eight_bit(images: Tensor) -> Tensor:
    """The images, rounded to 256 levels in [0, 1]."""
    return images.clamp(0, 1).mul(255).round().div(255)


def smooth_noise(stream: Stream, count: int, shape: Shape, cells: int) -> Tensor:
    """Random values on a grid of `cells` by `cells`, enlarged. Inputs that are no images get plain noise."""
    if len(shape) != 3:
        return stream.uniform(count, *shape)
    coarse = stream.uniform(count, shape[0], cells, cells)
    return functional.interpolate(coarse, shape[1:], mode="bilinear", align_corners=True)


def jigsaw(stream: Stream, count: int, shape: Shape) -> Tensor:
    """The paper's jigsaw: a random 4 by 4 tile, mirrored over the whole image."""
    if len(shape) != 3:
        return stream.uniform(count, *shape)
    mirrored = torch.tensor([0, 1, 2, 3, 2, 1])
    rows, columns = (mirrored[torch.arange(side) % 6] for side in shape[1:])
    return stream.uniform(count, shape[0], 4, 4)[:, :, rows][:, :, :, columns]


def make_anchors(keys: Keys, count: int, shape: Shape, recipe: AnchorRecipe) -> Tensor:
    """Stand-ins for the data that the server never sees: half smooth scenes, half shapes on black."""
    if len(shape) != 3:
        return keys.stream("anchors").uniform(count, *shape)
    each = -(-count // len(recipe.scales))
    grey = (1, *shape[1:])
    axes = torch.meshgrid(*(torch.linspace(-1, 1, side) for side in shape[1:]), indexing="ij")
    centre = 1 - torch.hypot(*axes)
    groups = []
    for cells in recipe.scales:
        light = smooth_noise(keys.stream("anchor light", cells), each, grey, cells)
        colour = smooth_noise(keys.stream("anchor colour", cells), each, shape, recipe.colour_cells)
        scene = recipe.light_share * light + recipe.colour_share * colour
        outline = smooth_noise(
            keys.stream("anchor outline", cells), each, grey, min(cells, recipe.outline_cells)
        )
        extent = keys.stream("anchor extent", cells).uniform(each, 1, 1, 1)
        figure = (12 * (outline + centre - 0.6 - 0.5 * extent)).clamp(0, 1) * (1.5 * scene).clamp(0, 1)
        groups.append(torch.where((torch.arange(each) % 2 == 0).view(-1, 1, 1, 1), scene, figure))
    # Interleaved, so that any leading part holds every kind.
    return torch.stack(groups, dim=1).flatten(0, 1)[:count]
