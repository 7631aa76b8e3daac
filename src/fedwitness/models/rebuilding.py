"""Finding the factory of a model that was handed over ready-made."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from fedwitness.models.discovery import Discovery
from fedwitness.models.factory import call_factory
from fedwitness.models.outputs import predictions_in
from fedwitness.models.running import borrowed, probing
from fedwitness.settings.task import ModelSettings


def settings_that_rebuild(model: nn.Module, found: Discovery) -> ModelSettings | None:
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
    build = partial(call_factory, f"{kind.__module__}:{kind.__name__}", folder)
    return settings if builds_the_same(build, model, found) else None


def builds_the_same(build: Callable[[], nn.Module], model: nn.Module, found: Discovery) -> bool:
    """Whether what `build` gives computes the model's function, once it has the model's weights."""
    batch = found.example or [torch.rand(4, *found.interface.inputs[0].shape)]
    if (vocabulary := found.interface.inputs[0].vocabulary) and not found.example:
        batch = [(batch[0] * vocabulary).to(getattr(torch, found.interface.inputs[0].dtype))]

    def outputs(each: nn.Module) -> Tensor:
        with probing(each):
            return torch.cat(
                [t.flatten().float().cpu() for t in predictions_in(found.interface.run(each, batch))]
            )

    try:
        rebuilt = build()
        rebuilt.load_state_dict(model.state_dict())
        return torch.allclose(outputs(borrowed(model).cpu()), outputs(rebuilt), atol=1e-6)
    except Exception:  # the class built with its defaults may fail on the example in any way
        return False
