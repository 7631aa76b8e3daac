"""Networks of other architectures, taught by a copy's answers alone."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedwitness.data import as_inputs
from fedwitness.models.builtin import PreActivationBlock, Shape, mlp

BATCH, PEAK_RATE = 64, 4e-3


def lenet(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 12, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(12, 24, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(24 * (shape[1] // 4) * (shape[2] // 4), 120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)),
    )


def residual(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(shape[0], 16, 4, stride=2, padding=1),
        PreActivationBlock(16, 24, 2, bottleneck=False),
        PreActivationBlock(24, 48, 2, bottleneck=False),
        *(nn.BatchNorm2d(48), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(192, classes)),
    )


ARCHITECTURES: dict[str, Callable[[Shape, int], nn.Module]] = {
    "perceptron": mlp,
    "lenet": lenet,
    "residual": residual,
}


@torch.enable_grad()
def taught(architecture: str, images: Tensor, answers: Tensor, steps: int, seed: int) -> nn.Module:
    """A fresh network on the device of `images`, trained towards `answers`, a row of probabilities each."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = ARCHITECTURES[architecture](tuple(images.shape[1:]), answers.shape[1])
        batches = torch.randint(len(images), (steps, BATCH)).to(images.device)
    model.to(images.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, PEAK_RATE, steps, cycle_momentum=False)
    answers = answers.to(images.device, torch.float32)
    for rows in batches:
        optimiser.zero_grad()
        cross_entropy(model(as_inputs(images[rows])), answers[rows]).backward()
        optimiser.step()
        schedule.step()
    return model.eval().requires_grad_(False)
