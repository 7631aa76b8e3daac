"""The leaks of the robustness benchmark, and a federation whose clients keep what they are sent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flwr.app import Context

from fedwitness.client.app import make_client_app
from fedwitness.client.site import Site
from fedwitness.data import Dataset
from fedwitness.evidence.reading import Evidence
from fedwitness.research.attacks.removal.catalogue import ATTACKS, apply_attack
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.settings import Settings
from fedwitness.simulation import inline_grid
from fedwitness.simulation.simulate import simulate
from fedwitness.simulation.sites import SimulatedSites, client_name
from fedwitness.tensors import State, pick_device

RETRAIN, LONGER = 5, 10  # epochs; the attacks that come closest to the mark get more
PAPER = {"epochs": 50, "lr": 1e-5}  # the DUW paper's fine-tuning


@dataclass(frozen=True)
class Loot:
    """What the clients of a finished run hold."""

    run: Path
    start: State
    copies: list[list[State]]  # by client, then by round
    sites: SimulatedSites

    def leaker(self, client: int) -> Leaker:
        data, device = self.sites.data_of(client), pick_device(self.sites.device)
        model = self.sites.new_model().to(device)
        return Leaker(model, data.x_train.to(device), data.y_train.to(device), self.sites.training, client)


@dataclass(eq=False, kw_only=True)
class _KeepingSite(Site):
    kept: list[State]

    def train(self, state: State, server_round: int) -> State:
        self.kept.append(state)
        return super().train(state, server_round)


def federate(settings: Settings, dataset: Dataset, out: Path) -> Loot:
    count = settings.clients.count
    sites = SimulatedSites(settings, dataset, range(count), settings.device)
    copies: dict[str, list[State]] = {client_name(index): [] for index in range(count)}

    def site_of(context: Context) -> Site:
        s = sites(context)
        return _KeepingSite(s.name, s.model, s.data, s.training, s.device, s.seed, kept=copies[s.name])

    with inline_grid(make_client_app(site_of), count) as grid:
        names = {node: client_name(index) for node, index in grid.partitions.items()}
        simulate(settings, out, dataset=dataset, clients=(grid, names))
    return Loot(out, Evidence.open(out).weights(0), list(copies.values()), sites)


Step = tuple[str, dict[str, Any]]  # an attack and its options; `rate` is `lr` as a multiple of training's
Pick = Callable[[Loot, Sequence[int]], list[State]]


def _latest(loot: Loot, members: Sequence[int]) -> list[State]:
    return [loot.copies[member][-1] for member in members]


def _own(rounds: slice) -> Pick:
    return lambda loot, members: loot.copies[members[0]][rounds]


def _with_start(loot: Loot, members: Sequence[int]) -> list[State]:
    own = loot.copies[members[0]]
    return [loot.start, own[0], own[-1]]


@dataclass(frozen=True)
class Leak:
    label: str
    steps: Sequence[Step]
    size: int = 1  # of the coalition
    pick: Pick = _latest
    needed: int | None = None  # members that must be named for it to count as traced; by default, all
    examples: int | None = None  # the leaker uses no more of its data

    def members(self, loot: Loot, first: int) -> list[int]:
        return [(first + offset) % len(loot.copies) for offset in range(self.size)]

    def make(self, loot: Loot, first: int, most_epochs: int | None = None) -> State:
        leaker, states = loot.leaker(first), self.pick(loot, self.members(loot, first))
        leaker = replace(leaker, x=leaker.x[: self.examples], y=leaker.y[: self.examples])
        for name, given in self.steps:
            options = dict(given)
            if rate := options.pop("rate", None):
                options["lr"] = rate * leaker.training.lr
            if most_epochs:
                options["epochs"] = min(most_epochs, options.get("epochs", ATTACKS[name].epochs))
            states = [apply_attack(name, leaker, states, **options)]
            leaker = replace(leaker, seed=leaker.seed + len(loot.copies))
        return states[0]


def _one(label: str, name: str, **options: Any) -> Leak:
    return Leak(label, [(name, options)])


def _as_in_paper(label: str, name: str, **options: Any) -> Leak:
    """The paper attacks the leaker's locally trained model. Its CIFAR clients hold 500 examples."""
    return Leak(f"paper: {label}", [*HONEST.steps, (name, options)], examples=500)


HONEST = _one("one round of local training", "fine-tune", epochs=1)
AS_SENT = Leak("the copy as sent", [])
FINE_TUNING = [
    *(_one(f"SGD at {rate}x", "fine-tune", epochs=LONGER, rate=rate) for rate in (1, 5)),
    *(
        _one(f"Adam at {rate}x", "fine-tune", epochs=RETRAIN, rate=rate, optimizer="adam")
        for rate in (0.1, 0.5, 1, 5)
    ),
]
EDITS = [
    _one("units permuted", "permute"),
    _one("units rescaled", "rescale"),
    _one("units added", "add-units"),
    _one("units split", "split-units"),
    _one("units removed", "remove-units", strength=0.2),
    _one("all exact edits", "disguise"),
    Leak("SGD at 1x, then all exact edits", [("fine-tune", {"epochs": RETRAIN}), ("disguise", {})]),
]
LEAKS = [
    AS_SENT,
    HONEST,
    _as_in_paper("fine-tuning", "fine-tune", **PAPER),
    *(_as_in_paper(f"pruning {share:.0%}", "prune", strength=share, **PAPER) for share in (0.25, 0.5)),
    *(_as_in_paper(f"noise {level}", "noise", strength=level) for level in (0.01, 0.1)),
    _as_in_paper("knockoff", "knockoff", **PAPER),
    *FINE_TUNING,
    _one("knockoff at 1x", "knockoff", epochs=RETRAIN),
    _one("pruning 90%, retrained", "prune", strength=0.9, epochs=RETRAIN),
    _one("pruning 90% of each layer, retrained", "prune-layers", strength=0.9, epochs=RETRAIN),
    _one("noise of half the spread", "additive-noise", strength=0.5),
    *(_one(f"{bits}-bit", "quantise", strength=bits) for bits in (8, 4)),
    _one("quarter rank, retrained", "low-rank", strength=0.25, epochs=1),
    *(_one(f"projected on {share:.0%} of its data", "project", strength=share) for share in (0.99, 0.95)),
    *(
        _one(f"projected on {share:.0%} of its data, SGD at 1x", "project", strength=share, epochs=LONGER)
        for share in (0.99, 0.95)
    ),
    *EDITS,
    _one("new head", "reinitialise", strength=1, epochs=RETRAIN),
    _one("last two layers new", "reinitialise", strength=2, epochs=LONGER),
    *(_one(f"overwritten at {factor}x", "overwrite", strength=factor) for factor in (1, 5)),
    Leak("own copies: mean of all rounds", [("mean", {})], pick=_own(slice(None))),
    Leak("own copies: mean of the last 4", [("mean", {})], pick=_own(slice(-4, None))),
    Leak("own copies: difference", [("difference", {})], pick=_own(slice(-2, None))),
    Leak("own copies: start subtracted", [("subtract-start", {})], pick=_with_start),
    *(
        Leak(f"{size} clients: {name}", [(name, {})], size)
        for size in (2, 5, 10)
        for name in ("mean", "median", "mix-weights")
    ),
    # The model has four layers, so a further member would give nothing.
    *(Leak(f"{size} clients: mix-layers", [("mix-layers", {})], size) for size in (2, 4)),
    *(
        Leak(f"{size} clients: mean, SGD at 1x", [("mean", {"epochs": RETRAIN})], size, needed=1)
        for size in (2, 5, 10)
    ),
    _one("distilled", "distil", lr=1e-3, optimizer="adam"),
]
