"""One participant: its data, and what it does with a model that it is sent."""

import hashlib
from dataclasses import dataclass, field

import torch
from torch import nn

from fedwitness.client.training import BatchTransform, train_locally
from fedwitness.data import Dataset
from fedwitness.models import loss_and_accuracy
from fedwitness.models.plain import load_state
from fedwitness.settings.task import TrainingSettings
from fedwitness.tensors import State, state_of


class Refusal(Exception):
    """Why a site will not do as the server asks. The text is sent back, so it says nothing of the data."""


@dataclass(eq=False)
class Site:
    """An honest site. Another behaviour is a subclass that overrides `train`.

    `model` is scratch space, overwritten by every message, so sites that take turns can share one.
    """

    name: str
    model: nn.Module
    data: Dataset
    training: TrainingSettings
    device: torch.device | str = "cpu"
    seed: int = 0
    loss: float | None = field(default=None, init=False)  # of the latest `fit`
    rounds_left: object = field(default=None, init=False)  # as the latest message says, its own included

    def check_training(self, state: State, server_round: int) -> None:
        """Raise Refusal if `train` would."""

    def check_evaluating(self) -> None:
        """Raise Refusal if `evaluate` would."""

    @property
    def examples(self) -> int:
        """The number of training examples, as the server is told it."""
        return len(self.data.y_train)

    def metrics(self, seconds: float) -> dict[str, int | float]:
        """Give what the server is told of the latest training, which took that long."""
        loss = {} if self.loss is None else {"loss": self.loss}
        return {"num-examples": self.examples, "train-seconds": seconds, **loss}

    def train(self, state: State, server_round: int) -> State:
        """The reply to the copy received in this round."""
        return self.fit(state, server_round)

    def fit(
        self,
        state: State,
        server_round: int,
        training: TrainingSettings | None = None,
        transform_batch: BatchTransform | None = None,
    ) -> State:
        """Train from `state` on the site's data, with the site's settings unless others are given."""
        self.loss = train_locally(
            self._holding(state),
            self.data.x_train,
            self.data.y_train,
            training or self.training,
            self.round_seed(server_round),
            transform_batch=transform_batch,
        )
        return state_of(self.model)

    def evaluate(self, state: State) -> tuple[float, float, int]:
        """Loss, accuracy and number of examples, on the test split or, without one, the training data."""
        data = self.data
        x, y = (data.x_test, data.y_test) if len(data.y_test) else (data.x_train, data.y_train)
        return *loss_and_accuracy(self._holding(state), x, y), len(y)

    def round_seed(self, server_round: int) -> int:
        """Derive the seed of this site's training in that round."""
        return int.from_bytes(hashlib.sha256(f"{self.seed}/{server_round}/{self.name}".encode()).digest()[:7])

    def _holding(self, state: State) -> nn.Module:
        load_state(self.model.to(self.device), state)
        return self.model
