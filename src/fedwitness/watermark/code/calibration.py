"""The work that all copies of one model share: each layer's metric, and how strong its code may be."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedwitness.tensors import State
from fedwitness.watermark.layout import patches, watching, weight_name
from fedwitness.watermark.metric import Metric
from fedwitness.watermark.scheme import Scheme

RANK, RIDGE = 64, 0.1
FEATURE_RANK, FEATURE_RIDGE = 128, 0.02
MAX_PATCHES = 2048
SENSITIVITY_ANCHORS = 64
# A code is at most this share of its layer's weights, however little the outputs would notice.
MAX_RELATIVE_AMPLITUDE = 0.5
# Stands in for the spread of the scores where the mark must not depend on the weights.
FIXED_SCORE_SPREAD = 2.0


@dataclass(frozen=True)
class Calibration:
    metrics: dict[str, Metric]
    amplitudes: dict[str, float]
    allowed_change: float  # in the class scores, as a root mean square
    samples: dict[str, Tensor]  # of each layer's inputs on the anchors, one a row


def centred(scores: Tensor) -> Tensor:
    return scores - scores.mean(1, keepdim=True)


def rms(tensor: Tensor) -> float:
    return float(tensor.detach().square().mean().sqrt())


def calibrate(
    scheme: Scheme, model: nn.Module, weights: State, anchors: Tensor, budget: float
) -> Calibration:
    """Share `budget`, the change in the anchors' scores relative to their spread, among the carriers.

    Where the head alone carries the code, the result is the same for all values of its weights. The
    coupling certificate needs that.
    """
    layout = scheme.layout
    samples = _sample_inputs(scheme, model, weights, anchors)
    metrics = {
        layer: Metric.fit(
            rows, *((FEATURE_RANK, FEATURE_RIDGE) if layer == layout.feature_layer else (RANK, RIDGE))
        )
        for layer, rows in samples.items()
    }
    leaves = {
        weight_name(layer): weights[weight_name(layer)].detach().requires_grad_() for layer in layout.carriers
    }
    with torch.enable_grad():
        scores = centred(
            functional_call(model, weights | leaves, anchors[:SENSITIVITY_ANCHORS], tie_weights=False)
        )
        # With random signs, one backward pass estimates the mean squared effect of a code in every layer.
        signs = scheme.keys.stream("sensitivity").gaussian(*scores.shape).sign().to(scores)
        gradients = torch.autograd.grad(scores, list(leaves.values()), signs, materialize_grads=True)

    head_only = layout.carriers == (layout.head,)
    allowed = budget * (FIXED_SCORE_SPREAD if head_only else rms(scores))
    amplitudes = {}
    for layer, gradient in zip(layout.carriers, gradients, strict=True):
        effect = float(metrics[layer].soften(gradient.flatten(1)).norm()) / math.sqrt(scores.numel())
        weight = weights[weight_name(layer)]
        ceiling = MAX_RELATIVE_AMPLITUDE * (weight[0].numel() ** -0.5 if head_only else rms(weight))
        share = allowed / math.sqrt(len(layout.carriers))
        amplitudes[layer] = min(ceiling, share / effect) if effect > 0 and share > 0 else ceiling
    return Calibration(metrics, amplitudes, allowed, samples)


@torch.no_grad()
def _sample_inputs(scheme: Scheme, model: nn.Module, weights: State, anchors: Tensor) -> dict[str, Tensor]:
    layout = scheme.layout
    layers = [layer for layer in layout.layers if layer in (*layout.carriers, layout.feature_layer)]
    samples: dict[str, list[Tensor]] = {layer: [] for layer in layers}
    batches = anchors.split(128)
    wanted = MAX_PATCHES // len(batches) + 1
    for batch in batches:
        with watching(model, layers) as seen:
            functional_call(model, weights, batch, tie_weights=False)
        for layer, call in seen.items():
            positions = call.output[0].numel() // len(weights[weight_name(layer)])
            few = call.input[: max(16, wanted // positions)]
            rows = patches(model.get_submodule(layer), few).flatten(0, 1)
            # An odd stride, so that the sample does not keep to one column of the map.
            samples[layer].append(rows[:: len(rows) // wanted | 1].clone())
    return {layer: torch.cat(rows) for layer, rows in samples.items()}
