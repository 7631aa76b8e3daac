"""Finding or trying the factory of a model that was handed over ready-made."""

from collections.abc import Callable
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from fedwitness.errors import InputError
from fedwitness.models.adapters import adapters_of
from fedwitness.models.discovery import Discovery
from fedwitness.models.evaluation import device_of
from fedwitness.models.factory import call_factory, find_factory
from fedwitness.models.outputs import predictions_in
from fedwitness.models.running import borrowed, probing, widened_model
from fedwitness.settings.task import ModelSettings

# Of the outputs' norm. A factory that builds in another precision differs by less.
MOST_DIFFERENCE = 0.05


def settings_that_rebuild(model: nn.Module, found: Discovery) -> ModelSettings | None:
    """The model's class as its factory, if calling it with no arguments gives the same function."""
    kind = type(model)
    folder = _folder_of(kind.__module__)
    if folder is None or kind.__qualname__ != kind.__name__:
        return None
    settings = ModelSettings(factory=f"{kind.__module__}:{kind.__name__}", folder=folder)
    build = partial(call_factory, f"{kind.__module__}:{kind.__name__}", folder)
    return settings if builds_the_same(build, model, found) else None


def tried(settings: ModelSettings, model: nn.Module, found: Discovery) -> ModelSettings:
    """`settings`, with the folder in which its factory is found. Raises InputError unless it builds `model`.

    So a factory that `release` could not use shows before round 1, and not after the training.
    """
    if not settings.factory:
        return settings
    module, advice = settings.factory.partition(":")[0], "Mend model.factory, or leave it out."
    if module == "__main__":
        raise InputError(f"model.factory is in __main__, which no later command can import. {advice}")
    if not PathFinder.find_spec(module.partition(".")[0], [str(settings.folder)]):
        settings = settings.model_copy(update={"folder": _folder_of(module) or settings.folder})
    assert settings.factory
    if adapters_of(model):  # a second base model may not fit in memory, and `release` needs none
        find_factory(settings.factory, settings.folder)
        return settings
    rebuilt = call_factory(settings.factory, settings.folder)
    try:
        rebuilt.load_state_dict(model.state_dict())
        # On the app's device, since some layers run nowhere else.
        pair = borrowed(model), rebuilt.to(device_of(model))
        ours, theirs = (_outputs(widened_model(each), found) for each in pair)
        is_same = not (ours - theirs).norm() > MOST_DIFFERENCE * ours.norm()
    except Exception as error:  # the model is the user's code
        raise InputError(
            f"{settings.factory} builds another model than the app's: {error!s:.300} {advice}"
        ) from error
    if not is_same:
        raise InputError(f"{settings.factory} builds a model whose outputs are not the app's. {advice}")
    return settings


def builds_the_same(build: Callable[[], nn.Module], model: nn.Module, found: Discovery) -> bool:
    """Whether what `build` gives computes the model's function, once it has the model's weights."""
    try:
        rebuilt = build()
        rebuilt.load_state_dict(model.state_dict())
        return torch.allclose(_outputs(borrowed(model).cpu(), found), _outputs(rebuilt, found), atol=1e-6)
    except Exception:  # the class built with its defaults may fail on the example in any way
        return False


def _outputs(model: nn.Module, found: Discovery) -> Tensor:
    """The model's outputs on the example, or else on random inputs, which are the same at every call."""
    first = found.interface.inputs[0]
    with probing(model):
        batch = found.example or [torch.rand(4, *first.shape)]
        if first.vocabulary and not found.example:
            batch = [(batch[0] * first.vocabulary).to(getattr(torch, first.dtype))]
        return torch.cat(
            [t.flatten().float().cpu() for t in predictions_in(found.interface.run(model, batch))]
        )


def _folder_of(module: str) -> Path | None:
    """The folder from which this program imports that module, if another program could too."""
    try:
        spec = None if module == "__main__" else find_spec(module)
    except (ImportError, ValueError):
        return None
    if spec is None or not spec.has_location or not spec.origin:
        return None
    path = Path(spec.origin).resolve()
    folder = path.parents[module.count(".") + (path.stem == "__init__")]
    # An installed module is found without help, and is not copied into the run.
    return Path() if folder.name in ("site-packages", "dist-packages") else folder
