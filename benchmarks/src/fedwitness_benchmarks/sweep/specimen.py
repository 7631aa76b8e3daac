"""One architecture to try: how to build it, feed it, train it and save it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

Batch = tuple[Any, ...] | dict[str, Any]  # arguments, or keywords
ROWS = 2  # of a batch: the fewest on which BatchNorm trains


def save_state_dict(model: nn.Module, folder: Path) -> Path:
    torch.save(model.state_dict(), folder / "model.pth")
    return folder / "model.pth"


@dataclass(frozen=True)
class Specimen:
    kind: str  # the row of the docs' table
    build: Callable[[], nn.Module]
    batch: Callable[[], Batch]  # a new random one at each call
    save: Callable[[Any, Path], Path] = save_state_dict
    targets: Callable[[], Any] | None = None  # a detector's last argument in training
