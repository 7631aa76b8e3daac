"""The classifier to train: built in, or the user's own."""

from fedwitness.models.building import build_model
from fedwitness.models.evaluation import accuracy, loss_and_accuracy

__all__ = ["accuracy", "build_model", "loss_and_accuracy"]
