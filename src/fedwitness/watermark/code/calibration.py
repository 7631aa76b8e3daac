"""The work that all copies of one model share: each layer's metric, and how strong its code may be."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedwitness.models.discovery import refusal
from fedwitness.models.interface import Batch
from fedwitness.models.outputs import has_class_logits, predictions_in
from fedwitness.models.running import probing
from fedwitness.models.watching import in_batches, patches, watching
from fedwitness.tensors import State
from fedwitness.watermark.metric import Metric
from fedwitness.watermark.scheme import Scheme

# For the noise alone. An untrained classifier's scores hardly spread, and it has no accuracy to lose.
LEAST_SCORE_SPREAD = 1.0


@dataclass(frozen=True)
class Calibration:
    metrics: dict[str, Metric]
    amplitudes: dict[str, float]
    allowed_change: float  # in the outputs, as a root mean square
    features_fed: Tensor | None  # the feature layer's inputs on the anchors, one a row
    # For each way of running the model: how far white noise of deviation 1 on every trained weight moves the
    # outputs, and their spread.
    responses: Sequence[tuple[float, float]] = ()

    def sensitivity(self, is_classifier: bool) -> float:
        """The largest effect of that noise on the outputs, over their spread."""
        least = LEAST_SCORE_SPREAD if is_classifier else 0.0
        return max(
            (slope / max(spread, least) for slope, spread in self.responses if spread or least), default=0.0
        )


def centred(scores: Tensor) -> Tensor:
    return scores - scores.mean(-1, keepdim=True)


def rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach())) / math.sqrt(tensor.numel())


def calibrate(
    scheme: Scheme,
    model: nn.Module,
    weights: State,
    anchors: Batch,
    budget: float,
    trained: Collection[str] = (),
) -> Calibration:
    """Share `budget`, the change in the anchors' outputs relative to their spread, among the carriers.

    Where a classifier's head alone carries the code, the result is the same for all values of its weights.
    The coupling certificate needs that. `trained` names further tensors that count in the sensitivity.
    """
    layout, interface, recipe = scheme.layout, scheme.interface, scheme.recipe.code
    few = (
        [t[: max(2, len(t) // recipe.gradient_parts)] for t in anchors]
        if interface.affordable != 0
        else anchors
    )
    effects: dict[str, float] = {}

    def fit(layer: str, rows: Tensor) -> Metric:
        if layer == layout.feature_layer:
            return Metric.fit(rows, recipe.feature_rank, recipe.feature_ridge)
        return Metric.fit(rows, recipe.rank, recipe.ridge)

    def fit_to_gradient(layer: str, gradient: Tensor) -> None:
        # Each row is a weighted sum of the layer's inputs, whatever kind of layer it is.
        metrics[layer] = fit(layer, gradient[gradient.norm(dim=1).argsort(descending=True)[: recipe.samples]])

    def note_effect(layer: str, gradient: Tensor) -> None:
        effects[layer] = float(metrics[layer].soften(gradient).norm())

    with probing(model):
        samples = _sample_inputs(scheme, model, weights, anchors[0]) if interface.classes else {}
        metrics = {layer: fit(layer, rows) for layer, rows in samples.items()}
        # An adapter has only a few inputs, and ordinary data excites them all.
        metrics |= {n: Metric.plain(layout.carrier(n, weights)) for n in (*layout.adapters, *layout.veils)}
        differentiate = partial(_differentiate, scheme, model, weights, few)
        if unsampled := [layer for layer in layout.carriers if layer not in metrics]:
            differentiate(unsampled, "directions", fit_to_gradient)
        spread, slope = differentiate(layout.changed, "sensitivity", note_effect, trained)

    head_only = interface.classes and layout.carriers == (layout.head,)
    budget *= 1 if interface.classes else recipe.share_without_margin
    spread = recipe.fixed_spread if head_only else spread
    allowed = budget * spread
    share, amplitudes = allowed / math.sqrt(len(layout.changed)), {}
    for layer in layout.changed:
        weight, effect = layout.carrier(layer, weights), effects.get(layer, 0.0)
        # A layer that starts at zero, as an adapter does, is measured against the size of a fresh one.
        starts_empty = effect > 0 and share > 0 and (layer in layout.adapters or not weight.any())
        size = weight[0].numel() ** -0.5 if head_only or starts_empty else rms(weight)
        ceiling = (recipe.most_veil if layer in layout.veils else recipe.most_amplitude) * size
        amplitudes[layer] = min(ceiling, share / effect) if effect > 0 and share > 0 else ceiling
    excess, responses = 1.0, [(slope, spread)]
    for trial in () if head_only else _trials(scheme, model, weights, few):
        change, response = _change_in(trial, scheme, model, metrics, amplitudes, trained)
        excess = max(excess, change / (trial.allowance * budget))
        responses.append(response)
    for layer in layout.changed:
        amplitudes[layer] /= excess
        if dtype := interface.narrow.get(layout.coded(layer)):  # a fainter code would be rounded away
            least = torch.finfo(getattr(torch, dtype)).eps * rms(layout.carrier(layer, weights))
            amplitudes[layer] = max(amplitudes[layer], least)
    return Calibration(metrics, amplitudes, allowed, samples.get(layout.feature_layer or ""), responses)


@dataclass(frozen=True)
class _Trial:
    """Another way in which clients may run the model, where the code must stay faint too."""

    weights: dict[str, Any]
    batch: Batch
    allowance: float  # as a multiple of the budget


def _trials(scheme: Scheme, model: nn.Module, weights: State, anchors: Batch) -> Iterator[_Trial]:
    """The trials that apply: BatchNorm by the batch, and inputs of other ranges if nobody gave one."""
    interface, recipe = scheme.interface, scheme.recipe.code
    batch = anchors if interface.affordable == 0 else [each[: recipe.training_batch] for each in anchors]
    norms = [name for name, module in model.named_modules() if isinstance(module, _BatchNorm)]
    statistics = [f"{name}.running_{kind}" for name in norms for kind in ("mean", "var")]
    if weights.keys() & statistics and len(anchors[0]) >= recipe.training_batch:
        is_trained = any(tensor.any() for name, tensor in weights.items() if name.endswith(".running_mean"))
        allowance = recipe.in_training if is_trained else recipe.in_first_training
        # Without its statistics, BatchNorm uses the batch's even in evaluation mode.
        yield _Trial(weights | dict.fromkeys(statistics), batch, allowance)
    if interface.unknown_range:
        with probing(model):
            scores = interface.run(model, batch, weights)
        if rms(scores - scores.mean(0)) < recipe.flat_scores:
            yield _Trial(weights, [recipe.far_scale * batch[0]], recipe.far_allowance)
        if not interface.takes_images:  # tables and signals are more often standardised than in [0, 1]
            yield _Trial(weights, [(batch[0] - batch[0].mean()) / batch[0].std()], recipe.far_allowance)


def _change_in(
    trial: _Trial,
    scheme: Scheme,
    model: nn.Module,
    metrics: dict[str, Metric],
    amplitudes: dict[str, float],
    trained: Collection[str],
) -> tuple[float, tuple[float, float]]:
    """The code's effect in that trial over the outputs' spread, and its entry of `Calibration.responses`."""
    effects = []

    def note_effect(layer: str, gradient: Tensor) -> None:
        effects.append(amplitudes[layer] * float(metrics[layer].soften(gradient).norm()))

    with probing(model):
        spread, slope = _differentiate(
            scheme, model, trial.weights, trial.batch, amplitudes, "sensitivity", note_effect, trained
        )
    # A model that overflows on such inputs is not given them.
    is_usable = spread > 0 and math.isfinite(spread + slope)
    return (math.hypot(*effects) / spread, (slope, spread)) if is_usable else (0.0, (0.0, 0.0))


@torch.enable_grad()
def _differentiate(
    scheme: Scheme,
    model: nn.Module,
    weights: State,
    anchors: Batch,
    layers: Collection[str],
    purpose: str,
    take: Callable[[str, Tensor], None],
    others: Collection[str] = (),
) -> tuple[float, float]:
    """Give `take` each layer's gradient of the outputs under random signs.

    Returns the outputs' spread, and the norm of the whole gradient, that of the tensors `others` included.
    A gradient's norm then estimates the root mean square effect of a code of amplitude 1 in that layer.
    Each is let go once it is taken, since together they are as large as the model.
    """
    layout, leaves, norms = scheme.layout, {}, []

    def pass_on(layer: str | None, leaf: Tensor) -> None:
        assert leaf.grad is not None
        gradient, leaf.grad = leaf.grad.to_dense(), None
        with torch.no_grad():
            norms.append(float(gradient.norm()))
            if layer is not None:
                take(layer, layout.as_coded(layer, gradient).flatten(1))

    for name, layer in (dict.fromkeys(others) | {layout.coded(each): each for each in layers}).items():
        leaf = leaves[name] = weights[name].detach().requires_grad_()
        leaf.register_post_accumulate_grad_hook(partial(pass_on, layer))
    try:
        output = scheme.interface.run(model, anchors, weights | leaves)
    except Exception as error:
        raise refusal(
            f"it fails on made-up inputs like the example, or on watermark.anchors: {error}"
        ) from error
    are_scores = scheme.interface.classes or has_class_logits(output)
    parts = [centred(t) if are_scores else t for t in predictions_in(output) if t.requires_grad]
    if not parts:
        return 0.0, 0.0
    spreads = [rms(t if are_scores else t - t.mean()) or rms(t) for t in parts]
    # Each further output counts as much as the first, relative to its own spread.
    slopes = [
        scheme.keys.stream(purpose, *[at][:at]).gaussian(*part.shape).sign_().to(part)
        * ((spreads[0] / spread if spread else 1) / math.sqrt(part.numel() * len(parts)))
        for at, (part, spread) in enumerate(zip(parts, spreads, strict=True))
    ]
    torch.autograd.backward(parts, slopes, inputs=list(leaves.values()))
    return spreads[0], math.hypot(*norms)


def _sample_inputs(scheme: Scheme, model: nn.Module, weights: State, anchors: Tensor) -> dict[str, Tensor]:
    """Samples of what a classifier's linear and convolutional layers are fed, one a row."""
    layout, recipe = scheme.layout, scheme.recipe.code
    layers = [
        layer
        for layer in layout.layers
        if layer in (*layout.carriers, layout.feature_layer)
        and layer not in layout.stored_as
        and isinstance(model.get_submodule(layer), nn.Linear | nn.Conv2d)
    ]
    samples: dict[str, list[Tensor]] = {}
    batches = in_batches(anchors, math.ceil(len(anchors) / recipe.forward_parts))
    wanted = recipe.samples // len(batches) + 1
    for number, batch in enumerate(batches):
        with watching(model, layers) as seen:
            scheme.interface.run(model, [batch], weights)
        for layer, call in seen.items():
            positions = max(1, call.output[0].numel() // len(weights[layout.weight(layer)]))
            fed = torch.atleast_2d(call.input)
            # Anchors come in a cycle of kinds, so each batch gives others of them.
            stride = len(fed) // max(math.ceil(recipe.least_sampled / len(batches)), wanted // positions) | 1
            few = fed[number % min(stride, len(fed)) :: stride]
            rows = patches(model.get_submodule(layer), few).flatten(0, 1)
            # An odd stride, so that the sample does not keep to one column of the map.
            samples.setdefault(layer, []).append(rows[:: len(rows) // wanted | 1].clone())
    return {layer: torch.cat(rows) for layer, rows in samples.items()}
