"""Questioning a suspect, and searching one run for the copies that its answers came from."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedwitness.evidence.anchors import anchors_of
from fedwitness.evidence.reading import Evidence
from fedwitness.models.evaluation import on_device_of
from fedwitness.tensors import State
from fedwitness.verification.blackbox.answers import are_labels
from fedwitness.verification.blackbox.queries import batch_size_for, on_ties, speckles
from fedwitness.verification.blackbox.stand_in import StandIn
from fedwitness.verification.references import References
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.statistics.scoring import LayerReading, Reading, Score, marked_copies
from fedwitness.verification.whitebox.search import CLEAR_CASE, ROUTINE_WORK
from fedwitness.watermark.code.calibration import calibrate

STEPS_BETWEEN_WAVES, FIRST_STEPS, MOST_STEPS = 8, 40, 250


@dataclass(frozen=True)
class QueryPlan:
    waves: int  # the stand-in is fitted again before each
    rivals: int  # classes that tie on a query


# A label tells something only on the suspect's own boundary, so the stand-in has to follow it closely.
FOR_LABELS, FOR_SCORES = QueryPlan(waves=8, rivals=2), QueryPlan(waves=2, rivals=10)


def looks_for(given_inputs: bool) -> int:
    """At the stand-in: a first, and for made-up queries a closer one, unless the case is clear."""
    return 1 if given_inputs else 2


@torch.no_grad()
def unmarked_scores(evidence: Evidence, model: nn.Module, state: State, images: Tensor) -> Tensor:
    weights = on_device_of(model, state)
    batches = (evidence.scheme.as_inputs(batch, model) for batch in images.split(batch_size_for(images)))
    return torch.cat([functional_call(model, weights, batch, tie_weights=False) for batch in batches]).cpu()


class BlackBoxSearch:
    """Reads a suspect against the unmarked model `nearest`. One reading serves for every round."""

    def __init__(
        self, evidence: Evidence, references: References, exposure: Exposure, model: nn.Module, nearest: int
    ) -> None:
        self._evidence, self._model, self._nearest = evidence, model, nearest
        self._reference = on_device_of(model, references.whole_near(nearest)[1])
        self._calibration = calibrate(
            evidence.scheme,
            model,
            self._reference,
            anchors_of(evidence, model),
            evidence.settings.watermark.budget,
        )
        self._stand_in = self._new_stand_in()
        self._images = self._answers = torch.empty(0)
        self._exposure = exposure

    def question(
        self, ask: Callable[[Tensor], Tensor], images: Tensor, answers: Tensor, queries: int
    ) -> None:
        """Go on from the first `images` and their `answers` with `queries` more."""
        evidence, plan = self._evidence, FOR_LABELS if are_labels(answers) else FOR_SCORES
        for wave in range(1, plan.waves + 1):
            if count := queries * wave // plan.waves - queries * (wave - 1) // plan.waves:
                self._stand_in.fit(images, answers, STEPS_BETWEEN_WAVES)
                fresh = speckles(evidence.keys, wave, count, evidence.start.input_shape)
                fresh = on_ties(fresh, self._stand_in.scores, plan.rivals)
                images, answers = torch.cat([images, fresh]), torch.cat([answers, ask(fresh)])
        self._images, self._answers = images, answers

    def search(
        self, ranked: list[int], threshold: float, all_rounds: bool, looks: int
    ) -> tuple[list[Score], list[str]]:
        """Scores for the copies of the models in `ranked`, and notes."""
        coded = [number for number in ranked if self._evidence.amplitudes.get(number)]
        scores, left = self._look(FIRST_STEPS, coded, threshold, all_rounds)
        # Labels are soon fitted. Scores hold finer detail, and more of them take more steps.
        steps = 0 if looks == 1 or are_labels(self._answers) else min(MOST_STEPS, len(self._images) // 4)
        if steps > FIRST_STEPS and not any(score.z >= CLEAR_CASE * threshold for score in scores):
            closer, left = self._look(steps, coded, threshold, all_rounds)
            scores += closer
        note = f"the {left} rounds least like the suspect were not searched; --all-rounds does that"
        return scores, [note] if left else []

    def _look(
        self, steps: int, models: list[int], threshold: float, all_rounds: bool
    ) -> tuple[list[Score], int]:
        """Fit the stand-in further and score the copies of `models`. Also counts the models left out."""
        self._stand_in.fit(self._images, self._answers, steps)
        reading = self._read()
        values = sum(len(layer.vector) for layer in reading.values())
        scores: list[Score] = []
        found: set[str] = set()
        for done, number in enumerate(models, 1):
            marked = marked_copies(self._evidence, number)
            new = self._exposure.score(marked, reading, self._nearest) if marked else []
            scores += new
            named = {score.copy.client for score in new if score.z >= threshold}
            if found and named <= found and len(scores) * values > ROUTINE_WORK and not all_rounds:
                return scores, len(models) - done
            found |= named
        return scores, 0

    def _new_stand_in(self) -> StandIn:
        evidence, calibration = self._evidence, self._calibration
        spread = statistics.geometric_mean(max(each, 1e-9) for each in calibration.amplitudes.values())
        effect = max(calibration.allowed_change, 1e-6)
        return StandIn(
            evidence.scheme, self._model, self._reference, evidence.start.trainable, spread, effect
        )

    def _read(self) -> Reading:
        """For each carrier, the vector to compare codes with. Softening is its own transpose."""
        change, metrics, reading = self._stand_in.change(), self._calibration.metrics, {}
        layout, amplitudes = self._evidence.scheme.layout, self._calibration.amplitudes
        for layer in layout.carriers:
            rows = amplitudes[layer] * metrics[layer].soften(layout.carrier(layer, change).flatten(1))
            reading[layer] = LayerReading(range(len(rows)), rows.flatten().cpu())
        return reading
