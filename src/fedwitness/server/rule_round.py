"""What a rule that needs all of a round's updates at once is given. Ours and users' get the same."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fedwitness.data import Dataset, as_inputs
from fedwitness.models.plain import load_state
from fedwitness.server.rules.base import Update
from fedwitness.server.vectors import flattened
from fedwitness.tensors import State

if TYPE_CHECKING:
    from fedwitness.server.issuer import Issuer


class RuleRound:
    """What the function that `aggregation.rule` names is given, once in each round that has an update.

    An update is a client's change to all trained parameters, after the clip. The function returns the step
    to add to the global model: a vector like a row of `updates`, or a dict like one of `by_name`. All tensors
    are on the CPU. Do not make one yourself from `given`, `number`, `state`, `issuer` and `test_split`: not
    all their types are public.
    """

    def __init__(
        self,
        given: Sequence[Update],
        number: int = 0,
        state: dict[str, Any] | None = None,
        issuer: "Issuer | None" = None,
        test_split: Dataset | None = None,
    ) -> None:
        given = sorted(given, key=lambda each: (len(each.client), each.client))  # not as they arrived
        self.number = number
        """The round's number, from 1."""
        self.clients = [each.client for each in given]
        """The names of those whose replies were accepted, in the order of the rows."""
        self.weights = torch.tensor([each.weight for each in given], dtype=torch.get_default_dtype())
        """What each counts for, by `aggregation.weights`. They are not normalised."""
        self.by_name = [each.parameters for each in given]
        """Each client's update, as tensors under the parameters' names."""
        self._state = {} if state is None else state
        self.shares: dict[str, float] = {}  # of the step, where a built-in rule knows them
        self._names, self._issuer, self._test_split = list(given[0].parameters), issuer, test_split

    @property
    def state(self) -> dict[str, Any]:
        """A dict that the rule finds again in the next round, after a resume too."""
        return self._state

    @cached_property
    def updates(self) -> Tensor:
        """The updates as one matrix, with a row for each client."""
        return torch.stack([flattened(each, self._names) for each in self.by_name])

    @cached_property
    def test_data(self) -> tuple[Tensor, Tensor] | None:
        """The server's test inputs, as the model takes them, and their labels. An own app has none.

        Accuracy is measured on these too, so a rule that trains on many of them flatters itself.
        """
        data = self._test_split
        return (as_inputs(data.x_test.clone()), data.y_test.clone()) if data else None

    def model(self) -> nn.Module:
        """Give a new model on the CPU, with the unmarked weights from which the round started."""
        assert self._issuer
        model = deepcopy(self._issuer.model).cpu()
        load_state(model, self._issuer.reference, strict=False)  # no message may hold the rest
        return model

    def update_of(self, model: nn.Module) -> Tensor:
        """Give the update that leads to the `model`'s present weights, from those that it was given with."""
        assert self._issuer
        return flattened(model.state_dict(), self._names) - flattened(self._issuer.reference, self._names)


Combine = Callable[[RuleRound], State | None]  # a built-in rule. None is no step.
