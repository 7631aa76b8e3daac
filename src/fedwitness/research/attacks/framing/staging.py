"""A federation with hostile members, run on the real server, and what they learn from it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from fedwitness.client.site import Site
from fedwitness.data import Dataset, partition
from fedwitness.defences.clipping import clip
from fedwitness.errors import InputError
from fedwitness.models.plain import load_state
from fedwitness.research.attacks.framing.arithmetic import averaged, minus, plus, scaled
from fedwitness.research.attacks.framing.rehearsal import Rehearsal
from fedwitness.research.attacks.framing.routes import Knowledge
from fedwitness.research.attacks.framing.steering import STEERINGS
from fedwitness.research.attacks.framing.victims import VICTIMS
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.server.issuer import Issuer
from fedwitness.server.opening import open_run
from fedwitness.server.rules.table import rule_for
from fedwitness.server.starting import KnownData, WrappedApp
from fedwitness.server.training_round import TrainingRound
from fedwitness.settings import Settings
from fedwitness.simulation.sites import client_name, data_settings
from fedwitness.tensors import State, norm, state_of
from fedwitness.wrappers.opening import APPLIED

DECOY_SIZE = 3.0  # times an honest update: enough to bury it, for anyone who cannot subtract the decoy


@dataclass(frozen=True)
class Plot:
    """What the hostile clients do. They always know the starting model, as with public weights."""

    coalition: bool = True  # all clients but the victim, or else one alone
    conduct: Literal["honest", "idle", "decoy"] = "idle"  # in the round that they read
    steering: str | None = None
    # Steering takes a round, through the server's bounds. Supplying the starting model is perfect steering.
    supplies_start: bool = False
    waits: int = 0  # further rounds that the others sit out, so that more copies can be averaged
    has_victims_data: bool = False  # its very examples, and not just data like them
    # They have every unmarked model, so they get the victim's whole term of the round with no mark on it.
    sees_models: bool = False
    victim: str | None = None  # one of `VICTIMS`, who trains in every round, in place of the built-in client


PLOTS = {
    "one-honest": Plot(coalition=False, conduct="honest"),
    "one-steers": Plot(coalition=False, steering="linear"),
    "all-honest": Plot(conduct="honest"),
    "all-steer": Plot(steering="readout"),
    "head": Plot(steering="linear", supplies_start=True),
    "middle": Plot(steering="readout", supplies_start=True),
    "decoys": Plot(steering="readout", supplies_start=True, conduct="decoy"),
    "patient": Plot(steering="readout", supplies_start=True, waits=11, has_victims_data=True),
    "idle": Plot(waits=3),
    "informed": Plot(waits=11, has_victims_data=True),
    "silent": Plot(steering="silent", supplies_start=True, waits=3),
    "all-seeing": Plot(steering="readout", supplies_start=True, has_victims_data=True, sees_models=True),
    "code-as-update": Plot(sees_models=True, victim="sends its code"),
    "kept-head": Plot(conduct="honest", waits=5, sees_models=True, victim="keeps its head"),
    "kept-model": Plot(conduct="honest", waits=5, sees_models=True, victim="keeps its model"),
    "kept-momentum": Plot(waits=5, sees_models=True, victim="keeps its momentum"),
}


def plots_named(names: Sequence[str]) -> dict[str, Plot]:
    """The plots with these names, or all if there are none."""
    if unknown := [name for name in names if name not in PLOTS]:
        raise InputError(f"No plot is named {', '.join(unknown)}. Choose from: {', '.join(PLOTS)}.")
    return {name: PLOTS[name] for name in names or PLOTS}


@dataclass(frozen=True)
class Staged:
    """A finished run of a plot, and what its hostile clients learnt."""

    run: Path
    victims: list[str]
    round: int  # whose copies are attacked
    knowledge: Knowledge
    releases: list[State]  # the hostile clients', in a run with the code against distillation


def stage(
    plot: Plot,
    settings: Settings,
    data: Dataset,
    model: nn.Module,
    out: Path,
    *,
    built_from_settings: bool = False,
) -> Staged:
    """Run the plot into the new run folder `out`."""
    count = settings.clients.count
    if count < 2:
        raise InputError("Framing takes at least two clients. Raise clients.count.")
    sites = [
        Site(client_name(at), model, _share(data, rows), settings.training, seed=settings.seed)
        for at, rows in enumerate(partition(data, data_settings(settings), count, settings.seed))
    ]
    hostile, victims = (sites[:-1], sites[-1:]) if plot.coalition else (sites[:1], sites[1:])
    held = victims if plot.has_victims_data else hostile
    x, y = (torch.cat([getattr(site.data, part) for site in held]) for part in ("x_train", "y_train"))
    leaker = Leaker(model, x, y, settings.training, settings.seed + 1)
    start = state_of(model)
    before = STEERINGS[plot.steering](leaker, start) if plot.steering else start
    steers = plot.steering is not None and not plot.supplies_start
    first = copy.deepcopy(model).eval()
    load_state(first, start if steers else before)
    rounds = steers + 1 + plot.waits + 1
    settings = settings.model_copy(update={"rounds": rounds})
    issuer = open_run(
        out,
        settings,
        first,
        data.input_shape,
        data.classes,
        built_from_settings=built_from_settings,
        # Nobody can know that an app's clients are stateless, so these runs are an app's.
        app=WrappedApp(dict.fromkeys(APPLIED, True)) if plot.victim else None,
        data=KnownData(test_inputs=data.x_test),
    )
    if plot.victim:
        victims = [VICTIMS[plot.victim](**_fields_of(site), issuer=issuer) for site in victims]
    table = _Table(issuer, hostile)
    rehearsal = Rehearsal(replace(leaker, model=first), len(victims[0].data.y_train))
    read = steers + 1
    with issuer.run:
        if steers:
            # They claim all the weight that they can, and scale their updates to make up for the rest.
            push = scaled(minus(before, start), 1 / max(0.5, len(hostile) / count))
            steering = table.play(1, victims, [push] * len(hostile), settings.aggregation.max_examples)
            theirs = scaled(rehearsal.update(start), steering.share_of_victims)
            before = plus(plus(start, steering.own_step), theirs)
        size = DECOY_SIZE * norm(rehearsal.update(before).values())
        decoys = [_decoy(before, size, at) for at in range(len(hostile))]
        updates = {"honest": None, "idle": [State()] * len(hostile), "decoy": decoys}[plot.conduct]
        # By claiming next to nothing, they leave the round to the victims.
        unmarked = issuer.reference
        reading = table.play(read, victims, updates, None if plot.conduct == "honest" else 1)
        stays, idle = bool(plot.victim and plot.waits), [State()] * len(hostile)
        later = [
            each
            for number in range(read + 1, rounds + 1)
            for each in table.play(number, victims * (stays or number == rounds), idle, None).copies
        ]
        seen = issuer.run.weights(rounds if stays else read)
        receivers = sites if settings.watermark.against_distillation else []
        releases = {site.name: issuer.issue(site.name, rounds, "release") for site in receivers}
    before, seen = (unmarked, seen) if plot.sees_models else (before, averaged(later))
    step = minus(seen, plus(before, reading.own_step))
    update = scaled(step, 1 / (reading.share_of_victims or 1))
    marks = [] if plot.sees_models else [minus(each, later[0]) for each in later[1:]]
    known, own = Knowledge(rehearsal, before, update, marks), [releases[s.name] for s in hostile if releases]
    return Staged(out, [site.name for site in victims], read, known, own)


@dataclass(frozen=True)
class _Played:
    """A round as the hostile clients saw it. They are told its shares and bound, which they could infer."""

    copies: list[State]
    own_step: State  # what they added to the model
    share_of_victims: float


@dataclass(frozen=True)
class _Table:
    issuer: Issuer
    hostile: list[Site]

    def play(
        self, number: int, honest: list[Site], updates: list[State] | None, claim: int | None
    ) -> _Played:
        """One round. Without `updates`, the hostile clients train. Without `claim`, they count truly."""
        run, round = self.issuer.run, TrainingRound(self.issuer, number, rule_for(self.issuer))
        for site in honest:
            round.accept(site.name, site.train(round.copy_for(site.name), number), len(site.data.y_train))
        copies, sent = [round.copy_for(site.name) for site in self.hostile], []
        for at, (site, held) in enumerate(zip(self.hostile, copies, strict=True)):
            if updates is None:
                reply = site.train(held, number)
            else:
                reply = plus(held, {n: step for n, step in updates[at].items() if n in run.start.trainable})
            round.accept(site.name, reply, claim or len(site.data.y_train))
            sent.append({name: reply[name] - held[name] for name in run.start.trainable})
        round.finish(lambda _: None)
        parts = run.latest.contributions
        clips = {part.client: part.clip for part in parts}
        shares = {part.client: 1 / len(parts) if part.weight is None else part.weight for part in parts}
        own_step = scaled(sent[0], 0)
        for site, update in zip(self.hostile, sent, strict=True):
            clipped, _ = clip(update, clips.get(site.name) or run.update_clip(run.latest))
            own_step = plus(own_step, scaled(clipped, shares.get(site.name, 0)))
        return _Played(copies, own_step, sum(shares.get(site.name, 0) for site in honest))


def _fields_of(site: Site) -> dict[str, Any]:
    return {each.name: getattr(site, each.name) for each in fields(site) if each.init}


def _share(data: Dataset, rows: torch.Tensor) -> Dataset:
    return Dataset(data.x_train[rows], data.y_train[rows], data.x_test, data.y_test, data.domain_train[rows])


def _decoy(like: State, size: float, seed: int) -> State:
    generator = torch.Generator().manual_seed(seed)
    noise = {name: torch.randn(t.shape, generator=generator) for name, t in like.items() if t.ndim > 1}
    return scaled(noise, size / norm(noise.values()))
