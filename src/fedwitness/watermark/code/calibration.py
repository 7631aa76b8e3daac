"""The work that all copies of one model share: each layer's metric, and how strong its code may be."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.nn.modules.batchnorm import _BatchNorm

from fedwitness.models.discovery import refusal
from fedwitness.models.interface import Batch
from fedwitness.models.kinds import DENSE
from fedwitness.models.outputs import has_class_logits, predictions_in
from fedwitness.models.products import quick_linears
from fedwitness.models.running import probing
from fedwitness.models.watching import in_batches, patches
from fedwitness.tensors import State
from fedwitness.watermark.code.gradients import Gradient, Tape
from fedwitness.watermark.layout import Layout, family_of
from fedwitness.watermark.metric import Metric, spread_out
from fedwitness.watermark.scheme import Scheme

# For the noise alone. An untrained classifier's scores hardly spread, and it has no accuracy to lose.
LEAST_SCORE_SPREAD = 1.0
# Rounding to bfloat16 adds white noise of about 0.4% of a code. Where a white code would be at most this many
# times as loud as the softened one, that adds under 1% to the code's effect.
MOST_SOFTENING = 32


@dataclass(frozen=True)
class Calibration:
    """Each layer's metric and amplitude, for all the copies of one model."""

    metrics: dict[str, Metric]
    amplitudes: dict[str, float]
    allowed_change: float  # in the outputs, as a root mean square
    features_fed: Tensor | None  # the feature layer's inputs on the anchors, one a row
    # For each way of running the model: how far white noise of deviation 1 on every trained weight moves the
    # outputs, and their spread.
    responses: Sequence[tuple[float, float]] = ()
    roundable: Collection[str] = ()  # the layers whose code is as faint if it is softened in bfloat16

    def sensitivity(self, is_classifier: bool) -> float:
        """The largest effect of that noise on the outputs, over their spread."""
        least = LEAST_SCORE_SPREAD if is_classifier else 0.0
        return max(
            (slope / max(spread, least) for slope, spread in self.responses if spread or least), default=0.0
        )


def centred(scores: Tensor) -> Tensor:
    """The scores less the mean of their row."""
    return scores - scores.mean(-1, keepdim=True)


def rms(tensor: Tensor) -> float:
    """The root mean square of the tensor's values."""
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
    slopes: dict[str, float] = {}  # the effects that white codes would have

    def rank_and_ridge(layer: str) -> tuple[int, float]:
        is_feature = layer == layout.feature_layer
        return (recipe.feature_rank, recipe.feature_ridge) if is_feature else (recipe.rank, recipe.ridge)

    def fit_to_gradient(layer: str, gradient: Gradient) -> None:
        # Each row is a weighted sum of the layer's inputs, whatever kind of layer it is.
        strongest, (rank, ridge) = gradient.strongest(recipe.samples), rank_and_ridge(layer)
        start = strongest.rows(partial(spread_out, count=min(rank, gradient.right.shape[1])))
        metrics[layer] = Metric.fit(strongest.condensed, rank, ridge, start=start)

    def note_effect(layer: str, gradient: Gradient) -> None:
        rows = gradient.condensed
        effects[layer], slopes[layer] = float(metrics[layer].soften(rows).norm()), float(rows.norm())

    with probing(model):
        samples = _sample_inputs(scheme, model, weights, anchors[0]) if interface.classes else {}
        metrics = {layer: Metric.plain(layout.carrier(layer, weights)) for layer in layout.changed}
        metrics |= {layer: Metric.fit(rows, *rank_and_ridge(layer)) for layer, rows in samples.items()}
        unsampled = [layer for layer in layout.carriers if not (layer in samples or layout.is_white(layer))]
        directions = _Pass("directions", unsampled, fit_to_gradient)
        sensitivity = _Pass("sensitivity", layout.changed, note_effect, trained)
        spread, slope = _differentiate(scheme, model, weights, few, directions, sensitivity)

    roundable = [layer for layer in effects if 0 < slopes[layer] <= MOST_SOFTENING * effects[layer]]
    for layer, guess in _guessed_effects(scheme, weights, slopes, spread).items():
        slope = math.sqrt(slope**2 + max(0.0, guess**2 - slopes.get(layer, 0.0) ** 2))
        effects[layer] = max(effects.get(layer, 0.0), guess)
    head_only = interface.classes and layout.only_head_is_coded
    budget *= 1 if interface.classes else recipe.share_without_margin
    spread = recipe.fixed_spread if head_only else spread
    allowed = budget * spread
    share, amplitudes = allowed / math.sqrt(len(layout.changed)), {}
    for layer in layout.changed:
        weight, effect = layout.carrier(layer, weights), effects.get(layer, 0.0)
        size = coded_size(layout, layer, weights) if effect > 0 and share > 0 else rms(weight)
        size = weight[0].numel() ** -0.5 if head_only else size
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
    fed = samples.get(layout.feature_layer or "")
    return Calibration(metrics, amplitudes, allowed, fed, responses, roundable)


def coded_size(layout: Layout, layer: str, weights: State) -> float:
    """The root mean square of the layer's coded values. For one that starts at zero, that of a fresh one."""
    weight, adapter = layout.carrier(layer, weights), layout.adapters.get(layer)
    starts_at_zero = layout.kind(layer).starts_at_zero and not (adapter and adapter.local and adapter.flipped)
    return weight[0].numel() ** -0.5 if starts_at_zero or not (size := rms(weight)) else size


def _guessed_effects(
    scheme: Scheme, weights: State, slopes: dict[str, float], spread: float
) -> dict[str, float]:
    """The effect of a white code in each carrier that the anchors reach seldom or never.

    Real inputs may use most the expert that the anchors use least. So, relative to its size, such a layer is
    taken to matter as much as its family does on average. Failing that, as much as the median carrier of its
    kind; and failing that, all carriers together are taken to make the outputs what they are.
    """
    layout = scheme.layout
    # A detector's later heads see only what its earlier ones found.
    unseen = [n for n in layout.carriers if n not in slopes or (scheme.interface.heads and not slopes[n])]
    if not (unsure := dict.fromkeys((*layout.occasional, *unseen))):
        return {}
    sizes = {layer: coded_size(layout, layer, weights) for layer in layout.carriers}
    families, kinds = defaultdict[str, list[float]](list), defaultdict[bool, list[float]](list)
    for layer, size in sizes.items():
        families[family_of(layer)].append(relative := slopes.get(layer, 0.0) * size)
        kinds[layout.kind(layer).narrow] += [relative] * (relative > 0)
    means = {family: math.hypot(*each) / math.sqrt(len(each)) for family, each in families.items()}
    medians = {kind: statistics.median(each) for kind, each in kinds.items() if each}
    guesses = {}
    for layer in unsure:
        is_local = layer in layout.adapters and layout.adapters[layer].local
        alone = spread / math.sqrt(len(sizes)) * (scheme.recipe.code.local_adapters if is_local else 1)
        guesses[layer] = (means[family_of(layer)] or medians.get(layout.kind(layer).narrow, alone)) / sizes[
            layer
        ]
    return guesses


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
    running = [f"{name}.running_{kind}" for name in norms for kind in ("mean", "var")]
    if weights.keys() & running and len(anchors[0]) >= recipe.training_batch:
        is_trained = any(tensor.any() for name, tensor in weights.items() if name.endswith(".running_mean"))
        allowance = recipe.in_training if is_trained else recipe.in_first_training
        # Without its statistics, BatchNorm uses the batch's even in evaluation mode.
        yield _Trial(weights | dict.fromkeys(running), batch, allowance)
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

    def note_effect(layer: str, gradient: Gradient) -> None:
        effects.append(amplitudes[layer] * float(metrics[layer].soften(gradient.condensed).norm()))

    with probing(model):
        sensitivity = _Pass("sensitivity", amplitudes, note_effect, trained)
        spread, slope = _differentiate(scheme, model, trial.weights, trial.batch, sensitivity)
    # A model that overflows on such inputs is not given them.
    is_usable = spread > 0 and math.isfinite(spread + slope)
    return (math.hypot(*effects) / spread, (slope, spread)) if is_usable else (0.0, (0.0, 0.0))


@dataclass(frozen=True)
class _Pass:
    """One backward pass, under the random signs of its `purpose`."""

    purpose: str
    layers: Collection[str]  # whose gradients `take` gets, with a row for each of the code's
    take: Callable[[str, Gradient], None]
    others: Collection[str] = ()  # further tensors, which count in the whole gradient


@torch.enable_grad()
def _differentiate(
    scheme: Scheme, model: nn.Module, weights: State, anchors: Batch, *passes: _Pass
) -> tuple[float, float]:
    """Run the model once, and then each of the `passes` back through it.

    Returns the outputs' spread, and the norm of the last pass's whole gradient. A gradient's norm estimates
    the root mean square effect of a code of amplitude 1 in that layer.
    """
    try:
        try:
            return _backpropagate(scheme, model, weights, anchors, passes)
        except RuntimeError as error:
            if "inplace operation" not in str(error):
                raise
            with allow_mutation_on_saved_tensors():  # it is slow, and only an overwritten cache needs it
                return _backpropagate(scheme, model, weights, anchors, passes)
    except torch.linalg.LinAlgError:
        raise
    except Exception as error:
        raise refusal(
            f"it fails on made-up inputs like the example, or on watermark.anchors: {error!r}"
        ) from error


def _backpropagate(
    scheme: Scheme, model: nn.Module, weights: State, anchors: Batch, passes: Sequence[_Pass]
) -> tuple[float, float]:
    layout, norms = scheme.layout, list[float]()
    layers = {layout.coded(layer): layer for each in passes for layer in each.layers}
    tape = Tape({name: weights[name] for name in (*layers, *(n for each in passes for n in each.others))})
    upright = {name for name, layer in layers.items() if layout.kind(layer) is DENSE}
    with tape.recording(model, upright):
        output = scheme.interface.run(model, anchors, weights | tape.leaves)
    # An output that a mask has ruled out does not move.
    found = [t.masked_fill(t.isneginf(), 0) if t.min().isneginf() else t for t in predictions_in(output)]
    are_scores = bool(scheme.interface.classes or has_class_logits(output))
    found = [centred(t) if are_scores and not at else t for at, t in enumerate(found)]
    parts = [t for t in found if t.requires_grad] or found[:1]
    spreads = [rms(t if are_scores and t is found[0] else t - t.mean()) or rms(t) for t in parts]

    def pass_on(to: _Pass, name: str, gradient: Gradient) -> None:
        if to is passes[-1]:
            norms.append(float(gradient.condensed.norm()))
        if (layer := layers.get(name)) is not None:
            is_whole = gradient.left is None
            to.take(
                layer, Gradient(layout.as_coded(layer, gradient.right).flatten(1)) if is_whole else gradient
            )

    for each in passes if parts and parts[0].requires_grad else ():
        # Each further output counts as much as the first, relative to its own spread.
        slopes = [
            scheme.keys.stream(each.purpose, *[at][:at]).gaussian(*part.shape).sign_().to(part)
            * ((spreads[0] / spread if spread else 1) / math.sqrt(part.numel() * len(parts)))
            for at, (part, spread) in enumerate(zip(parts, spreads, strict=True))
        ]
        if names := dict.fromkeys((*each.others, *map(layout.coded, each.layers))):
            # Given the slopes themselves, torch would take half a second to import SymPy.
            total = torch.stack(
                [(part * slope).sum() for part, slope in zip(parts, slopes, strict=True)]
            ).sum()
            tape.backward(total, names, partial(pass_on, each), again=each is not passes[-1])
    return spreads[0] if spreads else 0.0, math.hypot(*norms)


def _sample_inputs(scheme: Scheme, model: nn.Module, weights: State, anchors: Tensor) -> dict[str, Tensor]:
    """Samples of what a classifier's linear and convolutional layers are fed, one a row."""
    layout, recipe = scheme.layout, scheme.recipe.code
    layers = [
        layer
        for layer in layout.layers
        if layer in (*layout.carriers, layout.feature_layer)
        and (layer == layout.feature_layer or not layout.is_white(layer))
        and layer not in layout.stored_as
        and isinstance(model.get_submodule(layer), nn.Linear | nn.Conv2d)
    ]
    samples = defaultdict[str, dict[int, Tensor]](dict)
    batches = in_batches(anchors, math.ceil(len(anchors) / recipe.forward_parts))
    wanted = recipe.samples // len(batches) + 1

    def keep(layer: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if not output.numel():  # an expert that was given no rows
            return
        positions = max(1, output[0].numel() // len(weights[layout.weight(layer)]))
        fed = torch.atleast_2d(inputs[0])
        # Anchors come in a cycle of kinds, so each batch gives others of them.
        stride = len(fed) // max(math.ceil(recipe.least_sampled / len(batches)), wanted // positions) | 1
        rows = patches(module, fed[number % min(stride, len(fed)) :: stride]).flatten(0, 1)
        # An odd stride, so that the sample does not keep to one column of the map.
        samples[layer][number] = rows[:: len(rows) // wanted | 1].clone()

    with torch.no_grad(), quick_linears(model), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(model.get_submodule(layer).register_forward_hook(partial(keep, layer)))
        for number in range(len(batches)):
            scheme.interface.run(model, [batches[number]], weights)
    return {layer: torch.cat([*rows.values()]) for layer, rows in samples.items()}
