"""From one round's replies to the changes that they propose, whichever form the app gives its replies.

What the server cannot know beforehand it learns from the round's majority, so that no one reply decides it:
whether replies hold weights or differences, and which frozen tensors the clients train.
"""

import statistics
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import pairwise

import torch
from pydantic import JsonValue
from torch import Tensor

from fedwitness.defences.recorded_rules import bounds_of, may_thaw
from fedwitness.models.running import widened
from fedwitness.models.sharing import HALF
from fedwitness.phrases import listed
from fedwitness.server.issuer import Issuer
from fedwitness.server.rules.base import Update
from fedwitness.server.screening import BadReply, Misfit, screen_tensors
from fedwitness.tensors import LazyState, State, parts_of, tied_names

NAMES_SHOWN = 3


class Changes:
    """Turns a round's replies into changes. Unless `may_differ`, replies are known to hold weights."""

    def __init__(self, issuer: Issuer, may_differ: bool) -> None:
        self._issuer, self._run = issuer, issuer.run
        run, ties = issuer.run, tied_names(issuer.model)
        parameters = dict(issuer.model.named_parameters(remove_duplicate=False))
        self._trained = set(run.start.trainable)
        others = {
            name: tensor
            for name, tensor in self._reference.items()
            if not (name in self._trained or ties.get(name) in self._reference)
            and not run.settings.model.freeze_backbone
        }
        self.frozen = [name for name, t in others.items() if name in parameters and t.is_floating_point()]
        self.statistics = [n for n, t in others.items() if n not in parameters and _is_statistic(n, t)]
        self._constants = sorted(others.keys() - {*self.frozen, *self.statistics})
        self._may_thaw = bool(self.frozen) and may_thaw(run)
        last = next((each for each in reversed(run.checkpoints) if each.finishes_round), None)
        known = last.facts.get("differences") if last else None
        self.asks_form = may_differ and known is None  # this round's replies settle it for the run
        self.differences = bool(known) if may_differ and known is not None else None
        self.waits = self.asks_form or self._may_thaw  # no update is final before `decide`
        self.thawed: list[str] = []
        self.bits = 0  # enough to write down what `decide` takes from any one reply
        self._forms, self._movers, self._replies = Counter[bool](), Counter[str](), 0
        self._omitted, self._edited = set[str](), set[str]()

    @property
    def _reference(self) -> State:
        """Not kept here: a finished round would hold its model in memory beside the next."""
        return self._issuer.reference

    def of(self, reply: Mapping[str, Tensor], sent: Mapping[str, Tensor]) -> tuple[State, State]:
        """The reply's changes to the parameters and to the statistics. Raises BadReply.

        They overwrite the reply's tensors, so that a large model is not held twice.
        """
        given = screen_tensors(reply, self._reference, self._may_omit(reply))
        form = holds_differences(given, sent, self._trained) if self.asks_form else self.differences
        # Against the copy sent: otherwise the client's mark would settle in the global model.
        base = sent if self._run.settings.aggregation.rebase else self._reference

        def change(name: str, widest: bool = False) -> Tensor:
            value = given[name] if name in given else torch.zeros_like(self._reference[name])
            value = value.double() if widest else widened(value)
            return value if form or name not in given else value.sub_(base[name])

        def moves(name: str) -> bool:
            return name in given and bool(given[name].any() if form else _differs(given[name], sent[name]))

        for name in () if form else given:
            if name.endswith(("running_var", "num_batches_tracked")) and given[name].min() < 0:
                raise BadReply(f"tensor {name} is negative")
        moved = list(filter(moves, self.frozen))
        if moved and not self._may_thaw:
            raise Misfit(
                f"it changes {moved[0]}, which is frozen in the server's model and cannot thaw in this run. "
                "Give it requires_grad there, or set model.freeze_backbone to keep it as it is"
            )
        self._replies += 1
        self._forms.update([] if form is None else [form])
        self._movers.update(moved)
        self._omitted |= sent.keys() - given.keys()
        self._edited.update(filter(moves, self._constants))
        parameters = {name: change(name) for name in (*self._run.start.trainable, *moved)}
        return parameters, {name: change(name, widest=True) for name in self.statistics}

    def decide(self) -> None:
        """Fix the replies' form by those so far, once. Replies that an app pulls later are read alike."""
        if not (self.waits and self._replies):
            return
        self.waits = False
        if self.asks_form:
            self.differences = self._forms[True] > self._forms[False] if self._forms else None
            self.bits += 2
        if self._may_thaw:
            # A thawed tensor takes noise, and lowers it for all: a lone leaker must not bring that about.
            needed = self._replies // 2 if bounds_of(self._run).clips_updates else 0
            self.thawed = [name for name in self.frozen if self._movers[name] > needed]
            self.bits += _bits_to_name(self.frozen, {*self.thawed} ^ {*self._issuer.thawed})
            self._issuer.thaw(self.thawed)

    def final(self, update: Update) -> Update:
        """The update with changes for just the tensors that learn in this round."""
        given = update.parameters

        def change(name: str) -> Tensor:
            return given[name] if name in given else torch.zeros_like(widened(self._reference[name]))

        return replace(update, parameters=LazyState(dict.fromkeys(self.learning), change))

    @property
    def learning(self) -> list[str]:
        return [*self._run.start.trainable, *self.thawed]

    @property
    def facts(self) -> dict[str, JsonValue]:
        """What the round's checkpoint declares."""
        form: dict[str, JsonValue] = {} if self.differences is None else {"differences": self.differences}
        return form | ({"thawed": len(self.thawed)} if self.thawed else {})

    def notices(self) -> dict[str, str]:
        """Say, by topic, where the round did not do as plain Flower would, or as its start announced."""
        is_marked = self._run.layout is not None
        found = {
            "thawed": (
                self.thawed * is_marked,
                "the app moves {}, frozen in the server's model. These learn, but carry no mark: only "
                "tensors with requires_grad at the start do.",
            ),
            "still frozen": (
                self._movers.keys() - {*self.thawed},
                "no majority of the replies moves {}, so these stay frozen. If any client may train them, "
                "give them requires_grad in the server's model.",
            ),
            "omitted": (
                self._omitted,
                "replies leave out {}, which counts as no change. Copies still hold these, unless the "
                "starting arrays leave them out too.",
            ),
            "constants": (
                self._edited,
                "replies change {}. Booleans, integers and masks with infinities have no mean, and stay as "
                "they are. Keep a buffer that should be averaged as finite floats.",
            ),
        }
        return {
            topic: text.format(listed(sorted(names), NAMES_SHOWN))
            for topic, (names, text) in found.items()
            if names
        }

    def _may_omit(self, reply: Mapping[str, Tensor]) -> set[str]:
        """An app's clients may keep whole layers to themselves, as long as they send one that is trained."""
        layers = {name.rpartition(".")[0] for name in self._trained & reply.keys()}
        if not (self._run.wrapped and layers):
            return set()
        return {n for n in self._reference if n not in self._trained or n.rpartition(".")[0] not in layers}


def holds_differences(tensors: State, model: Mapping[str, Tensor], names: Collection[str]) -> bool | None:
    """Whether most of these tensors hold under half of the model's own values. None if it is all zeros."""
    pairs = ((widened(tensors[n]).flatten(), widened(model[n]).flatten()) for n in names if n in tensors)
    shares = [float(theirs @ ours) / size for theirs, ours in pairs if (size := float(ours @ ours))]
    return statistics.median(shares) < 0.5 if shares else None


def _differs(tensor: Tensor, sent: Tensor) -> bool:
    """Whether it is neither what was sent, nor that as a client's half-precision model holds it."""
    if tensor.equal(sent):
        return False
    parts = list(zip(parts_of(tensor), parts_of(sent), strict=True))
    kinds = HALF if sent.is_floating_point() else ()
    return not any(all(theirs.equal(ours.to(kind).to(ours)) for theirs, ours in parts) for kind in kinds)


def _bits_to_name(names: list[str], some: set[str]) -> int:
    """The length of a code that lists where each stretch of `some` among the `names` begins and ends."""
    edges = sum(one != other for one, other in pairwise([False, *(name in some for name in names)]))
    return 1 + edges * (1 + len(names).bit_length())


def _is_statistic(name: str, buffer: Tensor) -> bool:
    """Index tables and masks are part of the architecture, and no reply changes them."""
    if buffer.is_floating_point():
        return bool(torch.isfinite(buffer).all())
    return name.endswith("num_batches_tracked")
