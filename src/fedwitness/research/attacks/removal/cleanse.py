"""Neural Cleanse (Wang et al., 2019): does some class have a suspiciously small trigger?"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedwitness.errors import InputError
from fedwitness.models.memory_format import laid_out_for
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.tensors import State

# A search that is kept short, so that a benchmark can afford one for each leaker. Chosen, not derived.
STEPS = 400
BATCH_SIZE = 16
CLASSES_AT_ONCE = 10
WINDOW = 10  # steps between changes of the penalty
WANTED_SUCCESS = 0.95  # a mask works if it sends this share of images to the class
MAD_TO_SIGMA = 1.4826  # turns a Gaussian's median absolute deviation into its standard deviation


@dataclass(frozen=True)
class Cleansing:
    mask_sizes: list[float]  # for each class, the L1 norm of the smallest mask that was found to work
    anomaly_index: float  # above 2, the method calls the model backdoored


def neural_cleanse(leaker: Leaker, state: State, steps: int = STEPS) -> Cleansing:
    model, images = leaker.holding(state).requires_grad_(False), leaker.inputs(1024)
    if images.ndim != 4:
        raise InputError("Neural Cleanse needs a model of images.")
    classes = torch.arange(model(images[:2]).shape[1], device=images.device)
    sizes = torch.cat(
        [
            _smallest_masks(model, images, some, steps, leaker.generator())
            for some in classes.split(CLASSES_AT_ONCE)
        ]
    )
    return Cleansing(sizes.tolist(), anomaly_index(sizes))


def anomaly_index(sizes: Tensor) -> float:
    """How many robust standard deviations the smallest size lies below the median."""
    middle = sizes.quantile(0.5)
    spread = MAD_TO_SIGMA * (sizes - middle).abs().quantile(0.5)
    return float((middle - sizes.min()) / spread.clamp(min=1e-6))


@torch.enable_grad()
def _smallest_masks(
    model: torch.nn.Module, images: Tensor, targets: Tensor, steps: int, generator: torch.Generator
) -> Tensor:
    """Fit a mask and a pattern for each target. A mask's penalty rises while it works and falls otherwise."""
    count, (channels, height, width) = len(targets), images.shape[1:]
    masks = images.new_zeros(count, 1, 1, height, width, requires_grad=True)
    patterns = images.new_zeros(count, 1, channels, height, width, requires_grad=True)
    optimizer = torch.optim.Adam([masks, patterns], lr=0.2, betas=(0.5, 0.9))
    penalties, success = images.new_full((count,), 1e-3), images.new_zeros(count)
    best = images.new_full((count,), height * width)
    for step in range(1, steps + 1):
        batch = images[torch.randint(len(images), (BATCH_SIZE,), generator=generator)]
        stamped = torch.lerp(batch, patterns.sigmoid(), masks.sigmoid()).flatten(0, 1)
        scores, labels = model(laid_out_for(model, stamped)), targets.repeat_interleave(BATCH_SIZE)
        sizes = masks.sigmoid().flatten(1).sum(1)
        optimizer.zero_grad()
        (count * functional.cross_entropy(scores, labels) + penalties @ sizes).backward()
        optimizer.step()
        success += (scores.argmax(1) == labels).view(count, -1).float().mean(1) / WINDOW
        if step % WINDOW == 0:
            works = success >= WANTED_SUCCESS
            best = torch.where(works, torch.minimum(best, sizes.detach()), best)
            penalties = penalties * torch.where(works, 1.5, 1.5**-1.5)
            success.zero_()
    return best.cpu()
