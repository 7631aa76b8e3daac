"""Choosing the layers that carry the code and the triggers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import nn

from fedwitness.models.adapters import TOKENS, adapters_of, lora_layers, own_names
from fedwitness.models.discovery import Discovery, refusal
from fedwitness.models.layers import as_layers, weights_of
from fedwitness.models.running import probing
from fedwitness.models.watching import watching
from fedwitness.settings.watermark import WatermarkSettings
from fedwitness.watermark.layout import Layout, family_of, weight_name
from fedwitness.watermark.probes import has_variation

# An exact copy scores about the square root of its code's length, and the threshold is near 7.
MIN_CODE_WEIGHTS = 256
UNMARKED_NAMED = 5  # enough for a warning to show what kind of layer was left out


def as_told(found: Discovery, settings: WatermarkSettings) -> Discovery:
    """What may be assumed of an app's model, whose data and loss the server never sees.

    The triggers' edit is large, and quiet only on inputs like the anchors and within a classifier's margin.
    It ruins a regression, or a model of other inputs. So both must be confirmed, or a setting ask for it.
    """
    interface = found.interface
    knows_range = (
        has_variation(found.example)
        or "input_range" in settings.model_fields_set
        or bool(settings.anchors and not interface.takes_images)  # image files are scaled to `input_range`
    )
    is_asked = (
        settings.solver == "paper" or not settings.has_code or settings.common_mark or settings.feature_layer
    )
    if interface.classes:
        is_said = found.said_classifier or is_asked or settings.against_distillation
        interface = replace(interface, unknown_range=not knows_range, unconfirmed=not is_said)
    return replace(
        found,
        interface=interface,
        takes_triggers=bool(is_asked) or (found.said_classifier and knows_range),
    )


def find_layout(
    model: nn.Module,
    found: Discovery,
    trainable: Collection[str],
    *,
    head: str | None = None,
    feature_layer: str | None = None,
    carriers: Sequence[str] = (),
) -> Layout:
    """Mark what the federation trains. The keyword arguments override what is found."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise refusal(f"it is wrapped in {type(model).__name__}; give its .module instead")
    if isinstance(model, torch.jit.ScriptModule):
        raise refusal("it is TorchScript, whose layers cannot be watched; give the plain module instead")
    _check_base(model)
    every = as_layers(model, found.matrices, trainable)
    ran = [layer for layer, matrix in every.items() if matrix.tensor in found.rows]
    # What the example did not reach may be reached by other inputs, or in training.
    matrices = {
        n: m for n, m in every.items() if m.tensor in found.rows or m.tensor in trainable or m.adapter
    }
    if not ran:
        raise refusal("it runs no weight matrix")
    layers, known = tuple(matrices), [layer for layer in ran if matrices[layer].module is not None]
    layout = Layout(
        layers,
        (),
        (known or ran)[-1] if head is None else head,
        None,
        0,
        found.interface.classes,
        stored_as={layer: m.tensor for layer, m in matrices.items() if m.tensor != weight_name(layer)},
        transposed=tuple(layer for layer, m in matrices.items() if m.kind.transposed),
        tables=tuple(layer for layer, m in matrices.items() if m.kind.table),
        stacked=tuple(layer for layer, m in matrices.items() if m.kind.stacked),
        adapters={layer: m.adapter for layer, m in matrices.items() if m.adapter},
    )
    markable = [layer for layer in layers if layout.coded(layer) in trainable]
    for chosen, allowed in [(head, ran), *((name, markable) for name in (feature_layer, *carriers))]:
        if chosen is not None and chosen not in allowed:
            raise refusal(f'"{chosen}" is not among its usable layers: {", ".join(allowed)}')
    coded = tuple(layer for layer in markable if not carriers or layer in carriers)
    if (size := sum(model.get_parameter(layout.coded(layer)).numel() for layer in coded)) < MIN_CODE_WEIGHTS:
        raise refusal(
            f"its trained matrices hold {size} weights, and a verdict needs at least {MIN_CODE_WEIGHTS}"
        )
    # Every row of these gets a gradient of its own, so no part of their code is out of training's reach.
    exposed = {n for n in coded if layout.kind(n).exposed or matrices[n].kind.exposed}
    exposed |= {layer for layer in coded if matrices[layer].name in found.last}
    exposed |= {layer for layer in coded if layout.weight(layer) in found.interface.aliases.values()}
    downs = [layout.adapters[each].down for each in coded if each in layout.adapters]
    marked = {*map(layout.coded, coded), *downs}
    sizes = Counter({name: model.get_parameter(name).numel() for name in trainable})
    veils = {name.removesuffix(".weight"): name for name in downs if name in trainable}
    layout = replace(layout, carriers=coded)
    occasional, is_adapted = _occasional(layout, model, found.rows), layout.adapters or own_names(model)
    layout = replace(
        layout,
        stored_as=layout.stored_as | {veil: name for veil, name in veils.items() if veil == name},
        veils=tuple(veils),
        occasional=occasional,
        # Beside adapters all codes are white, so that a release needs no base model.
        white=tuple(n for n in coded if n not in layout.adapters) if is_adapted else occasional,
        exposed=tuple(layer for layer in coded if layer in exposed),
        marked_share=sum(sizes[name] for name in marked) / sizes.total(),
        unmarked=tuple(name for name, _ in sizes.most_common() if name not in marked)[:UNMARKED_NAMED],
    )
    if found.interface.classes and found.takes_triggers and not adapters_of(model):
        steady = [layer for layer in known if layer not in occasional]
        layout = _with_triggers(layout, model, found, steady, markable, feature_layer)
    if feature_layer not in (None, layout.feature_layer):
        raise refusal(f'the units of "{feature_layer}" are not the inputs of a classifier\'s head')
    return layout


def _check_base(model: nn.Module) -> None:
    """An adapter is traced against the weight that it changes, so that must be there as real numbers."""
    weights = weights_of(model)
    for name, (_, layer) in lora_layers(model).items():
        weight = weights.get(name, torch.empty(0, 0))
        # Packed values may be stored as floats too, but are then fewer than the layer's weights.
        is_short = weight.ndim == 2 and weight.numel() < layer.in_features * layer.out_features
        if is_short or not weight.is_floating_point():
            raise refusal(
                f"{name.rpartition('.')[0]} is quantised in a way that PEFT cannot undo, such as GPTQ. Give "
                "the wrapper the same adapters on the unquantised base. The clients can keep theirs"
            )


def _occasional(layout: Layout, model: nn.Module, rows: dict[str, int]) -> tuple[str, ...]:
    """The carriers on which the anchors' effect is no guide: idle ones, experts, and a few tokens' rows."""
    families = defaultdict(list)
    for layer in layout.carriers:
        families[family_of(layer), model.get_parameter(layout.coded(layer)).shape].append(layer)
    routed = set()
    for family in families.values():
        counts = [rows.get(layout.weight(layer), 0) for layer in family]
        if len(set(counts) - {0}) > 1 or 2 * counts.count(0) >= len(counts):
            routed.update(family)
    local = {layer for layer, adapter in layout.adapters.items() if adapter.local}
    return tuple(
        layer
        for layer in layout.carriers
        if layer in routed
        or layer in local
        or not rows.get(layout.coded(layer))
        or TOKENS in layout.coded(layer)
    )


def _with_triggers(
    layout: Layout,
    model: nn.Module,
    found: Discovery,
    steady: list[str],
    markable: list[str],
    wanted: str | None,
) -> Layout:
    """The feature layer is one of the two before the head, if its units are the head's inputs."""
    if layout.head not in steady:
        return layout
    before = [layer for layer in layout.layers[: layout.layers.index(layout.head)] if layer in steady]
    plain = [
        layer
        for layer in (*(before[-2:] if wanted is None else before), layout.head)
        if layer not in layout.stored_as and isinstance(model.get_submodule(layer), nn.Linear | nn.Conv2d)
    ]
    inputs = torch.full((2, *found.interface.inputs[0].shape), 0.5)
    with probing(model), watching(model, plain) as seen:
        found.interface.run(model, [inputs])
    tied = {*found.interface.aliases, *found.interface.aliases.values()}
    for layer in reversed(before) if layout.head in seen else ():
        if layer not in seen or layer not in markable or layout.weight(layer) in tied:
            continue
        # Triggers need a row for each input, which sequence-first and per-token layers do not have.
        by_input = len(seen[layer].input) == len(seen[layout.head].input) == len(inputs)
        module = model.get_submodule(layer)
        if wanted in (None, layer) and by_input and _can_feed(module, seen[layout.head].input[0].numel()):
            return replace(layout, feature_layer=layer, features=len(model.get_parameter(weight_name(layer))))
    return layout


def _can_feed(module: nn.Module, width: int) -> bool:
    if isinstance(module, nn.Conv2d):
        return module.groups == 1 and width % module.out_channels == 0
    return width == module.out_features
