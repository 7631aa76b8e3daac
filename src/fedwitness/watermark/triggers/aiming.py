"""Which way the feature layer's outputs must move to decode to a row, and how far."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedwitness.models.watching import input_of, watching
from fedwitness.tensors import State
from fedwitness.watermark.code.calibration import rms
from fedwitness.watermark.metric import Metric
from fedwitness.watermark.scheme import Scheme
from fedwitness.watermark.triggers.decoder import pooled


class Aim:
    """Aims shifts at the units that pass them on to the head. A ReLU passes on nothing below zero."""

    def __init__(
        self, scheme: Scheme, model: nn.Module, weights: State, decoys: Tensor, quiet: Metric
    ) -> None:
        """`quiet` holds the directions in which the layer's outputs move ordinary inputs' scores."""
        layout, recipe = scheme.layout, scheme.recipe.triggers
        assert layout.feature_layer is not None
        self._scheme, self._model, self._weights, self._quiet = scheme, model, weights, quiet
        self._module, self._probes = model.get_submodule(layout.feature_layer), decoys[: recipe.probes]
        with watching(model, [layout.feature_layer]) as seen:
            unshifted = self._features()
        self._typical = rms(seen[layout.feature_layer].output)
        half = (
            scheme.keys.stream("leverage").gaussian(recipe.probes // 2, layout.features).sign().to(unshifted)
        )
        signs = torch.cat([half, -half])
        moved = signs * (self._features_after(recipe.push * self._typical * signs) - unshifted)
        leverage = torch.stack([(moved * (signs == sign)).sum(0) for sign in (1, -1)]).clamp(min=0)
        leverage = (leverage / (rms(leverage) + 1e-30)).clamp(recipe.least_leverage, recipe.most_leverage)
        self._upward, self._downward = leverage.sqrt()

    def directions(self, rows: Tensor) -> Tensor:
        """Unit shifts that decode to `rows`, and are far quieter than those on ordinary inputs."""
        rows = rows.to(self._upward)
        return normalize(self._quiet.soften(rows * torch.where(rows > 0, self._upward, self._downward)))

    def least_shift(self) -> float:
        """The least shift that decodes each probe to a row of its own, found by bisection."""
        recipe = self._scheme.recipe.triggers
        rows = self._scheme.decoder(recipe.probes).to(self._upward)
        directions, unit = self.directions(rows[: recipe.probes]), self._typical * rows.shape[1] ** 0.5
        low, high = unit * recipe.search[0], unit * recipe.search[1]
        for _ in range(recipe.search_steps):
            middle = (low * high) ** 0.5
            decoded = (self._features_after(middle * directions) @ rows.T).argmax(1)
            low, high = (low, middle) if decoded.tolist() == list(range(recipe.probes)) else (middle, high)
        return high

    def _features(self) -> Tensor:
        layout = self._scheme.layout
        return pooled(input_of(layout.head, self._model, self._weights, self._probes), layout.features)

    def _features_after(self, shifts: Tensor) -> Tensor:
        """The head's inputs once each probe's row of `shifts` is added to the layer's output everywhere."""

        def shift(module: nn.Module, _: object, output: Tensor) -> Tensor:
            positions = (1,) * (output.ndim - 2)
            shape = (-1, *positions) if isinstance(module, nn.Conv2d) else (*positions, -1)
            return output + shifts.reshape(len(shifts), *shape)

        with self._module.register_forward_hook(shift):
            return self._features()
