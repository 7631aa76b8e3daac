"""The built-in classifiers. No forward pass fixes a width, so a pruned or widened copy still runs."""

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from fedwitness.errors import InputError

Shape = tuple[int, ...]


def _sequence(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _image(shape: Shape) -> Shape:
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise InputError(
            f"This model needs images of at least 4x4 pixels, and the inputs have shape {shape}. "
            'For a table or signals, use model.name = "mlp" or "softmax", or your own model.factory.'
        )
    return shape


def softmax(shape: Shape, classes: int) -> nn.Module:
    """Multinomial logistic regression."""
    return _sequence(flatten=nn.Flatten(), head=nn.Linear(math.prod(shape), classes))


def mlp(shape: Shape, classes: int) -> nn.Module:
    """A perceptron with two hidden layers."""
    return _sequence(
        flatten=nn.Flatten(),
        fc1=nn.Linear(math.prod(shape), 128),
        relu1=nn.ReLU(),
        fc2=nn.Linear(128, 256),
        relu2=nn.ReLU(),
        head=nn.Linear(256, classes),
    )


def small_cnn(shape: Shape, classes: int) -> nn.Module:
    """Two convolutions and two dense layers."""
    channels, height, width = _image(shape)
    return _sequence(
        conv1=nn.Conv2d(channels, 16, 5, padding=2),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(16, 32, 5, padding=2),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        fc=nn.Linear(32 * (height // 4) * (width // 4), 256),
        relu3=nn.ReLU(),
        head=nn.Linear(256, classes),
    )


def digits_cnn(shape: Shape, classes: int) -> nn.Module:
    """The network of FedBN's Digits benchmark (Li et al., 2021)."""
    channels, height, width = _image(shape)
    return _sequence(
        conv1=nn.Conv2d(channels, 64, 5, padding=2),
        bn1=nn.BatchNorm2d(64),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(64, 64, 5, padding=2),
        bn2=nn.BatchNorm2d(64),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        conv3=nn.Conv2d(64, 128, 5, padding=2),
        bn3=nn.BatchNorm2d(128),
        relu3=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(128 * (height // 4) * (width // 4), 2048),
        bn4=nn.BatchNorm1d(2048),
        relu4=nn.ReLU(),
        fc2=nn.Linear(2048, 512),
        bn5=nn.BatchNorm1d(512),
        relu5=nn.ReLU(),
        head=nn.Linear(512, classes),
    )


class PreActivationBlock(nn.Module):
    """A residual block with BatchNorm and ReLU before each convolution (He et al., 2016)."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            convolutions = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            convolutions = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.bn1, self.relu1 = nn.BatchNorm2d(inputs), nn.ReLU()
        self.branch = nn.Sequential()
        for number, (before, after, kernel, step) in enumerate(convolutions, 1):
            if number > 1:
                self.branch.add_module(f"bn{number}", nn.BatchNorm2d(before))
                self.branch.add_module(f"relu{number}", nn.ReLU())
            self.branch.add_module(
                f"conv{number}", nn.Conv2d(before, after, kernel, step, kernel // 2, bias=False)
            )
        reshapes = stride != 1 or inputs != self.outputs
        self.shortcut = nn.Conv2d(inputs, self.outputs, 1, stride, bias=False) if reshapes else None

    def forward(self, x: Tensor) -> Tensor:
        """Add the branch to the input, or to its shortcut."""
        activated = self.relu1(self.bn1(x))
        skipped = x if self.shortcut is None else self.shortcut(activated)
        return self.branch(activated) + skipped


def preresnet(shape: Shape, classes: int, depths: tuple[int, ...], bottleneck: bool) -> nn.Module:
    """A ResNet of pre-activation blocks, with `depths` of them in each stage."""
    features = 64
    layers: dict[str, nn.Module] = {"stem": nn.Conv2d(_image(shape)[0], features, 3, padding=1, bias=False)}
    for stage, depth in enumerate(depths):
        blocks = []
        for position in range(depth):
            stride = 2 if stage and not position else 1
            blocks.append(PreActivationBlock(features, 64 * 2**stage, stride, bottleneck))
            features = blocks[-1].outputs
        layers[f"stage{stage + 1}"] = nn.Sequential(*blocks)
    return _sequence(
        **layers,
        bn=nn.BatchNorm2d(features),
        relu=nn.ReLU(),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        head=nn.Linear(features, classes),
    )


BUILT_IN: dict[str, Callable[[Shape, int], nn.Module]] = {
    "small-cnn": small_cnn,
    "digits-cnn": digits_cnn,
    "preresnet-18": partial(preresnet, depths=(2, 2, 2, 2), bottleneck=False),
    "preresnet-50": partial(preresnet, depths=(3, 4, 6, 3), bottleneck=True),
    "softmax": softmax,
    "mlp": mlp,
}
