"""A client that plants a backdoor, alone or as one of DBA's team (Xie et al., 2020)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedwitness.client.site import Site
from fedwitness.data import Dataset, as_inputs
from fedwitness.data.backdoor_triggers import blank_patch, make_trigger
from fedwitness.errors import InputError
from fedwitness.models import accuracy
from fedwitness.settings.attack import AttackSettings
from fedwitness.tensors import State

Stamp = Callable[[Tensor], Tensor]


def poisoned(attack: AttackSettings, trigger: Stamp, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Put the trigger on the first examples of a batch, and relabel them if the attack does."""
    count = attack.poisoned(len(labels))
    if attack.relabel:
        labels = torch.cat([labels.new_full((count,), attack.target), labels[count:]])
    return torch.cat([trigger(inputs[:count]), inputs[count:]]), labels


@dataclass(eq=False, kw_only=True)
class BackdoorSite(Site):
    """A site that is honest in every round but those in which it strikes."""

    attack: AttackSettings
    index: int
    trigger: Stamp | None = None  # in place of the settings' fixed one

    def train(self, state: State, server_round: int) -> State:
        attack = self.attack
        if not attack.strikes(self.index, server_round):
            return super().train(state, server_round)
        training = self.training.model_copy(update={"lr": attack.lr or self.training.lr})
        if attack.epochs:
            training = training.model_copy(update={"epochs": attack.epochs, "steps": None})
        trained = self.fit(state, server_round, training, partial(poisoned, attack, self._trigger()))
        # Parameters only: a scaled running variance could turn negative, and the reply would be dropped.
        for name, _ in self.model.named_parameters(remove_duplicate=False):
            trained[name] = torch.lerp(state[name], trained[name], attack.scale)
        return trained

    def _trigger(self) -> Stamp:
        if self.trigger:
            return self.trigger
        whole, team = make_trigger(self.attack, self.data.input_shape), self.attack.attackers
        return whole.part(team.index(self.index), len(team)) if self.attack.kind == "dba" else whole


class Backdoor:
    """The attack as the simulating server sees it. `name_of` names a client by its number."""

    def __init__(self, attack: AttackSettings, dataset: Dataset, name_of: Callable[[int], str]) -> None:
        self.attack, self.numbers = attack, {name_of(index): index for index in attack.attackers}
        if attack.target >= dataset.classes:
            raise InputError(
                f"attack.target is {attack.target}; the classes run from 0 to {dataset.classes - 1}."
            )
        others = dataset.x_test[dataset.y_test != attack.target]
        if not len(others):
            raise InputError("The attack cannot be scored: every test example is of the class attack.target.")
        self.trigger: Stamp = (  # the one in use: attackers that optimise theirs replace it
            blank_patch(attack.trigger_size, dataset.input_shape)
            if attack.trigger == "optimised"
            else make_trigger(attack, dataset.input_shape)
        )
        self._inputs = as_inputs(others)
        self._targets = torch.full((len(others),), attack.target)

    def strikes(self, client: str, round: int) -> bool:
        return client in self.numbers and self.attack.strikes(self.numbers[client], round)

    def success(self, model: nn.Module) -> float:
        """The share of test inputs from other classes that the whole trigger sends to the target class."""
        return accuracy(model, self.trigger(self._inputs), self._targets)
