"""Low-rank adapters (LoRA): take them out of a file's tensors, and find the weights that they modify."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.phrases import listed
from fedwitness.verification.loading.adapter_config import AdapterConfig
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.layers import Layer
from fedwitness.verification.loading.naming import MAX_CANDIDATES, match_names
from fedwitness.verification.loading.state import finite_part
from fedwitness.verification.loading.stored import Stored, Tensors

# PEFT's names, with or without the adapter's own, and those of loralib, diffusers and kohya's scripts.
_FACTOR = re.compile(
    r"(?:(?P<layer>.*)\.)?lora(?:_embedding)?[_.](?P<side>A|B|down|up)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.weight)?"
)
_OTHER_PART = re.compile(r"(^|\.)lora_(magnitude_vector|B|E)(\.|$)")  # DoRA's lengths, LoRA's bias, AdaLoRA
_WRAPPERS = re.compile(r"(?<![^.])(base_model\.model|base_layer|modules_to_save(\.[^.]+(?=\.))?)\.")
_REPLACED = re.compile(r"(^|\.)original_module\.")  # the untrained original of a layer that is trained whole


class LowRank(NamedTuple):
    """An adapter's change to a layer, `up @ down`, with a row for each output unit.

    The factors are float32 or float64. Multiply before rounding: their scales may be extreme, and cancel.
    """

    up: Tensor  # (outputs, rank), already times the adapter's scale
    down: Tensor  # (rank, inputs), of the same type; a convolution's inputs are flattened
    stored_up: Tensor  # without the scale, whose rounding would hide that a file is a copy bit for bit


class Factors(NamedTuple):
    """A `LowRank` as the file holds it: unread and unscaled."""

    up: Stored
    down: Stored
    layer: str  # the file's name for the layer, to which the adapter's configuration refers

    def fit(self, weight: Stored) -> bool:
        """Whether the factors' product has the weight's shape, or its transpose's."""
        if min(self.up.ndim, self.down.ndim) < 2 or not (self.up.size and self.down.size):
            return False
        rank = self.down.shape[0]
        shape = (self.up.shape[0], self.down.size // rank)
        flat = (weight.shape[0], weight.size // weight.shape[0])
        is_float = self.up.dtype.is_floating_point and self.down.dtype.is_floating_point
        return is_float and self.up.size == shape[0] * rank and shape in (flat, weight.shape[::-1])


@dataclass
class SavedAdapter:
    """One adapter's factors for all its layers."""

    prefix: str
    name: str
    factors: dict[str, Factors]  # by the blueprint's name for the weight
    notes: list[str] = field(default_factory=list)

    def read(self, config: AdapterConfig, blueprint: Blueprint) -> dict[str, LowRank]:
        """Each layer's change, by the template's names. Adapters are small, so all are read at once."""
        changes = {}
        for name, (up, down, layer) in self.factors.items():
            scale = config.scale(layer, rank=down.shape[0])
            stored_up, inner = up.values().flatten(1).clone(), down.values().flatten(1).clone()
            if stored_up.dtype != inner.dtype or not (stored_up * scale).isfinite().all():
                stored_up, inner = stored_up.double(), inner.double()
            factors = (
                finite_part(each, f"the adapter of {layer}") for each in (stored_up * scale, inner, stored_up)
            )
            changes[blueprint.own_names[name]] = LowRank(*factors)
        return changes


def take_adapters(tensors: Tensors, blueprint: Blueprint) -> tuple[Tensors, list[SavedAdapter], list[str]]:
    """The other tensors, with PEFT's wrappers out of their names; the adapters that fit; and notes."""
    if any("lora" in name and _FACTOR.fullmatch(name) for name in blueprint.own):
        return tensors, [], []  # the run's model holds its adapters as ordinary layers
    rest: Tensors = {}
    sides: dict[str, dict[str, Tensors]] = defaultdict(lambda: defaultdict(dict))
    ignored = []
    for name, tensor in tensors.items():
        plain = _WRAPPERS.sub("", name)
        if match := _FACTOR.fullmatch(plain):
            side = "up" if match["side"] in ("B", "up") else "down"
            sides[match["adapter"] or "default"][match["layer"] or ""][side] = tensor
        elif _OTHER_PART.search(plain):
            ignored.append(plain)
        elif not _REPLACED.search(plain):
            plain = name if name in blueprint.own else plain
            # Beside its base model, the layer that an adapter brings with it is the one in use.
            if plain != name or name not in rest:
                rest[plain] = tensor
    names = sorted(sides, key=lambda name: name != "default")[:MAX_CANDIDATES]
    adapters = [adapter for name in names for adapter in _placed(name, sides[name], blueprint)]
    used = {factors.layer for adapter in adapters for factors in adapter.factors.values()}
    notes = [f"did not apply these parts of an adapter: {listed(ignored, 4)}"] if ignored else []
    if unplaced := [layer for layers in sides.values() for layer in layers if layer not in used]:
        if not adapters and not any(tensor.ndim > 1 for tensor in rest.values()):
            raise InputError(
                f"it is an adapter for a different architecture: its layers ({listed(unplaced, 3)}) fit none "
                "of the run's model by name and shape."
            )
        notes.append(f"left out adapters that fit no layer of the run's model: {listed(unplaced, 4)}")
    return rest, adapters, notes


def targets(blueprint: Blueprint) -> dict[str, str]:
    """For each module that can take an adapter, the weight that it changes."""
    weights = {n.rpartition(".")[0]: n for n in blueprint.matrices if n.rpartition(".")[2] == "weight"}
    # PEFT puts the adapter of nn.MultiheadAttention's packed projection on the module itself.
    return {
        re.sub(r"(^|\.)in_proj$", "", layer) if _is_packed(name, blueprint) else layer: name
        for layer, name in weights.items()
    }


def _is_packed(name: str, blueprint: Blueprint) -> bool:
    return blueprint.own_names[name].endswith("in_proj_weight")


def _placed(name: str, layers: dict[str, Tensors], blueprint: Blueprint) -> list[SavedAdapter]:
    """One adapter for each prefix under which the layers' names match, such as a model's and its EMA's."""
    weights = targets(blueprint)
    ours = [Layer(layer, {"up": blueprint.required[weight]}) for layer, weight in weights.items()]
    theirs = [Layer(layer, factors) for layer, factors in layers.items() if len(factors) == 2]
    adapters: list[SavedAdapter] = []
    used: set[Layer] = set()
    for match in match_names(theirs, ours, blueprint):
        if used.isdisjoint(match.pairs.values()):
            found = {
                weights[a.name]: Factors(b.tensors["up"], b.tensors["down"], b.name)
                for a, b in match.pairs.items()
            }
            if fitting := {weight: f for weight, f in found.items() if f.fit(blueprint.required[weight])}:
                adapters.append(SavedAdapter(match.prefix, name, fitting))
                used.update(match.pairs.values())
    return adapters
