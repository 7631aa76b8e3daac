"""Clients that give more of their codes away than the built-in one does."""

from dataclasses import dataclass, field

from fedwitness.client.site import Site
from fedwitness.research.attacks.framing.arithmetic import minus, plus, scaled
from fedwitness.server.issuer import Issuer
from fedwitness.tensors import State, norm
from fedwitness.watermark.keys import CopyId

MOMENTUM = 0.9


@dataclass(eq=False, kw_only=True)
class _Victim(Site):
    issuer: Issuer
    kept: State = field(default_factory=dict)


class SendsItsCode(_Victim):
    """The worst case of the theorem: its update is its code, at the length of an honest one."""

    def train(self, state: State, server_round: int) -> State:
        """Reply with the copy plus its own code."""
        run, layout = self.issuer.run, self.issuer.run.marked_layout
        copy = CopyId(self.name, server_round, "train", run.origin())
        code = {
            layout.coded(layer): layout.as_stored(
                layer, run.keys.code(copy, layer).gaussian(*shape), state[layout.coded(layer)].shape
            )
            for layer, shape in run.carrier_shapes.items()
        }
        trained = self.fit(state, server_round)
        length = norm(trained[name] - state[name] for name in run.start.trainable)
        return plus(state, scaled(code, length / norm(code.values())))


class KeepsItsHead(_Victim):
    """A client that goes on from its own last layer, as in personalised learning, and sends that too."""

    def train(self, state: State, server_round: int) -> State:
        """Train the copy with the head of the round before."""
        trained, layout = self.fit(state | self.kept, server_round), self.issuer.run.marked_layout
        self.kept = {layout.weight(layout.head): trained[layout.weight(layout.head)]}
        return trained


class KeepsItsModel(_Victim):
    """A client that trains its first copy for ever, and ignores the others."""

    def train(self, state: State, server_round: int) -> State:
        """Train the kept model further."""
        self.kept = self.fit(self.kept or state, server_round)
        return self.kept


class KeepsItsMomentum(_Victim):
    """A client whose optimiser's state outlives a round, so each update holds a share of earlier ones."""

    def train(self, state: State, server_round: int) -> State:
        """Train the copy, and add a share of the last update."""
        trained = plus(self.fit(state, server_round), scaled(self.kept, MOMENTUM))
        self.kept = {
            name: t for name, t in minus(trained, state).items() if name in self.issuer.run.start.trainable
        }
        return trained


VICTIMS: dict[str, type[_Victim]] = {
    "sends its code": SendsItsCode,
    "keeps its head": KeepsItsHead,
    "keeps its model": KeepsItsModel,
    "keeps its momentum": KeepsItsMomentum,
}
