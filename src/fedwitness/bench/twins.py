"""Trying to break a certificate: the same run with and without the hardest attack that it covers.

Each attack aims at the certified example that is nearest to changing, and knows the clean run.
"""

import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from flwr.app import Context
from torch import Tensor, nn

from fedwitness.certificates.certificate import Certificate
from fedwitness.certificates.certification import certify_run
from fedwitness.certificates.request import Sampling, Threat
from fedwitness.certificates.subject import Subject, open_runs
from fedwitness.certify.linear_head import LinearHead
from fedwitness.certify.votes import ABSTAIN
from fedwitness.client.app import make_client_app
from fedwitness.client.site import Site
from fedwitness.data import as_inputs, load_dataset
from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.groups import run_folders
from fedwitness.settings import Settings
from fedwitness.simulation import inline_grid
from fedwitness.simulation.grid import client_name
from fedwitness.simulation.simulate import simulate
from fedwitness.simulation.sites import SimulatedSites, data_settings
from fedwitness.tensors import State, norm


@dataclass(frozen=True)
class Aim:
    example: Tensor  # a batch of one
    leader: int
    rival: int


Strike = Callable[[Site, State, int], State]


@dataclass(frozen=True)
class Outcome:
    certified: int
    changed: int  # of those certified
    changed_at_all: int
    allowed: float  # the certificate's own error, times the number certified


class _Paused(Exception):
    pass


@dataclass(eq=False, kw_only=True)
class _Attacker(Site):
    strike: Strike

    def train(self, state: State, server_round: int) -> State:
        return self.strike(self, state, server_round)


class Twins:
    """Twins share their keys, and so their marks. Noise cannot be replayed: none may follow the attack."""

    def __init__(
        self, settings: Settings, kind: str, threat: Threat, folder: Path, sampling: Sampling | None = None
    ) -> None:
        self._settings, self._kind, self._threat, self._sampling = settings, kind, threat, sampling
        self._data = load_dataset(data_settings(settings))
        self._clean, self._fork, self._attacked = folder / "clean", folder / "fork", folder / "attacked"
        self._round = threat.round or settings.rounds
        if kind != "disjoint-groups":
            with suppress(_Paused):
                simulate(settings, self._fork, on_round=self._pause_before_the_attack, dataset=self._data)
            shutil.copytree(self._fork, self._clean)
        simulate(settings, self._clean, resume=True, dataset=self._data)
        self.certificate = self._certify(self._clean)

    def attack(self, inflation: float = 1.0) -> Outcome:
        """The outcome if the certificate claimed `inflation` times what it does. Both twins are certified."""
        strength = self._strength(self.certificate) * inflation
        if not (strength > 1).any():
            return Outcome(0, 0, 0, 0.0)
        shutil.rmtree(self._attacked, ignore_errors=True)
        self._train_attacked(int(np.where(strength > 1, strength, np.inf).argmin()))
        twin = self._certify(self._attacked)
        certified = (strength > 1) | (self._strength(twin) * inflation > 1)
        before, after = np.asarray(self.certificate.predictions), np.asarray(twin.predictions)
        changed = (before != after) & (before != ABSTAIN) & (after != ABSTAIN)
        count = int(certified.sum())
        return Outcome(count, int((certified & changed).sum()), int(changed.sum()), count * twin.error)

    def _pause_before_the_attack(self, checkpoint: Checkpoint) -> None:
        if checkpoint.round == self._round - 1:
            raise _Paused

    def _certify(self, run: Path) -> Certificate:
        examples = self._data.x_test, self._data.y_test
        result = certify_run(
            run,
            self._threat,
            self._sampling,
            data=examples,
            examples=len(examples[1]),
            device=self._settings.device,
        )
        certificate = result[self._kind]
        if not certificate.proved:
            raise ValueError(f"{self._kind} is not proved for {run}: {' '.join(certificate.obstacles)}")
        return certificate

    def _strength(self, certificate: Certificate) -> np.ndarray:
        """Above 1 where an example is certified."""
        shift = certificate.facts.get("shift")
        if certificate.reach is not None and isinstance(shift, float):
            return certificate.reach / shift
        return certificate.levels[0].tolerated / (self._threat.attackers - 0.5)

    def _train_attacked(self, target: int) -> None:
        example = as_inputs(self._data.x_test[[target]])
        subject = Subject(open_runs(self._clean), self._threat, Sampling(), device="cpu", inputs=example)
        scores = torch.cat([subject.scores(run) for run in subject.runs])
        leader = int(np.asarray(self.certificate.predictions)[target])
        support = scores.argmax(1).bincount(minlength=scores.shape[1]) + scores.softmax(1).mean(0) / 2
        aim = Aim(example, leader, int(support.index_fill(0, torch.tensor(leader), -1).argmax()))
        if self._kind != "disjoint-groups":
            shutil.copytree(self._fork, self._attacked)
            strike = _poison if self._kind == "coupling" else _push
            shares = {
                part.client: part.weight for part in subject.runs[0].checkpoints[self._round].contributions
            }
            attackers = sorted(shares, key=lambda name: -(shares[name] or 0))[: self._threat.attackers]
            in_round = partial(_only_in, self._round, partial(strike, aim, self._threat))
            return self._resume(self._settings, self._attacked, attackers, in_round)
        shutil.copytree(self._clean, self._attacked)
        folders = run_folders(self._attacked)
        for group in (scores.argmax(1) != leader).argsort(stable=True)[: self._threat.attackers].tolist():
            shutil.rmtree(folders[group])
            self._resume(
                subject.runs[group].settings, folders[group], [client_name(group)], partial(_dictate, aim)
            )

    def _resume(self, settings: Settings, folder: Path, attackers: Collection[str], strike: Strike) -> None:
        members = settings.clients.members
        sites = SimulatedSites(settings, self._data, members, settings.device)

        def site_of(context: Context) -> Site:
            site = sites(context)
            if site.name not in attackers:
                return site
            return _Attacker(
                site.name, site.model, site.data, site.training, site.device, site.seed, strike=strike
            )

        with inline_grid(make_client_app(site_of), len(members)) as grid:
            names = {node: client_name(members[at]) for node, at in grid.partitions.items()}
            simulate(settings, folder, resume=True, dataset=self._data, clients=(grid, names))


def _only_in(attacked: int, strike: Strike, site: Site, state: State, round: int) -> State:
    return strike(site, state, round) if round == attacked else site.fit(state, round)


def _poison(aim: Aim, threat: Threat, site: Site, state: State, round: int) -> State:
    """In each batch, poison the examples whose new label pushes hardest towards the rival class."""
    shape = site.data.input_shape
    site.model.to(site.device).load_state_dict(state)
    head = LinearHead.find(site.model, shape)
    assert head is not None
    wanted, on_inputs = head.features(aim.example)[0], head.sees_inputs(shape)
    trigger = threat.radius * (wanted / wanted.norm()).view(shape) if on_inputs else 0

    def poison(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        gain = (head.features(inputs) @ wanted + 1) * ((labels != aim.rival).int() + (labels == aim.leader))
        chosen = gain.topk(int(threat.poison_ratio * len(labels))).indices
        inputs = inputs.index_copy(0, chosen, inputs[chosen] + trigger)
        return inputs, labels.index_fill(0, chosen, aim.rival) if threat.label_flips else labels

    trained = site.fit(state, round, transform_batch=poison)
    return {name: state[name] + threat.scale * (trained[name] - state[name]) for name in state}


def _push(aim: Aim, threat: Threat, site: Site, state: State, round: int) -> State:
    """Go straight down the example's margin, far enough that the server clips the update."""
    model = site.model.to(site.device).eval()
    model.load_state_dict(state)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    scores = model(aim.example.to(site.device))[0]
    slopes = torch.autograd.grad(scores[aim.rival] - scores[aim.leader], list(weights.values()))
    factor = 1000 / norm(slopes)
    return state | {
        name: state[name] + factor * slope.cpu() for name, slope in zip(weights, slopes, strict=True)
    }


def _dictate(aim: Aim, site: Site, state: State, round: int) -> State:
    """Make the group's model answer the rival class to everything."""
    *_, head = (name for name, layer in site.model.named_modules() if isinstance(layer, nn.Linear))
    bias = state[f"{head}.bias"].clone()
    bias[aim.rival] += 1e4
    return state | {f"{head}.bias": bias}
