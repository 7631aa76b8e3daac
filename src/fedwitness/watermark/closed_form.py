"""DUW's injection, solved in closed form: a client costs one forward pass."""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedwitness.tensors import State
from fedwitness.watermark.calibration import Calibration, centred, rms
from fedwitness.watermark.decoder import pooled
from fedwitness.watermark.layout import input_of, mean_patches, watching, weight_name
from fedwitness.watermark.scheme import Scheme

SLACK = 0.1
DECOYS = 24
# Triggers with any other key lean towards this copy's row too, so they cannot decode to their own by luck.
DECOY_SHIFT = 0.7
SHIFT_MARGIN = 1.5
# Accusations rest on the code, so where the triggers would cost more than this they give way.
TRIGGER_ALLOWANCE = 3.0


class ClosedFormSolver:
    """Shifts the feature layer's outputs along the client's decoder row, on its triggers only."""

    def __init__(
        self, scheme: Scheme, model: nn.Module, weights: State, calibration: Calibration, anchors: Tensor
    ) -> None:
        assert scheme.layout.feature_layer is not None
        self._scheme, self._model = scheme, model
        self._layer = scheme.layout.feature_layer
        self._module = model.get_submodule(self._layer)
        self._metric = calibration.metrics[self._layer]
        decoys = scheme.as_inputs(scheme.assorted_triggers("decoy", DECOYS), model)
        self._decoy_patches = self._patches(weights, decoys)
        self._shift = SHIFT_MARGIN * self._least_shift(weights, decoys)
        trial = self.solve(weights, decoys[:1], scheme.decoder(1)[0])
        before, after = (
            functional_call(model, state, anchors[:64], tie_weights=False) for state in (weights, weights | trial)
        )
        change = rms(centred(after - before))
        if change > TRIGGER_ALLOWANCE * calibration.allowed_change:
            self._shift *= TRIGGER_ALLOWANCE * calibration.allowed_change / change

    def solve(self, weights: State, triggers: Tensor, row: Tensor) -> State:
        """The feature layer's new weight."""
        inputs = torch.cat([self._patches(weights, triggers), self._decoy_patches])
        wanted = inputs.new_full((len(inputs), 1), self._shift)
        wanted[len(triggers) :] *= DECOY_SHIFT
        detector = self._metric.steer(inputs, wanted, SLACK)[0]
        weight = weights[weight_name(self._layer)]
        return {weight_name(self._layer): weight.flatten(1).addr(row.to(weight), detector).view(weight.shape)}

    def _patches(self, weights: State, inputs: Tensor) -> Tensor:
        return mean_patches(self._module, input_of(self._layer, self._model, weights, inputs))

    def _least_shift(self, weights: State, decoys: Tensor) -> float:
        """The least shift, to within a fifth, that decodes each decoy to a row of its own."""
        layout = self._scheme.layout
        rows = self._scheme.decoder(DECOYS).to(decoys)
        with watching(self._model, [self._layer]) as seen:
            input_of(layout.head, self._model, weights, decoys)
        unit = rms(seen[self._layer].output) * layout.features**0.5
        directions = rows[:DECOYS, :, None, None] if isinstance(self._module, nn.Conv2d) else rows[:DECOYS]
        if seen[self._layer].output.ndim == 3:
            directions = directions[:, None]

        def decodes(shift: float) -> bool:
            with self._module.register_forward_hook(lambda _, __, output: output + shift * directions):
                features = pooled(input_of(layout.head, self._model, weights, decoys), layout.features)
            return (features @ rows.T).argmax(1).tolist() == list(range(DECOYS))

        low, high = unit / 8, unit * 32
        for _ in range(5):
            middle = (low * high) ** 0.5
            low, high = (low, middle) if decodes(middle) else (middle, high)
        return high
