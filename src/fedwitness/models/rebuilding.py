"""Finding the factory of a model that was handed over ready-made."""

import copy
import sys
from pathlib import Path

import torch
from torch import nn

from fedwitness.errors import InputError
from fedwitness.models.building import build_model
from fedwitness.models.evaluation import evaluating
from fedwitness.settings.task import ModelSettings


def settings_that_rebuild(model: nn.Module, input_shape: tuple[int, ...]) -> ModelSettings | None:
    """The model's class as its factory, if calling it with no arguments gives the same function."""
    kind = type(model)
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file is None or kind.__module__ == "__main__" or kind.__qualname__ != kind.__name__:
        return None
    path = Path(file).resolve()
    folder = path.parents[kind.__module__.count(".") + (path.stem == "__init__")]
    if folder.name in ("site-packages", "dist-packages"):
        folder = Path()  # an installed module is found without help, and is not copied into the run
    settings = ModelSettings(factory=f"{kind.__module__}:{kind.__name__}", folder=folder)
    original = copy.deepcopy(model).cpu()
    inputs = torch.rand(4, *input_shape, generator=torch.Generator().manual_seed(0))
    try:
        rebuilt = build_model(settings, input_shape, classes=1)
        rebuilt.load_state_dict(original.state_dict())
        with evaluating(original), evaluating(rebuilt):
            return settings if torch.allclose(original(inputs), rebuilt(inputs), atol=1e-6) else None
    except (InputError, RuntimeError):
        return None
