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
from fedwitness.server.own_code import call
from fedwitness.server.vectors import described, is_real
from fedwitness.settings.attack import AttackSettings
from fedwitness.settings.section import OwnFunction
from fedwitness.simulation.attack_round import AttackRound, Stamp, replies_with
from fedwitness.tensors import State


@dataclass(eq=False, kw_only=True)
class BackdoorSite(Site):
    """A site that is honest in every round but those in which it strikes, with a fixed trigger."""

    attack: AttackSettings
    index: int

    def train(self, state: State, server_round: int) -> State:
        attack, team = self.attack, self.attack.attackers
        if not attack.strikes(self.index, server_round):
            return super().train(state, server_round)
        whole = make_trigger(attack, self.data.input_shape)
        trigger = whole.part(team.index(self.index), len(team)) if attack.kind == "dba" else whole
        round = AttackRound(server_round, [self], [state], attack, trigger)
        return replies_with(round, plant(round))[0]


def plant(round: AttackRound) -> Tensor:
    """The built-in attack: train on poisoned batches."""
    return round.train(round.backdoor)


class Backdoor:
    """The attack as the simulating server sees it. `name_of` names a client by its number."""

    def __init__(self, attack: AttackSettings, dataset: Dataset, name_of: Callable[[int], str]) -> None:
        self.attack, self.numbers = attack, {name_of(index): index for index in attack.attackers}
        self.trigger = _first_trigger(attack, dataset.input_shape)  # an optimised one replaces it
        if attack.target >= dataset.classes:
            raise InputError(
                f"attack.target is {attack.target}; the classes run from 0 to {dataset.classes - 1}."
            )
        others = dataset.x_test[dataset.y_test != attack.target]
        if self.trigger and not len(others):
            raise InputError("The attack cannot be scored: every test example is of the class attack.target.")
        self._inputs = as_inputs(others)
        self._targets = torch.full((len(others),), attack.target)

    def strikes(self, client: str, round: int) -> bool:
        return client in self.numbers and self.attack.strikes(self.numbers[client], round)

    def success(self, model: nn.Module) -> float | None:
        """The share of test inputs from other classes that the whole trigger sends to the target class."""
        return accuracy(model, self.trigger(self._inputs), self._targets) if self.trigger else None


def _first_trigger(attack: AttackSettings, shape: tuple[int, ...]) -> Stamp | None:
    if own := attack.own_functions.get("trigger"):
        return partial(_stamped, own)
    if attack.trigger == "optimised":
        return blank_patch(attack.trigger_size, shape)
    return None if attack.trigger == "none" else make_trigger(attack, shape)


def _stamped(own: OwnFunction, inputs: Tensor) -> Tensor:
    if not is_real(stamped := call(own, inputs.clone()), inputs.shape):
        raise InputError(f"{own} returned {described(stamped)}, for {described(inputs)}. They must be alike.")
    return stamped.to(inputs)
