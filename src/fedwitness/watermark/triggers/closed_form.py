"""DUW's injection, solved in closed form: a client costs one forward pass, often of a few triggers."""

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

RANK, SLACK = 192, 0.1
FEW_TRIGGERS, REHEARSED = (4, 16), 48
LEAST_RESPONSE = 0.85
# Triggers with any other key lean towards this copy's row too, so they cannot decode to their own by luck.
DECOYS = 128
SHIFT_MARGIN = 2.0
# The shift grows up to this much, budget allowing. Behind BatchNorm, features move fast in training.
RESERVE, BATCH_NORM_RESERVE = 1.5, 3.0
RESERVE_ALLOWANCE = 0.5  # of the code's budget: the two together then change the scores an eighth more
# Accusations rest on the code, so where the triggers would cost more than this they give way.
TRIGGER_ALLOWANCE = 3.0
LEAST_ALLOWANCE = 0.05  # an untrained model's scores hardly spread, and it has no accuracy to lose
# An edit that leaves the outputs alone still multiplies the gradients that pass back through it. At
# several times the layer's own gain it derails local training, so a copy for training gets a smaller edit.
TRAINING_GAIN = 2.0
RELEASE_GAIN = 5.0  # a released copy may be fine-tuned too, but its triggers must decode
RIDGES = (0.02, 0.3, 2.0)  # each gives a smaller edit than the last, and a louder one on ordinary inputs
POWER_STEPS = 8
# The shift keeps out of the directions in which the layer's outputs move the scores, and take gradients.
OUTPUT_RANK, OUTPUT_RIDGE = 64, 1.0
TRIAL_ANCHORS = 48
SLOPE_DRAWS, SLOPE_SAMPLES = 8, 512
LASTING_MARGIN = 1.5  # with less, a round of early training erases the triggers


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
        self._layer = scheme.layout.feature_layer
        self._module = model.get_submodule(self._layer)
        weight = weights[weight_name(self._layer)]
        update = weight - previous[weight_name(self._layer)].to(weight)
        trial_anchors = anchors[0][:TRIAL_ANCHORS]
        before, slopes = self._scores_and_slopes(weights, trial_anchors)
        quiet = Metric.fit(slopes, OUTPUT_RANK, OUTPUT_RIDGE, update.flatten(1).T)
        decoys = scheme.as_inputs(scheme.assorted_triggers("decoy", DECOYS), model)
        self._aim = Aim(scheme, model, weights, decoys, quiet)
        least, decoy_patches = self._aim.least_shift(), self._patches(weights, decoys)
        self._shift = SHIFT_MARGIN * least
        most_gain = (TRAINING_GAIN if for_training else RELEASE_GAIN) * _gain(weight.flatten(1))
        for ridge in RIDGES[-1:] if for_training else RIDGES:
            self._metric = Metric.fit(calibration.features_fed, RANK, ridge, update)
            self._any_key = self._metric.steer(decoy_patches, decoys.new_ones(DECOYS, 1), SLACK)[0]
            if self._shift * float(self._any_key.norm()) <= most_gain:
                break
        rehearsal = scheme.as_inputs(scheme.stray_triggers(REHEARSED), model)
        trial = self._patches(weights, rehearsal)
        # One key's triggers can be so alike that a detector for a few of them serves them all.
        enough = (n for n in FEW_TRIGGERS if (trial @ self._detector(trial[:n])).min() >= LEAST_RESPONSE)
        self._count = next(enough, None)
        detector = self._detector(trial[: self._count])
        shifted = weights | self._shifted(weights, scheme.decoder(1)[0], detector)
        after = functional_call(model, shifted, trial_anchors, tie_weights=False)
        change = rms(centred(after) - before) + 1e-30
        # An edit larger than the layer itself would stand out, and crowd other weights out of pruning.
        size = self._shift * float(detector.norm() / weight.norm()) + 1e-30
        normalises = any(isinstance(each, _BatchNorm) for each in model.modules())
        most = BATCH_NORM_RESERVE if normalises else RESERVE
        reserve = max(1.0, min(most, RESERVE_ALLOWANCE * calibration.allowed_change / change, 1 / size))
        self._shift *= min(
            reserve, max(TRIGGER_ALLOWANCE * calibration.allowed_change, LEAST_ALLOWANCE) / change
        )
        largest = most_gain / (float(detector.norm()) + 1e-30)
        self._shift = min(self._shift, largest if for_training else max(largest, SHIFT_MARGIN * least))
        self.lasts = self._shift >= LASTING_MARGIN * least

    def solve(self, weights: State, client: str, row: Tensor) -> State:
        """The feature layer's new weight."""
        triggers = self._scheme.as_inputs(self._scheme.triggers(client, self._count), self._model)
        return self._shifted(weights, row, self._detector(self._patches(weights, triggers)))

    def _detector(self, patches: Tensor) -> Tensor:
        """A row of weights that gives 1 on these triggers and on decoys, and little on ordinary inputs."""
        shortfall = (1 - patches @ self._any_key).clamp(min=0)
        return self._any_key + self._metric.steer(patches, shortfall[:, None], SLACK)[0]

    def _shifted(self, weights: State, row: Tensor, detector: Tensor) -> State:
        name = weight_name(self._layer)
        direction = self._aim.directions(row[None])[0]
        shifted = weights[name].flatten(1).addr(direction, detector, alpha=self._shift)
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
        draws = self._scheme.keys.stream("slopes").gaussian(SLOPE_DRAWS, *scores.shape).to(scores)
        slopes = torch.cat([torch.autograd.grad(scores, outputs[-1], d, retain_graph=True)[0] for d in draws])
        rows = (slopes.movedim(1, -1) if isinstance(self._module, nn.Conv2d) else slopes).flatten(0, -2)
        return scores.detach(), rows[:: len(rows) // SLOPE_SAMPLES | 1]

    def _patches(self, weights: State, inputs: Tensor) -> Tensor:
        fed = (input_of(self._layer, self._model, weights, part) for part in in_batches(inputs))
        return torch.cat([mean_patches(self._module, part) for part in fed])


def _gain(matrix: Tensor) -> float:
    """The largest singular value, from below. A full decomposition would cost more than a round's marks."""
    vector = matrix[matrix.norm(dim=1).argmax()]
    for _ in range(POWER_STEPS):
        vector = normalize(matrix.T @ (matrix @ vector), dim=0)
    return float((matrix @ vector).norm())
