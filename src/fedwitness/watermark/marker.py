"""Makes the copies of one unmarked model."""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from fedwitness.models.evaluation import device_of
from fedwitness.models.interface import Batch
from fedwitness.models.products import LEAST_VALUES
from fedwitness.models.running import widened
from fedwitness.tensors import State, size_in_bytes
from fedwitness.watermark.code.calibration import Calibration, calibrate, coded_size
from fedwitness.watermark.code.distillation import DistillationCode, sample_of
from fedwitness.watermark.keys import CopyId
from fedwitness.watermark.layout import weight_name
from fedwitness.watermark.metric import Metric
from fedwitness.watermark.scheme import Scheme
from fedwitness.watermark.triggers.closed_form import ClosedFormSolver
from fedwitness.watermark.triggers.paper_solver import PaperSolver

# A code is made a few rows at a time, which stay in the cache. Fewer rows would make slow products.
CHUNK, LEAST_ROWS = 1 << 19, 64
# Bytes of a copy that leave a GPU without a wait for each tensor. torch never frees the memory that it pins.
MOST_PINNED = 1 << 27
AMPLE_SCORE = 9.0  # real students lose a third or so of what a perfect one scores

logger = logging.getLogger(__name__)


class Marker:
    """Gives each copy a fresh code in every carrier, and its client's triggers in the feature layer."""

    @torch.no_grad()
    def __init__(
        self,
        scheme: Scheme,
        model: nn.Module,
        reference: State,
        anchors: Batch,
        *,
        budget: float,
        trained: Collection[str] = (),
        previous: State | None = None,
        code: bool = True,
        paper_solver: PaperSolver | None = None,
        calibration: Calibration | None = None,
        against_distillation: tuple[Tensor, float] | None = None,
    ) -> None:
        """`previous` is the model of the round before. With it, triggers disturb real inputs less.

        `against_distillation` has the ordinary inputs and the strength for that code, in released copies.
        """
        self._scheme, self._model, self._reference = scheme, model.eval(), reference
        self._paper_solver, self._against_distillation = paper_solver, against_distillation
        self._weights = {name: widened(tensor.to(device_of(model))) for name, tensor in reference.items()}
        self.amplitudes: dict[str, float] = {}
        if paper_solver and not code:
            return
        self._calibration = calibration or calibrate(scheme, model, self._weights, anchors, budget, trained)
        if code:
            self.amplitudes = self._calibration.amplitudes
        if previous and (layer := scheme.layout.feature_layer):  # the rest need not stay in memory
            previous = {weight_name(layer): previous[weight_name(layer)].clone()}
        # One for training copies and one for the others, each built when it is first needed.
        shared = scheme, model, self._weights, self._calibration, anchors, previous or reference
        self._closed_form = cache(partial(ClosedFormSolver, *shared))

    def sensitivity(self, is_classifier: bool) -> float:
        """How far noise on the tensors `trained` moves the outputs, as `Calibration` has it."""
        return self._calibration.sensitivity(is_classifier)

    @torch.no_grad()
    def mark(self, copy: CopyId, index: int, clients: int, gain: float = 1.0) -> State:
        """The copy for the client with decoder row `index`, of `clients` so far. `gain` scales its code."""
        scheme = self._scheme
        has_triggers, is_training = scheme.layout.feature_layer is not None, copy.stage == "train"
        # Before the copy exists, since setting the solver up takes much memory too.
        solver = (
            self._closed_form(for_training=is_training) if has_triggers and not self._paper_solver else None
        )
        changed = {scheme.layout.coded(layer): self._coded(copy, layer, gain) for layer in self.amplitudes}
        is_early = is_training and copy.round <= scheme.recipe.triggers.warm_up_rounds
        if solver and (solver.lasts or not (is_early and self.amplitudes)):
            row = scheme.decoder(clients)[index]
            changed |= solver.solve(self._weights | changed, copy.client, row, spare=changed)
        elif has_triggers and self._paper_solver:
            triggers = scheme.as_inputs(scheme.triggers(copy.client), self._model)
            changed |= self._paper_solver.solve(
                self._model, scheme.layout, self._weights | changed, triggers, scheme.decoder(clients), index
            )
        if self._against_distillation and copy.stage == "release":  # training would reveal all of it
            changed |= self._taught_head(copy, self._weights | scheme.interface.with_aliases(changed))
        brought = _brought_back(scheme.interface.with_aliases(changed), self._reference)
        return scheme.interface.as_held(self._reference | brought)

    def _taught_head(self, copy: CopyId, weights: State) -> State:
        assert self._against_distillation
        scheme, (inputs, strength) = self._scheme, self._against_distillation
        name, code = scheme.layout.weight(scheme.layout.head), scheme.keys.code(copy, scheme.layout.head)
        sample = sample_of(scheme, self._model, weights, inputs[: scheme.recipe.distillation.cancel_inputs])
        change = self._distillation.change_for(sample, code, strength)
        return {name: weights[name] + change.to(weights[name]).view(weights[name].shape)}

    @cached_property
    def _distillation(self) -> DistillationCode:
        assert self._against_distillation
        sample = sample_of(self._scheme, self._model, self._weights, self._against_distillation[0])
        code = DistillationCode(sample, self._scheme.recipe.distillation)
        if (best := code.best_score(sample)) < AMPLE_SCORE:
            logger.warning(
                "The code against distillation has little room in this model: a perfect student would score "
                "about %.0f, and an accusation takes over 6. Many students will go untraced. More classes, "
                "features, training or anchors give it more room.",
                best,
            )
        return code

    @cached_property
    def _quick_metrics(self) -> dict[str, Metric]:
        """Metrics in bfloat16 for large layers, on processors that multiply those twice as fast or more."""
        return {
            layer: replace(metric, directions=metric.directions.bfloat16())
            for layer in (self._calibration.roundable if torch.cpu._is_avx512_bf16_supported() else ())
            if (metric := self._calibration.metrics[layer]).energy.numel()
            and metric.energy.is_cpu
            and metric.energy.dtype == torch.float32
            and self._weights[self._scheme.layout.coded(layer)].numel() >= LEAST_VALUES
        }

    def _coded(self, copy: CopyId, layer: str, gain: float) -> Tensor:
        layout, metric = self._scheme.layout, self._calibration.metrics[layer]
        if copy.stage != "release":  # a trace from text rebuilds a release, down to how it is rounded
            metric = self._quick_metrics.get(layer, metric)
        weight, code = layout.carrier(layer, self._weights), self._scheme.keys.code(copy, layer)
        coded, width = _blank_like(weight), weight[0].numel()
        amplitude = self.amplitudes[layer]
        if gain != 1:
            ceiling = self._scheme.recipe.code.most_amplitude * coded_size(layout, layer, self._weights)
            amplitude = min(gain * amplitude, max(amplitude, ceiling))
        step = max(LEAST_ROWS, CHUNK // width) if weight.is_cpu else len(weight)
        for first in range(0, len(weight), step):
            rows = weight[first : first + step].flatten(1)
            values = code.gaussian(*rows.shape, start=first * width, like=metric.directions)
            # The row for padding is zero, and training would never bring it back.
            if layout.kind(layer).table:
                values *= rows.any(1, keepdim=True)
            out = coded[first : first + step].flatten(1)
            torch.add(rows, out.copy_(metric.soften(values)), alpha=amplitude, out=out)
        return layout.as_stored(layer, coded, self._weights[layout.coded(layer)].shape)


def _brought_back(changed: State, reference: State) -> State:
    """The tensors, contiguous, with the devices and types of the reference's."""
    cards = {each.device for each in changed.values() if each.is_cuda}
    pinned = bool(cards) and size_in_bytes(changed) <= MOST_PINNED
    brought = {
        n: changed[n].contiguous().to(t, non_blocking=pinned) for n, t in reference.items() if n in changed
    }
    for card in cards:
        torch.cuda.synchronize(card)
    return brought


def _blank_like(weight: Tensor) -> Tensor:
    """An empty tensor like `weight`. NumPy's huge pages make the first write five times faster."""
    if weight.is_cpu and weight.dtype == torch.float32:
        return torch.from_numpy(np.empty(weight.shape, np.float32))
    return weight.new_empty(weight.shape)
