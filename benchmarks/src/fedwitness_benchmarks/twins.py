"""Trying to break a certificate: the recorded run, and twins with the hardest attacks that it covers.

The attacks aim at the certified example that is nearest to changing.
"""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

from fedwitness import randomness
from fedwitness.certify.certificate import Certificate
from fedwitness.certify.certification import Certification, certify_run
from fedwitness.certify.mathematics.run_off import run_off
from fedwitness.certify.mathematics.votes import ABSTAIN
from fedwitness.certify.recorded_attack import attackers_of
from fedwitness.certify.request import Sampling, Threat
from fedwitness.certify.subject import Subject
from fedwitness.client.site import Site
from fedwitness.data import as_inputs, load_dataset
from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.groups import run_folders
from fedwitness.evidence.reading import Evidence
from fedwitness.models import build_model
from fedwitness.server.opening import open_run
from fedwitness.server.release import release
from fedwitness.server.starting import KnownData
from fedwitness.settings import Settings
from fedwitness.simulation.nodes import client_name
from fedwitness.simulation.simulate import simulate
from fedwitness.simulation.sites import data_settings
from fedwitness.tensors import norm
from fedwitness_benchmarks import strikes
from fedwitness_benchmarks.strikes import Aim, Plan


@dataclass(frozen=True)
class Outcome:
    attacks: int = 0
    certified: int = 0
    changed: int = 0  # of those certified
    changed_at_all: int = 0
    allowed: float = 0.0  # the changes that the certificate's own error allows
    shift_used: float | None = None  # the longest real move of the weights, over its bound


@dataclass(frozen=True)
class Trial:
    settings: Settings
    kind: str
    threat: Threat
    sampling: Sampling | None = None
    holder: str | None = None  # certify this client's released copy in place of the unmarked model
    repeats: int = 1  # of a private run


class Twins(ABC):
    """A kind of certificate has a subclass that trains its runs and lists its attacks."""

    def __init__(self, trial: Trial, folder: Path) -> None:
        self._trial, self._settings, self._folder = trial, trial.settings, folder
        self._data = load_dataset(data_settings(trial.settings))
        self._recorded = self._certify(self._train_recorded(folder / "recorded"))
        self._threat, self._run = self._recorded.threat, self._recorded.runs[0]
        self.certificate = self._recorded[trial.kind]
        if not self.certificate.levels:
            raise ValueError(f"{trial.kind} is not proved: {' '.join(self.certificate.obstacles)}")

    def attack(self, inflation: int = 1) -> Outcome:
        """The outcome of all attacks, if the certificate claimed `inflation` times what it does."""
        strength = self._strength(self.certificate, inflation)
        if not (strength > 1).any():
            return Outcome()
        aim = self._aim(int(np.where(strength > 1, strength, np.inf).argmin()))
        before, claims, changes, shifts = np.asarray(self.certificate.predictions), [], [], []
        for folders in self._train_attacked(aim, inflation, self._folder / "attacked"):
            twin = self._certify(folders)
            after = self._answers(twin)
            changes.append((before != after) & (before != ABSTAIN) & (after != ABSTAIN))
            claims.append(strength > 1)
            # The twin's own certificate speaks of an attack that did happen, unless its ledger names another.
            if twin[self._trial.kind].levels and not self._settings.attack:
                claims[-1] |= self._strength(twin[self._trial.kind], inflation) > 1
            if isinstance(bound := self.certificate.facts.get("shift"), float):
                shifts.append(_distance(self._run, twin.runs[0]) / bound)
            shutil.rmtree(self._folder / "attacked")
        return Outcome(
            attacks=len(changes),
            certified=int((strength > 1).sum()),
            changed=int(np.logical_and(claims, changes).any(0).sum()),
            changed_at_all=int(np.any(changes, 0).sum()),
            allowed=float(np.sum(claims)) * self.certificate.error,
            shift_used=max(shifts, default=None),
        )

    @abstractmethod
    def _train_recorded(self, folder: Path) -> list[Path]: ...

    @abstractmethod
    def _train_attacked(self, aim: Aim, inflation: int, folder: Path) -> Iterator[list[Path]]:
        """Each twin in turn, inside a new `folder`."""

    def _strength(self, certificate: Certificate, inflation: int) -> np.ndarray:
        """Above 1 where an example is certified."""
        shift, level = certificate.facts.get("shift"), certificate.levels[0]
        if certificate.reach is not None and isinstance(shift, float):
            return inflation * certificate.reach / shift
        return inflation * level.tolerated / level.asked * (1 + 1e-9)  # the size asked is itself certified

    def _certify(self, folders: list[Path]) -> Certification:
        trial, examples = self._trial, (self._data.x_test, self._data.y_test)
        copies = [
            release(run, trial.holder, run.with_suffix(".safetensors")) for run in folders if trial.holder
        ]
        return certify_run(
            folders,
            trial.threat,
            trial.sampling,
            data=examples,
            examples=len(examples[1]),
            copy=copies,
            device=self._settings.device,
        )

    def _answers(self, twin: Certification) -> np.ndarray:
        """An attack may void the twin's own proof. Every kind for one run gives the same answers."""
        kinds = [twin[self._trial.kind], *twin.certificates]
        return next(each.predictions for each in kinds if each.predictions is not None)

    def _scores(self, example: torch.Tensor) -> torch.Tensor:
        subject = Subject(self._recorded.runs, self._threat, Sampling(), device="cpu", inputs=example)
        return torch.cat([subject.scores(run) for run in subject.runs])

    def _aim(self, target: int) -> Aim:
        example = as_inputs(self._data.x_test[[target]])
        scores, leader = self._scores(example), int(np.asarray(self.certificate.predictions)[target])
        support = scores.argmax(1).bincount(minlength=scores.shape[1]) + scores.softmax(1).mean(0) / 2
        return Aim(example, leader, int(support.index_fill(0, torch.tensor(leader), -1).argmax()))


class _Paused(Exception):
    pass


class OneRoundTwins(Twins):
    """Twins that part just before the attacked round. They share their keys, marks and noise."""

    @abstractmethod
    def _rounds(self) -> list[int]:
        """The rounds that are attacked, in rising order."""

    @abstractmethod
    def _attacks(self, aim: Aim, round: int) -> Iterator[Mapping[str, Plan]]: ...

    def _train_recorded(self, folder: Path) -> list[Path]:
        settings, data = self._settings, self._data
        model = build_model(settings.model, data.input_shape, data.classes, settings.seed)
        digest = data.training_digest
        open_run(folder, settings, model, data.input_shape, data.classes, data=KnownData(digest)).run.close()
        self._noise_seed = randomness.secret_bytes(16).hex()
        for round in self._rounds():
            self._train(folder, {}, stop_before=round)
            shutil.copytree(folder, self._folder / f"before-{round}")
        self._train(folder, {})
        return [folder]

    def _train_attacked(self, aim: Aim, inflation: int, folder: Path) -> Iterator[list[Path]]:
        for round in self._rounds():
            for plans in self._attacks(aim, round):
                self._train(shutil.copytree(self._folder / f"before-{round}", folder / "run"), plans)
                yield [folder / "run"]

    def _train(self, folder: Path, plans: Mapping[str, Plan], stop_before: int | None = None) -> None:
        """Train with each round's noise seeded, so that twins differ only by their attacks."""
        with ExitStack() as seeds, suppress(_Paused):

            def before_next_round(done: Checkpoint) -> None:
                if done.round + 1 == stop_before:
                    raise _Paused
                seeds.enter_context(randomness._seeded(f"{self._noise_seed} {done.round}"))

            before_next_round(Evidence.open(folder).latest)
            strikes.train(self._settings, folder, self._data, plans, before_next_round)

    def _heaviest(self, round: int, first: tuple[str, ...]) -> list[str]:
        shares = {part.client: part.weight or 0 for part in self._run.checkpoints[round].contributions}
        return sorted(shares, key=lambda name: (name not in first, -shares[name]))[: self._threat.attackers]


class PoisonTwins(OneRoundTwins):
    def _rounds(self) -> list[int]:
        attack, last = self._settings.attack, self._settings.rounds
        asked = self._trial.threat.round or (attack and attack.round)
        return [asked] if asked else sorted({1, (last + 1) // 2, last})

    def _attacks(self, aim: Aim, round: int) -> Iterator[Mapping[str, Plan]]:
        """Both ends of the scale. A recorded attack is also undone, replaced, and left standing."""
        undone = dict.fromkeys(attackers_of(self._run), Plan(Site.fit))
        attackers = self._heaviest(round, self._threat.suspects)
        if undone:
            yield undone
        for scale in sorted({1.0, self._threat.scale}):
            flips = self._threat.label_flips and self._trial.kind != "crfl"
            threat = self._threat.model_copy(update={"scale": scale, "label_flips": flips})
            plans = dict.fromkeys(attackers, Plan(partial(strikes.poison, aim, threat), round))
            yield undone | plans
            if undone.keys() - plans.keys():
                yield plans


class LastRoundTwins(OneRoundTwins):
    def _rounds(self) -> list[int]:
        return [self._settings.rounds]

    def _attacks(self, aim: Aim, round: int) -> Iterator[Mapping[str, Plan]]:
        """Updates, claims and silence, which between them move the mean, the weights and the clip."""
        push, most = partial(strikes.push, aim), self._settings.aggregation.max_examples
        plans = [Plan(push, claim=most), Plan(strikes.stand_still, claim=1), Plan(strikes.drop_out)]
        for plan in plans:
            yield dict.fromkeys(self._heaviest(round, attackers_of(self._run)), plan)


class GroupTwins(Twins):
    def _train_recorded(self, folder: Path) -> list[Path]:
        return run_folders(simulate(self._settings, folder, dataset=self._data))

    def _train_attacked(self, aim: Aim, inflation: int, folder: Path) -> Iterator[list[Path]]:
        """One attacker in each of the chosen groups. Recorded attackers go on."""
        folders = run_folders(shutil.copytree(self._folder / "recorded", folder))
        for group, ballot in self._forgeries(aim, self._scores(aim.example)).items():
            plan = Plan(partial(strikes.dictate, ballot), claim=self._settings.aggregation.max_examples)
            shutil.rmtree(folders[group])
            settings = self._recorded.runs[group].settings
            strikes.train(settings, folders[group], self._data, {client_name(group): plan})
        yield folders

    def _forgeries(self, aim: Aim, scores: torch.Tensor) -> dict[int, torch.Tensor]:
        """The scores to dictate, by group: those that voted for the answer go over to its rival."""
        groups = (scores.argmax(1) != aim.leader).argsort(stable=True)[: self._threat.attackers]
        return dict.fromkeys(groups.tolist(), torch.eye(scores.shape[1])[aim.rival])


class RunOffTwins(GroupTwins):
    def _forgeries(self, aim: Aim, scores: torch.Tensor) -> dict[int, torch.Tensor]:
        """Tries every pair of rivals, and every split of the first votes between them."""
        attackers, single = self._threat.attackers, torch.eye(scores.shape[1])
        rivals, firsts = [label for label in range(len(single)) if label != aim.leader], scores.argmax(1)

        def plans() -> Iterator[dict[int, torch.Tensor]]:
            for one, other in product(rivals, repeat=2):
                backing = 2 * (scores[:, aim.leader] > scores[:, one]) + (firsts == aim.leader)
                groups = backing.argsort(descending=True, stable=True)[:attackers].tolist()
                both = single[one] + single[other] - single[aim.leader]
                for split in range(attackers):
                    yield {g: both + single[other if at < split else one] for at, g in enumerate(groups)}

        def still_needed(plan: dict[int, torch.Tensor]) -> int:
            forged = torch.stack([plan.get(group, own) for group, own in enumerate(scores)])
            (winner,), (tolerated,) = run_off(forged[:, None].numpy())
            return int(tolerated) + 1 if winner == aim.leader else 0

        return min(plans(), key=still_needed)


class PrivateTwins(Twins):
    """The claim is a number of clients, so it is inflated by bringing more attackers."""

    def _train_recorded(self, folder: Path) -> list[Path]:
        return self._repeat(folder, {})

    def _train_attacked(self, aim: Aim, inflation: int, folder: Path) -> Iterator[list[Path]]:
        names = sorted(self._run.clients, key=lambda name: name not in attackers_of(self._run))
        attackers = names[: inflation * self._threat.attackers]
        yield self._repeat(folder, dict.fromkeys(attackers, Plan(partial(strikes.push, aim))))

    def _strength(self, certificate: Certificate, inflation: int) -> np.ndarray:
        return super()._strength(certificate, 1)

    def _repeat(self, folder: Path, plans: Mapping[str, Plan]) -> list[Path]:
        folders = (folder / str(each) for each in range(self._trial.repeats))
        return [strikes.train(self._settings, each, self._data, plans) for each in folders]


def twins_for(trial: Trial, folder: Path) -> Twins:
    kinds: dict[str, type[Twins]] = {
        "coupling": PoisonTwins,
        "crfl": PoisonTwins,
        "clipped-update": LastRoundTwins,
        "disjoint-groups": GroupTwins,
        "run-off": RunOffTwins,
        "privacy": PrivateTwins,
    }
    return kinds[trial.kind](trial, folder)


def _distance(first: Evidence, second: Evidence) -> float:
    ours, theirs = (run.weights(run.latest.model) for run in (first, second))
    return norm(ours[name] - theirs[name] for name in first.start.trainable)
