"""What an attack is given in a round in which it strikes."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fedwitness.client.site import Site
from fedwitness.client.training import BatchTransform
from fedwitness.data import as_inputs
from fedwitness.errors import InputError
from fedwitness.models.plain import load_state
from fedwitness.models.running import borrowed
from fedwitness.server.vectors import flattened, unflattened
from fedwitness.settings.attack import AttackSettings
from fedwitness.tensors import State, tied_names, trainable_names

Stamp = Callable[[Tensor], Tensor]


class AttackRound:
    """What the function that `attack.kind` names is given, in each round in which attackers strike.

    An update is a vector of the changes to all trained parameters. The function returns one for each
    attacker, as the rows of a tensor, or a single one that they all send. Do not make one yourself from
    `number`, `sites`, `copies`, `attack`, `trigger`, `watch` and `state`: not all their types are public.
    """

    def __init__(
        self,
        number: int,
        sites: Sequence[Site],
        copies: Sequence[State],
        attack: AttackSettings,
        trigger: Stamp | None,
        watch: Callable[[], Tensor] | None = None,
        state: dict[str, Any] | None = None,
    ) -> None:
        self.number = number
        """The round's number, from 1."""
        self.attackers = [site.name for site in sites]
        """The names of those that strike, in the order of the rows."""
        self._sites, self._copies, self._watch = sites, copies, watch
        self._attack, self._trigger, self._state = attack, trigger, state
        self._names = trainable_names(sites[0].model)
        self._trained = list(copies)

    @property
    def state(self) -> dict[str, Any]:
        """A dict that the attack finds again in its next round, after a resume too."""
        assert self._state is not None
        return self._state

    def train(self, poison: BatchTransform | Sequence[BatchTransform] | None = None) -> Tensor:
        """Train each attacker's copy on its own data, and return their updates, a row each.

        Their replies carry the running statistics, such as BatchNorm's, of the last call.

        Args:
            poison: Takes a batch's inputs and labels, and returns those to train on. A list has one for
                each attacker. Without it they train honestly, but by `attack.epochs` and `attack.lr`.
        """
        attack, usual = self._attack, self._sites[0].training
        training = usual.model_copy(update={"lr": attack.lr or usual.lr})
        if attack.epochs:
            training = training.model_copy(update={"epochs": attack.epochs, "steps": None})
        poisons = poison if isinstance(poison, Sequence) else [poison] * len(self._sites)
        turns = zip(self._sites, self._copies, poisons, strict=True)
        self._trained = [site.fit(copy, self.number, training, each) for site, copy, each in turns]
        return torch.stack([*map(self._change, self._trained, self._copies)])

    def backdoor(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A poison for `train`. It puts `attack.trigger` on `attack.poison_ratio` of the `inputs`.

        Their `labels` become `attack.target`.
        """
        if self._trigger is None:
            raise InputError('round.backdoor needs attack.trigger, which is "none".')
        count = self._attack.poisoned(len(labels))
        if self._attack.relabel:
            labels = torch.cat([labels.new_full((count,), self._attack.target), labels[count:]])
        return torch.cat([self._trigger(inputs[:count]), inputs[count:]]), labels

    @cached_property
    def honest(self) -> Tensor:
        """The honest clients' updates of this round, a row each, before any clip. There may be none.

        No real attacker sees these. An attack that reads them can pass on a client's code, so a worn leak of
        their copies of this round then accuses nobody.
        """
        assert self._watch
        return self._watch()

    @cached_property
    def data(self) -> list[tuple[Tensor, Tensor]]:
        """Each attacker's training inputs, as the model takes them, and their labels."""
        return [(as_inputs(site.data.x_train.clone()), site.data.y_train.clone()) for site in self._sites]

    def model(self) -> nn.Module:
        """Give a new model on the CPU, with the weights that the first attacker was sent."""
        model = deepcopy(borrowed(self._sites[0].model)).cpu()
        load_state(model, self._copies[0])
        return model

    def update_of(self, model: nn.Module) -> Tensor:
        """Give the update that leads to the `model`'s present weights, from those that it was given with."""
        return self._change(model.state_dict(), self._copies[0])

    def _change(self, state: State, copy: State) -> Tensor:
        return flattened(state, self._names) - flattened(copy, self._names)


def replies_with(round: AttackRound, updates: Tensor) -> list[State]:
    """The attackers' replies. Buffers are as training left them: a scaled variance could turn negative."""
    replies, ties = [], tied_names(round._sites[0].model)
    for update, copy, trained in zip(
        round._attack.scale * updates, round._copies, round._trained, strict=True
    ):
        changes = unflattened(update, {name: copy[name] for name in round._names})
        moved = {name: (copy[name] + each).to(copy[name].dtype) for name, each in changes.items()}
        replies.append(trained | moved | {n: moved[first] for n, first in ties.items() if first in moved})
    return replies
