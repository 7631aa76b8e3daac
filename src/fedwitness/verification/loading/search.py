"""Find the copies of the run's model among a file's tensors: by name, by position or by structure."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from fedwitness.phrases import listed
from fedwitness.verification.loading.assembly import Assembly, assemble
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.encodings import plain_weights
from fedwitness.verification.loading.layers import (
    COUNTER,
    Layer,
    alone,
    dotted,
    is_matrix,
    layers_of,
    outline,
    value_distance,
)
from fedwitness.verification.loading.naming import MAX_CANDIDATES, match_names
from fedwitness.verification.loading.pairing import Pairs, grouped, pair_layers, without_numbers
from fedwitness.verification.loading.stored import Tensors
from fedwitness.verification.loading.tree import natural_key

_MOMENT_LEAF = re.compile(r"(^|\.)((max_)?exp_(avg|inf)\w*|momentum_buffer|square_avg|acc_delta|grad_avg)$")
_STATISTICS = ("running_mean", "running_var")
# Pairing takes quadratic time. This leaves room for a scale, a zero point and a mask beside every tensor,
# and for a new head and an exporter's constants beside a small model.
_PAIRED_PER_TENSOR, _PAIRED_BESIDES = 4, 64
_NEARLY_ALL = 0.75  # of the matrices: a new head or stem leaves more, and unrelated networks share fewer


class Search:
    """Finds the whole and partial copies of the run's model among a file's tensors."""

    def __init__(self, tensors: Tensors, blueprint: Blueprint, *, ordered: bool) -> None:
        self._blueprint, self._ordered = blueprint, ordered
        self._tensors = {name: t for name, t in tensors.items() if t.size and not _MOMENT_LEAF.search(name)}
        self._most_to_pair = _PAIRED_PER_TENSOR * len(blueprint.tensors) + _PAIRED_BESIDES
        self.found: list[Assembly] = []  # the copies, whole or in part, no two from the same tensors
        self.doubtful: list[Assembly] = []  # attempts that may as well be of another architecture
        for assembly in sorted(self._by_name(), key=lambda assembly: assembly.size, reverse=True):
            if not any(assembly.sources & other.sources for other in self.found):
                self._judge(assembly)
        for named in [assembly for assembly in self.found if assembly.missing]:
            if named in self.found:
                whole = self._completed(named)
                self.found[self.found.index(named)] = whole
                self.found = [p for p in self.found if p is whole or not p.sources <= whole.sources]
        for prefix, members in self._subtrees(self._unused()):
            self._judge(self._without_names(prefix, members))

    def _unused(self, but_by: Assembly | None = None) -> Tensors:
        """The tensors that no copy has taken, but for `but_by` and parts that may be the rest of it."""
        rivals = (
            assembly
            for assembly in self.found
            if not but_by or (assembly is not but_by and assembly.tensors.keys() & but_by.tensors.keys())
        )
        used = {name for assembly in rivals for name in assembly.sources}
        return {name: tensor for name, tensor in self._tensors.items() if name not in used}

    def _judge(self, assembly: Assembly) -> None:
        (self.found if self._is_ours(assembly) else self.doubtful).append(assembly)

    def _is_ours(self, assembly: Assembly) -> bool:
        """Whether this is a part of the run's model, and not a chance fit. Values are read last of all."""
        placed, same_shape, _ = assembly.size
        wanted = len(self._blueprint.matrices)
        if not placed:
            return not assembly.missing
        in_file = sum(is_matrix(name, tensor) for name, tensor in self._tensors.items())
        return (
            2 * same_shape > wanted
            or same_shape == in_file > 1
            or (placed >= _NEARLY_ALL * wanted and self._blueprint.input_weight not in assembly.left_out)
            or assembly.resembles_ours()
        )

    def _by_name(self) -> Iterator[Assembly]:
        for match in match_names(layers_of(self._tensors), self._blueprint.layers, self._blueprint):
            assembly = assemble(match.prefix, match.pairs, self._blueprint)
            if match.wrappers:
                assembly.notes.append(f"removed from within names: {listed(match.wrappers, 4)}")
            yield assembly

    def _completed(self, named: Assembly) -> Assembly:
        """A copy whose names placed only a part of it, with what structure can add."""
        free = self._unused(but_by=named)
        prefix, members = named.prefix, _under(named.prefix, free)
        lacks_matrices = len(named.matrices) < len(self._blueprint.matrices)
        if lacks_matrices and not any(t.ndim > 1 for name, t in members.items() if name not in named.sources):
            members = free  # the rest may lie beside the prefix, as a head does beside `backbone.`
        if len(members) > self._most_to_pair:
            return named
        # Adding or removing a numbered block renumbers the later ones, so their names prove nothing.
        paired = {layer.name for layer in named.pairs.values()}
        open_names = [layer.name for layer in self._blueprint.layers if layer not in named.pairs]
        spare_names = [layer.name for layer in layers_of(members) if layer.name not in paired]
        unsure = set(map(without_numbers, open_names + spare_names))
        sure = {
            ours: theirs
            for ours, theirs in named.pairs.items()
            if not {without_numbers(ours.name), without_numbers(theirs.name)} & unsure
        }
        assembly = self._by_structure(prefix, members, sure)
        if _names_of(assembly.pairs) == _names_of(named.pairs) or assembly.size[:2] < named.size[:2]:
            return named
        while prefix and not all(name.startswith(f"{prefix}.") for name in assembly.sources):
            prefix = prefix.rpartition(".")[0]
        assembly.prefix = prefix
        return assembly

    def _subtrees(self, tensors: Tensors) -> Iterator[tuple[str, Tensors]]:
        """The innermost prefixes that hold enough matrices and kernels to be the model, or else the root."""
        blueprint = self._blueprint
        held: dict[str, Counter[tuple[int, ...]]] = defaultdict(Counter)
        for name, tensor in tensors.items():
            while name and tensor.ndim > 1:
                name = name.rpartition(".")[0]
                held[name][outline(tensor)] += 1
        if not held:
            return
        needed = Counter(
            outline(blueprint.required[name]) for name in blueprint.matrices if not blueprint.is_repeat(name)
        )
        prefixes = _innermost([prefix for prefix, counts in held.items() if counts >= needed])
        if prefixes in ([], [""]):  # there may be several copies, each of which lacks a little
            most = _innermost(
                [p for p, counts in held.items() if 2 * (counts & needed).total() > needed.total()]
            )
            prefixes = most if len(most) > 1 else [""]
        for prefix in prefixes[:MAX_CANDIDATES]:
            if len(members := _under(prefix, tensors)) <= self._most_to_pair:
                yield prefix, members

    def _without_names(self, prefix: str, tensors: Tensors) -> Assembly:
        leaves = self._blueprint.leaves
        if any(name.rpartition(".")[2] in leaves for name, tensor in tensors.items() if tensor.ndim > 1):
            return self._by_structure(prefix, tensors, {})
        return self._by_position(prefix, tensors) or self._by_values(prefix, tensors)

    def _by_structure(self, prefix: str, tensors: Tensors, sure: Pairs) -> Assembly:
        """Place layers that have other names, but whose tensors are still called weight, bias and so on."""
        blueprint, leaves = self._blueprint, self._blueprint.leaves | {COUNTER}
        taken = {layer.name for layer in sure.values()}
        theirs = layers_of({name: t for name, t in tensors.items() if name.rpartition(".")[2] in leaves})
        theirs = [layer for layer in theirs if layer.name not in taken]
        ours = [layer for layer in blueprint.layers if not layer.is_batch_norm and layer not in sure]
        if _count_matrices(theirs) < _count_matrices(ours):
            ours = [layer for layer in ours if not _repeats_another(layer, blueprint)]
        pairs = pair_layers(ours, theirs, ordered=self._ordered)
        if _count_matrices(theirs) > _count_matrices(
            ours
        ):  # a larger network has layers of every kind to spare
            if not (sure or _any_alike(pairs)):
                return Assembly(prefix, blueprint)
            if len(resized := [a for a, b in pairs.items() if a.has_matrix and a.shapes != b.shapes]) == 1:
                del pairs[resized[0]]  # one layer of a new head; pruning would have changed two
        pairs = sure | pairs
        norms = [layer for layer in blueprint.layers if layer.is_batch_norm and layer not in sure]
        if sum(layer.is_batch_norm for layer in theirs) < len(norms):
            norms = [norm for norm in norms if not _gained_bias(blueprint.feeders.get(norm), pairs)]
        pairs |= pair_layers(norms, theirs, ordered=self._ordered)
        open_kinds = {layer.kind for layer in (*ours, *norms) if layer not in pairs}
        paired = set(pairs.values())
        spare = [layer for layer in theirs if layer.kind in open_kinds and layer not in paired]
        # A BatchNorm that could not be placed must not pass for a fused one.
        may_be_fused = not any(layer.is_batch_norm for layer in spare)
        assembly = assemble(prefix, pairs, blueprint, may_be_fused=may_be_fused)
        assembly.notes.append("placed renamed layers by their shapes, values and order")
        assembly.undecided = [layer.name for layer in spare]
        return assembly

    def _by_position(self, prefix: str, tensors: Tensors) -> Assembly | None:
        """Place a list in the state_dict's order, as Flower saves it, or the parameters', as an EMA is."""
        commonest = max(grouped(tensors, without_numbers).values(), key=len)
        numbered = sorted(commonest, key=natural_key)
        for names in (numbered, list(tensors)) if self._ordered else (numbered,):
            for layout in _layouts(self._blueprint):
                if len(names) == len(layout) and all(
                    outline(tensors[name]) == outline(ours) or tensors[name].size == ours.size == 1
                    for name, ours in zip(names, layout.values(), strict=True)
                ):
                    note = "placed unnamed arrays by their position"
                    return self._from_names(prefix, dict(zip(layout, names, strict=True)), note)
        return None

    def _by_values(self, prefix: str, tensors: Tensors) -> Assembly:
        """Place each tensor alone by its values, where neither names nor order are left."""
        blueprint = self._blueprint
        ours = [alone(name, t) for name, t in _weights(blueprint).items()]
        theirs = [alone(name, tensor) for name, tensor in tensors.items()]
        if len(theirs) < len(ours):
            ours = [
                layer for layer in ours if not blueprint.is_repeat(blueprint.plain_names[layer.name].name)
            ]
        pairs = pair_layers(ours, theirs, ordered=False)
        names = _names_of(pairs) if _any_alike(pairs) else {}
        assembly = self._from_names(prefix, names, "placed renamed tensors by their shapes and values")
        open_kinds = {layer.kind for layer in ours if layer.name not in names}
        assembly.undecided = [
            layer.name for layer in theirs if layer.kind in open_kinds and layer.name not in assembly.sources
        ]
        return assembly

    def _from_names(self, prefix: str, names: dict[str, str], note: str) -> Assembly:
        """Assemble a copy. `names` gives the file's name for each of the template's own."""
        blueprint = self._blueprint
        plain, _ = plain_weights(
            {ours: self._tensors[name] for ours, name in names.items()}, blueprint.tensors
        )
        renamed = {layer.name: layer for layer in layers_of(plain)}
        pairs = {layer: renamed[layer.name] for layer in blueprint.layers if layer.name in renamed}
        assembly = assemble(prefix, pairs, blueprint)
        assembly.sources = set(names.values())
        assembly.notes.append(note)
        return assembly


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name: t for name, t in tensors.items() if not prefix or name.startswith(f"{prefix}.")}


def _innermost(prefixes: list[str]) -> list[str]:
    outer = {prefix.rpartition(".")[0] for prefix in prefixes if prefix}
    return [prefix for prefix in prefixes if prefix not in outer]


def _names_of(pairs: Pairs) -> dict[str, str]:
    return {ours.name: theirs.name for ours, theirs in pairs.items()}


def _count_matrices(layers: list[Layer]) -> int:
    return sum(layer.has_matrix for layer in layers)


def _repeats_another(layer: Layer, blueprint: Blueprint) -> bool:
    return all(blueprint.is_repeat(dotted(layer.name, leaf)) for leaf in layer.tensors)


def _any_alike(pairs: Pairs) -> bool:
    return any(value_distance(ours, theirs) < math.inf for ours, theirs in pairs.items())


def _gained_bias(feeder: Layer | None, pairs: Pairs) -> bool:
    if feeder is None or feeder not in pairs or "bias" in feeder.tensors:
        return False
    return "bias" in pairs[feeder].tensors and bool(pairs[feeder].tensors["bias"].values().any())


def _weights(blueprint: Blueprint) -> Tensors:
    return {name: t for name, t in blueprint.own.items() if t.dtype.is_floating_point and t.size}


def _layouts(blueprint: Blueprint) -> Iterator[Tensors]:
    """The lists that a model is saved as: all its state, without counters, fused, or its parameters."""
    yield blueprint.own
    yield _weights(blueprint)
    biases = {feeder: norm.tensors["running_mean"] for norm, feeder in blueprint.feeders.items()}
    yield {
        dotted(layer.name, leaf): tensor
        for layer in blueprint.layers
        if layer not in blueprint.feeders
        for leaf, tensor in (layer.tensors | ({"bias": biases[layer]} if layer in biases else {})).items()
    }
    yield {
        name: tensor
        for name, tensor in _weights(blueprint).items()
        if not name.endswith(_STATISTICS) and not blueprint.is_repeat(blueprint.plain_names[name].name)
    }
