"""What a model takes, returns, shares and is made of, and the built-in classifiers."""

from fedwitness.models.building import build_model
from fedwitness.models.evaluation import accuracy, loss_and_accuracy

__all__ = ["accuracy", "build_model", "loss_and_accuracy"]
