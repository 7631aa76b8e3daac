"""Questioning a suspect, and reading its answers through a stand-in that is fitted to them."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedwitness.evidence.anchors import anchors_of
from fedwitness.evidence.reading import Evidence
from fedwitness.models.evaluation import device_of, on_device_of
from fedwitness.models.interface import Batch
from fedwitness.tensors import State
from fedwitness.theorem.threshold import views_of
from fedwitness.verification.blackbox.answers import are_labels
from fedwitness.verification.blackbox.queries import batch_size_for, on_ties, speckles
from fedwitness.verification.blackbox.stand_in import StandIn, head_change, misfit
from fedwitness.verification.blackbox.trigger_edit import likeliest
from fedwitness.verification.references import References
from fedwitness.verification.search import Routine, Search, Source
from fedwitness.verification.statistics.scoring import LayerReading, marked_copies
from fedwitness.watermark.code.calibration import calibrate
from fedwitness.watermark.code.distillation import sample_of
from fedwitness.watermark.triggers.closed_form import ClosedFormSolver

STEPS_BETWEEN_WAVES, FIRST_STEPS = 8, 40
MOST_STEPS, MOST_FOR_GIVEN = 250, 100  # of a closer fit: ordinary inputs hold less detail than made-up ones


@dataclass(frozen=True)
class QueryPlan:
    """How the queries are spent."""

    waves: int  # the stand-in is fitted again before each
    rivals: int  # classes that tie on a query


# A label tells something only on the suspect's own boundary, so the stand-in has to follow it closely.
FOR_LABELS, FOR_SCORES = QueryPlan(waves=8, rivals=2), QueryPlan(waves=2, rivals=10)


def tests_for(carriers: int) -> int:
    """The most tests of one copy: of the head's fit, and of the stand-in's first and closer ones."""
    return 1 + 2 * views_of(carriers)


@torch.no_grad()
def unmarked_scores(evidence: Evidence, model: nn.Module, state: State, images: Tensor) -> Tensor:
    """The class scores that the model gives the images, with the weights `state`."""
    weights = on_device_of(model, state)
    batches = (evidence.scheme.as_inputs(batch, model) for batch in images.split(batch_size_for(images)))
    return torch.cat([functional_call(model, weights, batch, tie_weights=False) for batch in batches]).cpu()


class AnswerReader:
    """Reads a suspect against the unmarked model `nearest`. One reading serves for every round."""

    def __init__(
        self,
        evidence: Evidence,
        references: References,
        model: nn.Module,
        nearest: int,
        images: Tensor,
        answers: Tensor,
    ) -> None:
        self._evidence, self._model, self._nearest = evidence, model, nearest
        self._images, self._answers = images, answers
        reference, anchors = (
            on_device_of(model, references.whole_near(nearest)[1]),
            anchors_of(evidence, model),
        )
        self._calibration = calibrate(
            evidence.scheme, model, reference, anchors, evidence.settings.watermark.budget
        )
        self._effect = max(self._calibration.allowed_change, 1e-6)
        self._start = reference
        if evidence.scheme.layout.feature_layer:
            self._start = self._with_triggers(reference, references.whole(max(0, nearest - 1)), anchors)

    def question(self, ask: Callable[[Tensor], Tensor], queries: int) -> None:
        """Ask so many more made-up queries."""
        evidence, plan = self._evidence, FOR_LABELS if are_labels(self._answers) else FOR_SCORES
        for wave in range(1, plan.waves + 1):
            if count := queries * wave // plan.waves - queries * (wave - 1) // plan.waves:
                self._stand_in.fit(self._images, self._answers, STEPS_BETWEEN_WAVES)
                fresh = speckles(evidence.keys, wave, count, evidence.start.input_shape)
                fresh = on_ties(fresh, self._stand_in.scores, plan.rivals)
                self._images = torch.cat([self._images, fresh])
                self._answers = torch.cat([self._answers, ask(fresh)])

    def feed(self, search: Search, ranked: list[int], given_inputs: bool) -> list[str]:
        """Give the search ever closer readings for the models in `ranked`, until the case is clear.

        Returns notes.
        """
        for changes in self._fits(MOST_FOR_GIVEN if given_inputs else MOST_STEPS):
            scan = search.scan(self._source(changes, ranked))
            if scan.is_clear:
                break
        return scan.notes

    def _fits(self, most_steps: int) -> Iterator[dict[str, Tensor]]:
        """Each fit's change of the carriers, the cheapest first."""
        layout, images, answers = self._evidence.scheme.layout, self._images, self._answers
        if layout.head in layout.carriers and layout.head not in layout.stored_as:
            sample = sample_of(self._evidence.scheme, self._model, self._start, images)
            spread = max(self._calibration.amplitudes[layout.head], 1e-9)
            yield {layout.head: head_change(sample, answers, spread, self._effect)}
        # Labels are soon fitted. Scores hold finer detail, and more of them take more steps.
        further = 0 if are_labels(answers) else min(most_steps, len(images) // 4)
        for steps in (FIRST_STEPS, further) if further > FIRST_STEPS else (FIRST_STEPS,):
            self._stand_in.fit(images, answers, steps)
            change = self._stand_in.change()
            yield {layer: layout.carrier(layer, change).flatten(1) for layer in layout.carriers}

    def _source(self, changes: dict[str, Tensor], ranked: list[int]) -> Source:
        """Offer the changes for the copies of every model. Softening is its own transpose."""
        metrics, amplitudes, reading = self._calibration.metrics, self._calibration.amplitudes, {}
        for layer, change in changes.items():
            rows = amplitudes[layer] * metrics[layer].soften(change.to(device_of(self._model)))
            reading[layer] = LayerReading(range(len(rows)), rows.flatten().cpu())
        values = sum(change.numel() for change in changes.values())
        return Source(
            models=[number for number in ranked if self._evidence.amplitudes.get(number)],
            copies=partial(marked_copies, self._evidence),
            read=lambda *_: [reading],
            nearest=self._nearest,
            routine=Routine(work=lambda copies: copies * values),
        )

    @cached_property
    def _stand_in(self) -> StandIn:
        evidence, amplitudes = self._evidence, self._calibration.amplitudes.values()
        spread = statistics.geometric_mean(max(each, 1e-9) for each in amplitudes)
        return StandIn(
            evidence.scheme, self._model, self._start, evidence.start.trainable, spread, self._effect
        )

    @torch.no_grad()
    def _with_triggers(self, reference: State, previous: State | None, anchors: Batch) -> State:
        """The reference with the likeliest client's triggers, if the answers show any."""
        evidence, model, loss_of = self._evidence, self._model, misfit(self._answers, self._effect)
        shared = evidence.scheme, model, reference, self._calibration, anchors, previous or reference
        solver, clients = ClosedFormSolver(*shared, for_training=False), len(evidence.clients)
        edits = [partial(solver.rough, reference, row) for row in evidence.scheme.decoder(clients)[:clients]]

        def misfit_of(edit: State, some: np.ndarray) -> float:
            scores = unmarked_scores(evidence, model, reference | edit, self._images[some])
            return float(loss_of(self._answers[some], scores))

        return reference | likeliest(edits, misfit_of, len(self._images))
