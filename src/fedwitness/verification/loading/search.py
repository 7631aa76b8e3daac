"""Find the copies of the run's model among a file's tensors: by name, by position or by structure."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from fedwitness.tensors import State
from fedwitness.verification.loading.assembly import Copy, assemble
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.layers import COUNTER, Layer, dotted, layers_of, outline, value_distance
from fedwitness.verification.loading.pairing import Pairs, grouped, pair_layers, without_numbers
from fedwitness.verification.loading.tree import listed, natural_key

MAX_CANDIDATES = 32
_MOMENT_LEAF = re.compile(r"(^|\.)((max_)?exp_(avg|inf)\w*|momentum_buffer|square_avg|acc_delta|grad_avg)$")


def find_copies(tensors: State, blueprint: Blueprint, *, ordered: bool) -> list[Copy]:
    """Every attempt, whole or not. Tensors that a whole copy has used are not searched again."""
    tensors = {name: t for name, t in tensors.items() if t.numel() and not _MOMENT_LEAF.search(name)}
    copies = list(_by_name(layers_of(tensors), blueprint))
    used = {name for copy in copies if not copy.missing for name in copy.sources}
    rest = {name: tensor for name, tensor in tensors.items() if name not in used}
    for prefix, members in _subtrees(rest, blueprint):
        matrices = [name for name, tensor in members.items() if tensor.ndim > 1]
        if any(name.rpartition(".")[2] in blueprint.leaves for name in matrices):
            copies.append(_by_structure(prefix, members, blueprint, ordered))
        else:
            copies.append(
                _by_position(prefix, members, blueprint, ordered) or _by_values(prefix, members, blueprint)
            )
    return copies


def _by_name(layers: list[Layer], blueprint: Blueprint) -> Iterator[Copy]:
    """Names match once a prefix is cut off and the parts that the run's model never uses are dropped."""
    ours = {tuple(layer.name.split(".")) if layer.name else (): layer for layer in blueprint.layers}
    vocabulary = {part for parts in ours for part in parts}
    options: dict[str, dict[Layer, list[tuple[list[str], Layer]]]] = defaultdict(lambda: defaultdict(list))
    for layer in layers:
        parts = layer.name.split(".") if layer.name else []
        known: tuple[str, ...] = ()
        inserted: list[str] = []
        for start in range(len(parts), -1, -1):
            if start < len(parts) and parts[start] not in vocabulary:
                inserted = [parts[start], *inserted]
                continue
            known = (*parts[start : start + 1], *known)
            if known in ours and layer.tensors.keys() & ours[known].tensors.keys():
                options[".".join(parts[:start])][ours[known]].append((inserted, layer))
    for prefix in sorted(options, key=lambda prefix: -len(options[prefix]))[:MAX_CANDIDATES]:
        pairs: Pairs = {}
        wrappers = set()
        for layer, rivals in options[prefix].items():
            (inserted, nearest), *others = sorted(rivals, key=lambda rival: len(rival[0]))
            if not others or len(others[0][0]) > len(inserted):
                pairs[layer] = nearest
                wrappers.update(inserted)
        copy = assemble(prefix, pairs, blueprint)
        if wrappers:
            copy.notes.append(f"removed from within names: {listed(sorted(wrappers), 4)}")
        yield copy


def _subtrees(tensors: State, blueprint: Blueprint) -> list[tuple[str, State]]:
    """The innermost prefixes that hold enough matrices and kernels to be the model, or else the root."""
    needed = Counter(
        outline(tensor)
        for name, tensor in blueprint.required.items()
        if tensor.ndim > 1 and blueprint.twins.get(name, [name])[0] == name
    )
    held: dict[str, Counter[tuple[int, ...]]] = defaultdict(Counter)
    for name, tensor in tensors.items():
        if tensor.ndim > 1:
            while name:
                name = name.rpartition(".")[0]
                held[name][outline(tensor)] += 1
    enough = [prefix for prefix, counts in held.items() if counts >= needed]
    outer = {prefix.rpartition(".")[0] for prefix in enough if prefix}
    subtrees = []
    for prefix in [prefix for prefix in enough if prefix not in outer][:MAX_CANDIDATES] or [""]:
        members = {name: t for name, t in tensors.items() if not prefix or name.startswith(f"{prefix}.")}
        if 0 < len(members) <= 4 * len(blueprint.tensors) + 64:  # pairing takes quadratic time
            subtrees.append((prefix, members))
    return subtrees


def _by_structure(prefix: str, tensors: State, blueprint: Blueprint, ordered: bool) -> Copy:
    """The layers have other names, but their tensors are still called weight, bias and so on."""
    leaves = blueprint.leaves | {COUNTER}
    theirs = layers_of({name: t for name, t in tensors.items() if name.rpartition(".")[2] in leaves})
    ours = [layer for layer in blueprint.layers if not layer.is_batch_norm]
    if sum(layer.has_matrix for layer in theirs) < len(blueprint.matrices):
        ours = [layer for layer in ours if not _repeats_another(layer, blueprint)]
    pairs = pair_layers(ours, theirs, ordered=ordered)
    if sum(layer.has_matrix for layer in theirs) > len(blueprint.matrices) and not _any_alike(pairs):
        return assemble(prefix, {}, blueprint)  # a larger network can always spare layers of the right kinds
    norms = [layer for layer in blueprint.layers if layer.is_batch_norm]
    if sum(layer.is_batch_norm for layer in theirs) < len(norms):
        norms = [norm for norm in norms if not _gained_bias(blueprint.feeders.get(norm), pairs)]
    pairs |= pair_layers(norms, theirs, ordered=ordered)
    copy = assemble(prefix, pairs, blueprint)
    copy.notes.append("placed renamed layers by their shapes, values and order")
    open_kinds = {layer.kind for layer in (*ours, *norms) if layer not in pairs}
    spare = [layer for layer in theirs if layer.kind in open_kinds and layer not in pairs.values()]
    copy.undecided = [layer.name for layer in spare]
    if any(layer.is_batch_norm for layer in spare):  # an unplaced BatchNorm must not pass for a fused one
        unplaced = [dotted(norm.name, leaf) for norm in norms if norm not in pairs for leaf in norm.tensors]
        copy.missing = list(dict.fromkeys(copy.missing + unplaced))
    return copy


def _repeats_another(layer: Layer, blueprint: Blueprint) -> bool:
    names = [dotted(layer.name, leaf) for leaf in layer.tensors]
    return all(blueprint.twins.get(name, [name])[0] != name for name in names)


def _any_alike(pairs: Pairs) -> bool:
    return any(value_distance(ours, theirs) < math.inf for ours, theirs in pairs.items())


def _gained_bias(feeder: Layer | None, pairs: Pairs) -> bool:
    if feeder is None or feeder not in pairs or "bias" in feeder.tensors:
        return False
    return "bias" in pairs[feeder].tensors and bool(pairs[feeder].tensors["bias"].float().any())


def _by_position(prefix: str, tensors: State, blueprint: Blueprint, ordered: bool) -> Copy | None:
    """A list in state_dict order, as Flower saves it: with or without counters, fused or not."""
    commonest = max(grouped(tensors, without_numbers).values(), key=len)
    numbered = sorted(commonest, key=natural_key)
    for names in (numbered, list(tensors)) if ordered else (numbered,):
        for layout in (blueprint.tensors, blueprint.required, _fused_layout(blueprint)):
            if len(names) == len(layout) and all(
                outline(tensors[name]) == outline(ours) or tensors[name].numel() == ours.numel() == 1
                for name, ours in zip(names, layout.values(), strict=True)
            ):
                note = "placed unnamed arrays by their position"
                return _from_names(prefix, dict(zip(layout, names, strict=True)), tensors, blueprint, note)
    return None


def _fused_layout(blueprint: Blueprint) -> State:
    biases = {feeder: norm.tensors["running_mean"] for norm, feeder in blueprint.feeders.items()}
    return {
        dotted(layer.name, leaf): tensor
        for layer in blueprint.layers
        if layer not in blueprint.feeders
        for leaf, tensor in (layer.tensors | ({"bias": biases[layer]} if layer in biases else {})).items()
    }


def _by_values(prefix: str, tensors: State, blueprint: Blueprint) -> Copy:
    """Neither names nor order are left, so each tensor is paired alone."""
    ours = [Layer(name, {"": tensor}) for name, tensor in blueprint.required.items()]
    theirs = [Layer(name, {"": tensor}) for name, tensor in tensors.items()]
    pairs = pair_layers(ours, theirs, ordered=False)
    names = {layer.name: other.name for layer, other in pairs.items()} if _any_alike(pairs) else {}
    copy = _from_names(prefix, names, tensors, blueprint, "placed renamed tensors by their shapes and values")
    open_kinds = {layer.kind for layer in ours if layer.name not in names}
    copy.undecided = [
        layer.name for layer in theirs if layer.kind in open_kinds and layer.name not in copy.sources
    ]
    return copy


def _from_names(prefix: str, names: dict[str, str], tensors: State, blueprint: Blueprint, note: str) -> Copy:
    renamed = {
        layer.name: layer for layer in layers_of({ours: tensors[name] for ours, name in names.items()})
    }
    pairs = {layer: renamed[layer.name] for layer in blueprint.layers if layer.name in renamed}
    copy = assemble(prefix, pairs, blueprint)
    copy.sources = set(names.values())
    copy.notes.append(note)
    return copy
