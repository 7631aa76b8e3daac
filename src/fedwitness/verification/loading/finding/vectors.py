"""Place biases, normalisation and counters. They hold no code, but a suspect cannot be run without them."""

import math
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from fedwitness.phrases import listed
from fedwitness.verification.loading.finding.guessing import (
    HINT,
    NEGLIGIBLE,
    cheapest,
    gaps,
    in_order,
    quantiles,
)
from fedwitness.verification.loading.finding.matrices import Matrices
from fedwitness.verification.loading.finding.names import Names, beside, module_of
from fedwitness.verification.loading.finding.pieces import Piece, Pieces, joined
from fedwitness.verification.loading.finding.template import Template
from fedwitness.verification.loading.finding.views import Turn, readable, spread
from fedwitness.verification.loading.stored import Stored, Tensors

_BATCH_NORM_EPS = 1e-5  # torch's default; a state_dict does not record it
_IDENTITY = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1 - _BATCH_NORM_EPS}
_NEAR = 0.35  # a gap: unrelated vectors of like size have 0.7
_SHUFFLED = 0.05  # added to the gap between sorted values, which unrelated vectors can share
_COMPARED = 256  # values of a vector


class Vectors:
    """The rest of a model, among the `tensors` that its matrices left free."""

    def __init__(self, template: Template, matrices: Matrices, tensors: Tensors, names: Names) -> None:
        taken, following = matrices.sources, dict(pairwise(tensors))
        free = {name: tensor for name, tensor in tensors.items() if name not in taken}
        # In a list or a graph, a bias comes just after its matrix.
        self._next = {
            beside(name, "bias"): following.get(other) for name, (other, _) in matrices.whole.items()
        }
        self._ours, self._matrices, self._free = template.tensors, matrices, free
        placed = matrices.tensors()
        self._is_resized = any(tensor.shape != self._ours[name].shape for name, tensor in placed.items())
        self._sizes: dict[str, int] = {}  # that they would have in the file, whose layers may be narrower
        self._norms: dict[str, str] = {}  # by the bias that it can be fused into, each BatchNorm's variance
        feeders: dict[int, str] = {}
        for name, tensor in self._ours.items():
            if name in template.matrices:
                feeders[tensor.shape[0]] = name
            elif tensor.size:
                feeder = feeders.get(tensor.size, "")
                self._sizes[name] = placed[feeder].shape[0] if feeder in placed else tensor.size
                if name.endswith("running_var") and feeder in placed:
                    self._norms.setdefault(beside(feeder, "bias"), name)
        self._sizes |= {bias: self._sizes[norm] for bias, norm in self._norms.items()}
        self._wanted = {name: self._ours.get(name) or Stored.of(self._fused(name)) for name in self._sizes}
        pieces = {name: found for name in self._wanted if (found := self._in_pieces(name))}
        # A bias is of no use without its matrix, or in another order. Beside an adapter, it has a name.
        lost = {module_of(name) for name in template.matrices if name not in placed and name in names}
        lost |= {module_of(name) for name, each in matrices.pieces.items() if not each.turn.axes[0]}
        absent = set(map(module_of, template.matrices)) - set(map(module_of, placed))
        wanted = [name for name in self._wanted if name not in pieces and module_of(name) not in lost]
        matched = self._namesakes(wanted, names)
        rest = [name for name in wanted if name not in matched and module_of(name) not in absent]
        rest = [name for name in rest if name in self._ours or self._norms[name] not in matched]
        matched |= self._nearest(rest if placed or not template.matrices else [], set(matched.values()))
        self.sources = {*matched.values(), *(piece.name for each in pieces.values() for piece in each.parts)}
        self.tensors = joined(pieces, self._wanted, free) | {
            n: self._shaped(n, o) for n, o in matched.items()
        }
        self.notes = self._unfuse()

    def _in_pieces(self, name: str) -> Pieces | None:
        """The pieces of a vector that was cut up or reordered as a matrix of its module was."""

        def nearest(part: Piece) -> tuple[float, Piece]:
            options, values = [(1.0, part)], ours.values().flatten()[part.rows].float()
            for other, tensor in self._free.items():
                if tensor.size == part.turn.shape[0] and (theirs := readable(tensor)) is not None:
                    gap = float(gaps(values, theirs.flatten()[part.lines].float()))
                    options.append((gap, part._replace(name=other, turn=_column(tensor))))
            return min(options, key=lambda option: option[0])

        ours, best, found = self._wanted[name], _NEAR, None
        for matrix, (turn, parts) in self._matrices.pieces.items():
            if module_of(matrix) == module_of(name) and turn.shape[0] == ours.size and not turn.axes[0]:
                distances, cuts = zip(*map(nearest, parts), strict=True)
                if max(distances) < best:
                    best, found = max(distances), Pieces(_column(ours), list(cuts))
        return found

    def _namesakes(self, wanted: list[str], names: Names) -> Names:
        """The tensors that have our names. A bias goes with its matrix, whatever that is now called."""
        moved = {
            module_of(n): other for n, (other, _) in self._matrices.whole.items() if names.get(n) != other
        }
        found = {
            n: beside(moved[module_of(n)], n.rpartition(".")[2]) for n in wanted if module_of(n) in moved
        }
        found = {name: other for name, other in found.items() if other in self._free}
        taken = set(found.values())
        found |= {n: names[n] for n in wanted if n in names and n not in found and names[n] not in taken}
        return {n: other for n, other in found.items() if other in self._free and self._fits(n, other)}

    def _nearest(self, wanted: list[str], taken: set[str]) -> Names:
        """For each, the tensor of its size with the nearest values or, if none is near, the same place."""
        theirs = {name: tensor for name, tensor in self._free.items() if name not in taken}
        ours = {n: Stored((self._sizes[n],), t.dtype, t.read) for n in wanted if (t := self._ours.get(n))}
        order = in_order(ours, theirs, lambda tensor: tensor.size)

        @cache
        def candidates(size: int) -> tuple[list[str], Tensor]:
            others = [name for name, tensor in theirs.items() if tensor.size == size]
            return others, torch.stack([_profile(readable(theirs[n])) for n in others] or [_profile(None)])

        costs: dict[str, dict[str, float]] = {}
        for name in wanted:
            (others, profiles), leaf = candidates(self._sizes[name]), name.rpartition(".")[2]
            distances = _distances(self._wanted[name].read(), profiles)
            if name in self._norms:
                distances = distances.minimum(_distances(self._fused(name), profiles))
            costs[name] = {
                other: math.log(gap + NEGLIGIBLE)
                - HINT * ((order.get(name, self._next.get(name)) == other) + other.endswith(leaf)) / 2
                for other, gap in zip(others, distances.tolist(), strict=False)
                if (gap < _NEAR or name in order or other == self._next.get(name)) and self._fits(name, other)
            }
        return cheapest(costs)

    def _fits(self, name: str, other: str) -> bool:
        ours, theirs = self._wanted[name], self._free[other]
        may_differ = ours.ndim == theirs.ndim and (self._is_resized or ours.ndim > 1)
        if not ours.dtype.is_floating_point:
            return theirs.size == ours.size
        return theirs.dtype.is_floating_point and (
            theirs.size in (ours.size, self._sizes[name]) or may_differ
        )

    def _shaped(self, name: str, other: str) -> Stored:
        ours, theirs = self._wanted[name], self._free[other]
        return (
            _column(theirs)._replace(shape=ours.shape).later(theirs) if ours.size == theirs.size else theirs
        )

    def _unfuse(self) -> list[str]:
        """Give back each absent BatchNorm that the layer before it has taken in, as one that only shifts."""
        fused = []
        for name, norm in self._norms.items():
            own = self._ours.get(name)
            bias = self.tensors.get(name) if own else self.tensors.pop(name, None)
            if norm in self.tensors or bias is None:
                continue
            profile = _profile(bias.values())
            if own and 2 * _distances(own.read(), profile) < _distances(self._fused(name), profile):
                continue  # it was simply left out
            identity = {leaf: Stored.of(torch.full((bias.size,), value)) for leaf, value in _IDENTITY.items()}
            identity |= {} if own else {"running_mean": bias.mapped(torch.neg)}
            self.tensors |= {n: t for leaf, t in identity.items() if (n := beside(norm, leaf)) in self._ours}
            fused.append(module_of(norm))
        return [f"restored fused BatchNorm layers as identities: {listed(fused, 4)}"] if fused else []

    def _fused(self, bias: str) -> Tensor:
        """What that bias of ours becomes once its BatchNorm is fused into it."""
        variance = self._ours[norm := self._norms[bias]].values()
        names = {"own": bias} | {leaf: beside(norm, leaf) for leaf in ("weight", "bias", "running_mean")}
        own, scale, shift, mean = (
            t.values()
            if (t := self._ours.get(name)) and t.shape == variance.shape
            else float(leaf == "weight")
            for leaf, name in names.items()
        )
        return (own - mean) * scale / (variance + _BATCH_NORM_EPS).sqrt() + shift


def _column(tensor: Stored) -> Turn:
    return Turn(tuple(range(tensor.ndim)), (tensor.size, 1))


def _profile(vector: Tensor | None) -> Tensor:
    """Some of the values in their places, and then their spread."""
    some = torch.zeros(0) if vector is None else vector.take(spread(vector.numel(), _COMPARED)).float()
    return torch.cat([some.nan_to_num(0, 0, 0), torch.zeros(_COMPARED - len(some)), quantiles(vector)])


def _distances(vector: Tensor, profiles: Tensor) -> Tensor:
    ours, parts = _profile(vector), (slice(_COMPARED), slice(_COMPARED, None))
    in_place, by_size = (gaps(ours[part], profiles[..., part]) for part in parts)
    return in_place.minimum(2 * by_size + _SHUFFLED)
