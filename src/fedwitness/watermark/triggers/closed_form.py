"""DUW's injection, solved in closed form: a client costs one forward pass, often of a few triggers."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import normalize
from torch.nn.modules.batchnorm import _BatchNorm

from fedwitness.models.interface import Batch
from fedwitness.models.watching import in_batches, input_of, mean_patches
from fedwitness.tensors import State
from fedwitness.watermark.code.calibration import Calibration, centred, rms
from fedwitness.watermark.layout import weight_name
from fedwitness.watermark.metric import Metric
from fedwitness.watermark.scheme import Scheme
from fedwitness.watermark.triggers.aiming import Aim


class ClosedFormSolver:
    """Shifts the feature layer's outputs along the client's decoder row, on its triggers only."""

    def __init__(
        self,
        scheme: Scheme,
        model: nn.Module,
        weights: State,
        calibration: Calibration,
        anchors: Batch,
        previous: State,
        *,
        for_training: bool,
    ) -> None:
        assert scheme.layout.feature_layer is not None and calibration.features_fed is not None
        self._scheme, self._model = scheme, model
        self._recipe = recipe = scheme.recipe.triggers
        self._layer = scheme.layout.feature_layer
        self._module = model.get_submodule(self._layer)
        weight = weights[weight_name(self._layer)]
        update = weight - previous[weight_name(self._layer)].to(weight)
        trial_anchors = anchors[0][: recipe.trial_anchors]
        before, slopes = self._scores_and_slopes(weights, trial_anchors)
        quiet = Metric.fit(
            slopes, recipe.output_rank, recipe.output_ridge, update.flatten(1).T, recipe.update_weight
        )
        # Triggers with any other key lean towards this copy's row too, and so miss their own even by luck.
        decoys = scheme.as_inputs(scheme.assorted_triggers("decoy", recipe.decoys), model)
        self._aim = Aim(scheme, model, weights, decoys, quiet)
        least, decoy_patches = self._aim.least_shift(), self._patches(weights, decoys)
        self._shift = recipe.shift_margin * least
        most_gain = (recipe.training_gain if for_training else recipe.release_gain) * _gain(
            weight.flatten(1), recipe.gain_steps
        )
        fitted = Metric.fit(calibration.features_fed, recipe.rank, 1.0, update, recipe.update_weight)
        for ridge in recipe.ridges[-1:] if for_training else recipe.ridges:
            self._metric = replace(fitted, ridge=ridge)
            self._any_key = self._metric.steer(
                decoy_patches, decoys.new_ones(recipe.decoys, 1), recipe.slack
            )[0]
            if self._shift * float(self._any_key.norm()) <= most_gain:
                break
        rehearsal = scheme.as_inputs(scheme.stray_triggers(recipe.rehearsed), model)
        trial = self._patches(weights, rehearsal)
        # One key's triggers can be so alike that a detector for a few of them serves them all.
        enough = (n for n in recipe.few if (trial @ self._detector(trial[:n])).min() >= recipe.least_response)
        self._count = next(enough, None)
        detector = self._detector(trial[: self._count])
        shifted = weights | self._shifted(weights, scheme.decoder(1)[0], detector)
        after = functional_call(model, shifted, trial_anchors, tie_weights=False)
        change = rms(centred(after) - before) + 1e-30
        # An edit larger than the layer itself would stand out, and crowd other weights out of pruning.
        size = self._shift * float(detector.norm() / weight.norm()) + 1e-30
        normalises = any(isinstance(each, _BatchNorm) for each in model.modules())
        most = recipe.batch_norm_reserve if normalises else recipe.reserve
        reserve = max(
            1.0, min(most, recipe.reserve_allowance * calibration.allowed_change / change, 1 / size)
        )
        self._shift *= min(
            reserve, max(recipe.allowance * calibration.allowed_change, recipe.least_allowance) / change
        )
        largest = most_gain / (float(detector.norm()) + 1e-30)
        self._shift = min(self._shift, largest if for_training else max(largest, recipe.shift_margin * least))
        self.lasts = self._shift >= recipe.lasting_margin * least

    def solve(self, weights: State, client: str, row: Tensor, spare: Collection[str] = ()) -> State:
        """The feature layer's new weight. It overwrites the old one if `spare` has that one's name."""
        triggers = self._scheme.as_inputs(self._scheme.triggers(client, self._count), self._model)
        return self._shifted(weights, row, self._detector(self._patches(weights, triggers)), spare)

    def rough(self, weights: State, row: Tensor) -> State:
        """The feature layer's new weight without the client's triggers, which add little on other inputs."""
        return self._shifted(weights, row, self._any_key)

    def _detector(self, patches: Tensor) -> Tensor:
        """A row of weights that gives 1 on these triggers and on decoys, and little on ordinary inputs."""
        shortfall = (1 - patches @ self._any_key).clamp(min=0)
        return self._any_key + self._metric.steer(patches, shortfall[:, None], self._recipe.slack)[0]

    def _shifted(self, weights: State, row: Tensor, detector: Tensor, spare: Collection[str] = ()) -> State:
        name = weight_name(self._layer)
        direction, flat = self._aim.directions(row[None])[0], weights[name].flatten(1)
        shifted = (flat.addr_ if name in spare else flat.addr)(direction, detector, alpha=self._shift)
        return {name: shifted.view(weights[name].shape)}

    @torch.enable_grad()
    def _scores_and_slopes(self, weights: State, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """The centred scores, and samples of their gradient in the layer's outputs, one a row."""
        outputs = []

        def cut(_: nn.Module, __: object, output: Tensor) -> Tensor:
            outputs.append(output.detach().requires_grad_())
            return outputs[-1].clone()

        with self._module.register_forward_hook(cut):
            scores = centred(functional_call(self._model, weights, anchors, tie_weights=False))
        draws = (
            self._scheme.keys.stream("slopes").gaussian(self._recipe.slope_draws, *scores.shape).to(scores)
        )
        totals = ((scores * draw).sum() for draw in draws)
        slopes = torch.cat([torch.autograd.grad(each, outputs[-1], retain_graph=True)[0] for each in totals])
        rows = (slopes.movedim(1, -1) if isinstance(self._module, nn.Conv2d) else slopes).flatten(0, -2)
        return scores.detach(), rows[:: len(rows) // self._recipe.slope_samples | 1]

    def _patches(self, weights: State, inputs: Tensor) -> Tensor:
        fed = (input_of(self._layer, self._model, weights, part) for part in in_batches(inputs))
        return torch.cat([mean_patches(self._module, part) for part in fed])


def _gain(matrix: Tensor, steps: int) -> float:
    """The largest singular value, from below. A full decomposition would cost more than a round's marks."""
    vector = matrix[matrix.norm(dim=1).argmax()]
    for _ in range(steps):
        vector = normalize(matrix.T @ (matrix @ vector), dim=0)
    return float((matrix @ vector).norm())
