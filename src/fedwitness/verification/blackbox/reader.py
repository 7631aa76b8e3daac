"""Questioning a suspect, and reading its answers through a stand-in that is fitted to them."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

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
from fedwitness.verification.search import Routine, Search, Source
from fedwitness.verification.statistics.scoring import LayerReading, Reading, marked_copies
from fedwitness.watermark.code.calibration import calibrate

STEPS_BETWEEN_WAVES, FIRST_STEPS, MOST_STEPS = 8, 40, 250


@dataclass(frozen=True)
class QueryPlan:
    """How the queries are spent."""

    waves: int  # the stand-in is fitted again before each
    rivals: int  # classes that tie on a query


# A label tells something only on the suspect's own boundary, so the stand-in has to follow it closely.
FOR_LABELS, FOR_SCORES = QueryPlan(waves=8, rivals=2), QueryPlan(waves=2, rivals=10)


def looks_for(given_inputs: bool) -> int:
    """How many readings of the stand-in a trace may take: made-up queries allow a second, closer one."""
    return 1 if given_inputs else 2


@torch.no_grad()
def unmarked_scores(evidence: Evidence, model: nn.Module, state: State, images: Tensor) -> Tensor:
    """The class scores that the model gives the images, with the weights `state`."""
    weights = on_device_of(model, state)
    batches = (evidence.scheme.as_inputs(batch, model) for batch in images.split(batch_size_for(images)))
    return torch.cat([functional_call(model, weights, batch, tie_weights=False) for batch in batches]).cpu()


class AnswerReader:
    """Reads a suspect against the unmarked model `nearest`. One reading serves for every round."""

    def __init__(self, evidence: Evidence, references: References, model: nn.Module, nearest: int) -> None:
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

    def feed(self, search: Search, ranked: list[int], looks: int) -> list[str]:
        """Give the search up to `looks` readings for the models in `ranked`. Returns notes."""
        scan = search.scan(self._source(FIRST_STEPS, ranked))
        # Labels are soon fitted. Scores hold finer detail, and more of them take more steps.
        steps = 0 if looks == 1 or are_labels(self._answers) else min(MOST_STEPS, len(self._images) // 4)
        if steps > FIRST_STEPS and not scan.is_clear:
            scan = search.scan(self._source(steps, ranked))
        return scan.notes

    def _source(self, steps: int, ranked: list[int]) -> Source:
        """Fit the stand-in for `steps` more, and offer its change for the copies of every model."""
        self._stand_in.fit(self._images, self._answers, steps)
        reading = self._read()
        values = sum(len(layer.vector) for layer in reading.values())
        return Source(
            models=[number for number in ranked if self._evidence.amplitudes.get(number)],
            copies=partial(marked_copies, self._evidence),
            read=lambda *_: [reading],
            nearest=self._nearest,
            routine=Routine(work=lambda copies: copies * values),
        )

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
