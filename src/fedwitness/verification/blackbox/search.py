"""Questioning a suspect, and searching one run for the copies that its answers came from."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedwitness.evidence import paths
from fedwitness.evidence.anchors import anchors_of
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State
from fedwitness.verification.blackbox.answers import are_labels
from fedwitness.verification.blackbox.queries import balanced, batch_size_for, speckles
from fedwitness.verification.blackbox.stand_in import StandIn
from fedwitness.verification.scoring import LayerReading, Score, score_copies, views_of
from fedwitness.verification.verdict import log10_p
from fedwitness.verification.white_box import CLEAR_CASE, ROUTINE_WORK
from fedwitness.watermark.calibration import calibrate
from fedwitness.watermark.layout import weight_name

STEPS_BETWEEN_WAVES, FIRST_STEPS, MOST_STEPS = 8, 40, 250
LOOKS = 2  # at the stand-in: a first, and a closer one unless the case is clear


@dataclass(frozen=True)
class Plan:
    waves: int  # the stand-in is fitted again before each
    rivals: int  # classes that tie on a query


# A label tells something only on the suspect's own boundary, so the stand-in has to follow it closely.
FOR_LABELS, FOR_SCORES = Plan(waves=8, rivals=2), Plan(waves=2, rivals=10)


def tests_in(evidence: Evidence) -> int:
    return len(evidence.copies) * views_of(len(evidence.scheme.layout.carriers)) * LOOKS


@torch.no_grad()
def unmarked_scores(evidence: Evidence, model: nn.Module, number: int, images: Tensor) -> Tensor:
    weights = _on_device(evidence.weights(number), model)
    batches = (evidence.scheme.as_inputs(batch, model) for batch in images.split(batch_size_for(images)))
    return torch.cat([functional_call(model, weights, batch, tie_weights=False) for batch in batches]).cpu()


def _on_device(state: State, model: nn.Module) -> State:
    device = next(model.parameters()).device
    return {name: tensor.to(device) for name, tensor in state.items()}


class BlackBoxSearch:
    """Reads a suspect against the unmarked model `nearest`. One reading serves for every round."""

    def __init__(self, evidence: Evidence, model: nn.Module, nearest: int) -> None:
        self._evidence, self._model, self._nearest = evidence, model, nearest
        self._reference = _on_device(evidence.weights(nearest), model)
        anchors = anchors_of(evidence, made_only=not (evidence.folder / paths.ANCHORS).exists())
        self._calibration = calibrate(
            evidence.scheme,
            model,
            self._reference,
            evidence.scheme.as_inputs(anchors, model),
            evidence.settings.watermark.budget,
        )
        self._stand_in = self._new_stand_in()
        self._images = self._answers = torch.empty(0)
        self._suspect: State = {}
        self._others: dict[int, State] = {}

    def question(
        self, ask: Callable[[Tensor], Tensor], images: Tensor, answers: Tensor, queries: int
    ) -> None:
        """Go on from the first `images` and their `answers` with `queries` more."""
        evidence, plan = self._evidence, FOR_LABELS if are_labels(answers) else FOR_SCORES
        for wave in range(1, plan.waves + 1):
            if count := queries * wave // plan.waves - queries * (wave - 1) // plan.waves:
                self._stand_in.fit(images, answers, STEPS_BETWEEN_WAVES)
                fresh = speckles(evidence.keys, wave, count, evidence.start.input_shape)
                fresh = balanced(fresh, self._stand_in.scores, plan.rivals)
                images, answers = torch.cat([images, fresh]), torch.cat([answers, ask(fresh)])
        self._images, self._answers = images, answers

    def search(
        self, ranked: list[int], tests: int, error_bound: float, all_rounds: bool
    ) -> tuple[list[Score], list[str]]:
        """Scores for the copies of the models in `ranked`, and notes. All `tests` are paid for."""
        threshold = math.sqrt(2 * math.log(tests / error_bound))
        coded = [number for number in ranked if self._evidence.amplitudes.get(number)]
        scores, left = self._look(FIRST_STEPS, coded, tests, threshold, all_rounds)
        # Labels are soon fitted. Scores hold finer detail, and more of them take more steps.
        steps = 0 if are_labels(self._answers) else min(MOST_STEPS, len(self._images) // 4)
        if steps > FIRST_STEPS and not any(score.z >= CLEAR_CASE * threshold for score in scores):
            closer, left = self._look(steps, coded, tests, threshold, all_rounds)
            scores += closer
        note = f"the {left} rounds least like the suspect were not searched; --all-rounds does that"
        return scores, [note] if left else []

    def _look(
        self, steps: int, models: list[int], tests: int, threshold: float, all_rounds: bool
    ) -> tuple[list[Score], int]:
        """Fit the stand-in further and score the copies of `models`. Also counts the models left out."""
        self._stand_in.fit(self._images, self._answers, steps)
        self._suspect, self._others = self._read(self._stand_in), {}
        values = sum(len(vector) for vector in self._suspect.values())
        scores: list[Score] = []
        found: set[str] = set()
        for done, number in enumerate(models, 1):
            new = self._score(number, tests)
            scores += new
            named = {score.copy.client for score in new if score.z >= threshold}
            if found and named <= found and len(scores) * values > ROUTINE_WORK and not all_rounds:
                return scores, len(models) - done
            found |= named
        return scores, 0

    def _score(self, number: int, tests: int) -> list[Score]:
        keys, last = self._evidence.keys, self._evidence.latest.model
        copies = self._evidence.copies.where(model=number)
        marked = list({(c.client, c.round, c.stage): c for c in reversed(copies) if c.marked}.values())
        scores = score_copies(keys, marked, self._reading([]), 0) if marked else []
        # The allowance for echoes costs further fits and only lowers a score, so it waits till needed.
        notable = [s.copy for s in scores if log10_p(s.z, tests) < 0]
        if not notable or number == last:
            return scores
        others = sorted({number, number + 1, last} - {self._nearest})
        plain = [score for score in scores if score.copy not in notable]
        return plain + score_copies(keys, notable, self._reading(others), 0)

    def _reading(self, others: list[int]) -> dict[str, LayerReading]:
        """The suspect's reading, above those of unmarked models that were given the same queries."""
        for number in others:
            if number not in self._others:
                stand_in = self._new_stand_in()
                scores = unmarked_scores(self._evidence, self._model, number, self._images)
                stand_in.fit(self._images, scores.double().softmax(1), self._stand_in.steps)
                self._others[number] = self._read(stand_in)
        rows = [self._suspect, *(self._others[number] for number in others)]
        # With no energy claimed for a mark, the allowance is at its largest.
        return {layer: LayerReading(0, torch.stack([row[layer] for row in rows]), 0.0) for layer in rows[0]}

    def _new_stand_in(self) -> StandIn:
        evidence, calibration = self._evidence, self._calibration
        spread = statistics.geometric_mean(max(each, 1e-9) for each in calibration.amplitudes.values())
        effect = max(calibration.allowed_change, 1e-6)
        return StandIn(
            evidence.scheme, self._model, self._reference, evidence.start.trainable, spread, effect
        )

    def _read(self, stand_in: StandIn) -> State:
        """For each carrier, the vector to compare codes with. Softening is its own transpose."""
        change, metrics = stand_in.change(), self._calibration.metrics
        return {
            layer: amplitude * metrics[layer].soften(change[weight_name(layer)].flatten(1)).flatten().cpu()
            for layer, amplitude in self._calibration.amplitudes.items()
        }
