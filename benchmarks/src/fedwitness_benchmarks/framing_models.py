"""Small classifiers of images, for every kind of layer that carries a code."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedwitness.models.builtin import PreActivationBlock, Shape, small_cnn
from fedwitness_benchmarks.extras import needs

WIDTH = 48  # of a sequence's states: wide enough to hold a code, and quick to differentiate twice


def perceptron(shape: Shape, classes: int) -> nn.Module:
    hidden = nn.Linear(math.prod(shape), 192), nn.ReLU(), nn.Linear(192, 256), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, classes))


def residual(shape: Shape, classes: int) -> nn.Module:
    blocks = PreActivationBlock(16, 16, 1, False), PreActivationBlock(16, 32, 2, False)
    pooled = nn.BatchNorm2d(32), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    hidden = nn.Linear(128, 256), nn.BatchNorm1d(256), nn.ReLU()
    stem = nn.Conv2d(shape[0], 16, 3, 2, 1, bias=False)
    return nn.Sequential(stem, *blocks, *pooled, *hidden, nn.Linear(256, classes))


def signal(shape: Shape, classes: int) -> nn.Module:
    """Each row of the image is a channel of a signal."""
    down = nn.Conv1d(shape[0] * shape[1], WIDTH, 3, 2, 1), nn.ReLU()
    up = nn.ConvTranspose1d(WIDTH, WIDTH, 4, 2, 1), nn.ReLU()
    head = nn.AdaptiveAvgPool1d(4), nn.Flatten(), nn.Linear(4 * WIDTH, classes)
    return nn.Sequential(nn.Flatten(1, 2), *down, *up, *head)


class Recurrent(nn.Module):
    """Reads the image row by row."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(shape[-1], WIDTH, batch_first=True), nn.Linear(WIDTH, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.lstm(images.flatten(1, 2))[0].mean(1))


class Attending(nn.Module):
    """Sixteen patches, each a token that tells its place and its brightness, and a transformer layer."""

    GRID, LEVELS = 4, 8

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(self.GRID**2 * self.LEVELS, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, classes)

    def forward(self, images: Tensor) -> Tensor:
        patches = nn.functional.adaptive_avg_pool2d(images.mean(1), self.GRID).flatten(1)
        levels = (patches * self.LEVELS).long().clamp(0, self.LEVELS - 1)
        ids = levels + self.LEVELS * torch.arange(self.GRID**2, device=images.device)
        return self.head(self.layer(self.tokens(ids)).mean(1))


def adapted(shape: Shape, classes: int) -> nn.Module:
    """The perceptron, frozen, with an adapter on each layer."""
    peft = needs("peft")
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["1", "3", "5"])
    return peft.get_peft_model(perceptron(shape, classes), config)


Builder = Callable[[Shape, int], nn.Module]

# Those whose last layers an attacker can steer by hand, and then the rest.
PLAIN: dict[str, Builder] = {"perceptron": perceptron, "small-cnn": small_cnn, "residual": residual}
OTHERS: dict[str, Builder] = {"signal": signal, "lstm": Recurrent, "attention": Attending, "lora": adapted}
