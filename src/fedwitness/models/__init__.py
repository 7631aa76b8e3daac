"""What a model takes, returns, shares and is made of, and the built-in classifiers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedwitness.models.building import build_model
    from fedwitness.models.evaluation import accuracy, loss_and_accuracy

__all__ = ["accuracy", "build_model", "loss_and_accuracy"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `kinds` can be read without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "building" if name == "build_model" else "evaluation"
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)
