"""The authors' classifier. Their figure is its best accuracy on the test split, which no epsilon covers."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedwitness.client.training import seeded
from fedwitness.data import Dataset, as_inputs
from fedwitness.tensors import pick_device

TESTED_AT_ONCE = 50  # few enough for a CPU's cache


class Schedule(NamedTuple):
    """Plain SGD, with a look at the test split after every `steps`."""

    looks: int
    steps: int
    batch_size: int
    rate: float


SCHEDULES = {
    "smoke": Schedule(2, 2, 32, 0.05),
    # The authors' takes hours on a core. The rates of these steps add up to those of 128 of their epochs.
    "standard": Schedule(8, 125, 32, 0.05),
    "full": Schedule(600, 196, 512, 0.002),  # the authors': 600 epochs of 100,000 images
}


def accuracies(x: Tensor, y: Tensor, data: Dataset, schedule: Schedule, seed: int) -> list[float]:
    """The accuracy on the test split at each look, of a classifier that trains on `x` and `y`."""
    device, found = pick_device(), []
    x, y, x_test, y_test = (each.to(device) for each in (x, y, data.x_test, data.y_test))
    with seeded(seed, device):
        model = _classifier(data).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer = torch.optim.SGD(model.parameters(), schedule.rate)
        for _ in range(schedule.looks):
            model.train()
            for rows in torch.randint(len(y), (schedule.steps, schedule.batch_size), device=device):
                optimizer.zero_grad()
                cross_entropy(model(as_inputs(x[rows])), y[rows]).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                answers = [model(as_inputs(part)).argmax(1) for part in x_test.split(TESTED_AT_ONCE)]
            found.append(float((torch.cat(answers) == y_test).float().mean()))
    return found


def _classifier(data: Dataset) -> nn.Sequential:
    channels, height, width = data.input_shape
    model = nn.Sequential(
        nn.Conv2d(channels, 32, 3),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(64 * (height // 2 - 3) * (width // 2 - 3), 64),
        nn.ReLU(),
        nn.Linear(64, data.classes),
    )
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:  # as Keras starts them
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model
