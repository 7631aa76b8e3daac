"""A data set in memory."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedwitness.encoding import Encoding
from fedwitness.tensors import digest


@dataclass(frozen=True, eq=False)
class Dataset:
    """Training and test examples: uint8 NCHW images, or float32 rows (N x D) or signals (N x C x time).

    Labels and domains are int64, from 0.
    """

    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor
    domain_train: Tensor
    encoding: Encoding = field(default_factory=Encoding)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return tuple(self.x_train.shape[1:])

    @property
    def classes(self) -> int:
        """The number of classes: one more than the highest label."""
        return int(torch.cat([self.y_train, self.y_test]).max()) + 1

    @property
    def training_digest(self) -> str:
        """A digest of the training inputs and labels."""
        return digest({"x": self.x_train, "y": self.y_train})


class Examples(NamedTuple):
    """What a reader found, before labels are checked. The last `test_count` rows are the test split."""

    x: Tensor
    y: np.ndarray
    test_count: int = 0
    class_names: tuple[str, ...] = ()  # set where the classes came as names, and `y` indexes them
    bits: int | None = None  # that its files of 16-bit grey use


def is_table(path: Path) -> bool:
    """Whether the file's suffix is that of a table."""
    return path.suffix.lower() in (".csv", ".tsv", ".tab", ".txt")


def as_inputs(x: Tensor) -> Tensor:
    """What the model sees: float32, with images scaled to [0, 1]."""
    return x.float().div_(255) if x.dtype == torch.uint8 else x.float()
