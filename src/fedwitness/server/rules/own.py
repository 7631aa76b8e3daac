"""A user's own rule, of which nothing is known and nothing is believed.

It may keep any client's update, anywhere, and use it in any later round. So it is never run again without a
client, as a built-in rule is: it would remember what it was to do without. Its step is compared with that of
the built-in rule that it `resembles`, and in every round for every client that it has ever been shown. A poor
likeness only raises mu. With none, mu is unbounded.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

from fedwitness.data import Dataset
from fedwitness.errors import InputError
from fedwitness.phrases import listed
from fedwitness.server.issuer import Issuer
from fedwitness.server.own_code import call, taking_turn
from fedwitness.server.rule_round import RuleRound
from fedwitness.server.rules.base import Step, Update
from fedwitness.server.rules.holding import Holding
from fedwitness.server.rules.robust import built_in
from fedwitness.server.vectors import described, is_real, unflattened
from fedwitness.settings.section import OwnFunction
from fedwitness.tensors import State


class OwnRule(Holding):
    """Calls the user's function on one round's updates."""

    def __init__(self, own: OwnFunction, issuer: Issuer, test_data: Dataset | None) -> None:
        settings = issuer.run.settings.aggregation
        super().__init__(own.name, built_in(settings.resembles or "fedavg", settings))
        self._own, self._issuer, self._test_data = own, issuer, test_data

    def _step(self) -> Step:
        run = self._issuer.run
        copies = run.copies.where(stage="train")
        number = copies[-1].round
        last = next((each.round for each in reversed(run.checkpoints) if each.finishes_round), None)
        with taking_turn(self._own, run.folder, run.settings.seed, last, number) as state:
            round = RuleRound([*map(_copied, self._updates)], number, state, self._issuer, self._test_data)
            step = self._checked(call(self._own, round), number)
        absent = {copy.client for copy in copies} - {each.client for each in self._updates}
        if not run.settings.aggregation.resembles:
            return Step(step, {}, influence=lambda client: math.inf, remembered=sorted(absent))
        influences = cache(partial(self._influences_of_all, step))
        return Step(step, {}, influence=lambda client: influences()[client], remembered=sorted(absent))

    def _influences_of_all(self, step: State) -> Mapping[str, float]:
        return defaultdict(cache(partial(self._distance, step, [])), self._influences(step))

    def _checked(self, result: object, number: int) -> State:
        """The result as a step that shares no memory with it, or else an InputError that says what it was."""
        like = self._updates[0].parameters
        size, problem = sum(each.numel() for each in like.values()), None
        step = unflattened(result, like) if is_real(result, [size]) else result
        if not isinstance(step, Mapping):
            problem = f"{described(result)}, and not a vector of {size:,} real numbers"
        elif odd := step.keys() ^ like.keys():
            problem = f"a dict whose names differ from an update's in {listed(sorted(map(str, odd)))}"
        elif odd := {name for name, each in like.items() if not is_real(step[name], each.shape)}:
            problem = f"{described(step[min(odd)])} for {min(odd)}, of shape {tuple(like[min(odd)].shape)}"
        else:
            copy = {name: step[name].detach().to(each, copy=True) for name, each in like.items()}
            if all(each.isfinite().all() for each in copy.values()):
                return copy
            problem = "values that are not finite"
        raise InputError(f"In round {number}, {self._own} returned {problem}.")


def _copied(update: Update) -> Update:
    """The rule may write into its updates, and the influences are measured on ours."""
    return replace(update, parameters={name: each.clone() for name, each in update.parameters.items()})
