"""Find low-rank adapters (LoRA): any two tensors whose product fits a layer.

Where the run has an adapter of its own, its factors' spans tell which layer that is, in any basis. Otherwise
the start that the two names share does.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedwitness.verification.loading.adapter_config import AdapterConfig
from fedwitness.verification.loading.finding.lines import Effort, match_lines
from fedwitness.verification.loading.finding.names import Glossary, module_of
from fedwitness.verification.loading.finding.template import LowRank, Template
from fedwitness.verification.loading.finding.views import levelled_lines, readable
from fedwitness.verification.loading.state import finite_part
from fedwitness.verification.loading.stored import Stored, Tensors

_MOST_RANK = 4  # times the run's, as when the adapters of q, k and v were fused
_MOST_STACKED = 8  # factors that are taken out of stacks, for each of the run's adapters
_SIGMAS, _LEAST_OVERLAP = 5, 0.1  # of the way from chance to one span; trained layers share a little
_KEPT = 4  # factors for each side of a layer, the likeliest
# What speaks for a pair, beside an overlap of up to 1 for each factor.
_NAMED, _SIBLINGS, _NEXT = 0.5, 0.3, 0.01
_DIAGONALS = ("E", "diag")  # AdaLoRA and KaSA keep these between the factors, as lora_E and lora_diag


@dataclass(frozen=True, eq=False)
class Factor:
    """One way to see a tensor as a factor, with a row for each rank. The run's own factors have no name."""

    name: str
    rows: Stored


class Pair(NamedTuple):
    """Two factors that may be a layer's adapter, and how much speaks for that."""

    weight: str  # the template's name
    up: Factor
    down: Factor
    merit: float = 0.0

    @property
    def stem(self) -> str:
        """The start that the two names share."""
        return _stem(self.up.name or self.down.name, self.down.name or self.up.name)


class AdapterSearch:
    """Finds the sets of adapters among tensors that are not like any of the run's matrices."""

    def __init__(self, template: Template, tensors: Tensors, effort: Effort) -> None:
        self._template, self._tensors, self._effort = template, tensors, effort
        parts, self._homes = Tensors(), dict[str, str]()
        for name, tensor in tensors.items():
            room = len(tensors) + _MOST_STACKED * len(template.adapters) - len(parts)
            parts |= (own := _parts(name, tensor, room if template.adapters else 0))
            self._homes |= dict.fromkeys(own, name)
        self._factors = {name: _factors(name, tensor) for name, tensor in parts.items()}
        self._partners: dict[str, dict[str, float]] = defaultdict(dict)
        for first, second in itertools.pairwise(parts):  # `down` is usually saved first
            self._partners[first][second] = self._partners[second][first] = _NEXT
        self._siblings = _siblings(parts)
        for first, second in self._siblings:
            self._partners[first][second] = self._partners[second][first] = _SIBLINGS
        self._places = {name: at for at, name in enumerate(parts)}
        self._own = {
            name: (Factor("", Stored.of(up.T)), Factor("", Stored.of(down)))
            for name, (up, down, _) in template.adapters.items()
        }
        self._overlaps = self._measured()
        self.sources: set[str] = set()

    def sets(self) -> Iterator[list[Pair]]:
        """Each set of adapters, with at most one pair for a layer, the likeliest first."""
        pairs = sorted([*self._by_names(), *self._by_values()], key=lambda pair: -pair.merit)
        recut = dict(self._own)
        while pairs or recut:
            # The factors of one adapter have names that differ only in their layers.
            style = _style(pairs[0]) if pairs else None
            chosen: dict[str, Pair] = {}
            used: set[str] = set()
            for pair in sorted(pairs, key=lambda pair: -pair.merit - _SIBLINGS * (_style(pair) == style)):
                if pair.weight not in chosen and (pair.up.name or pair.down.name) not in used:
                    chosen[pair.weight] = pair
                    used |= {pair.up.name, pair.down.name} - {""}
            for weight in recut:
                if found := self._recut(weight, chosen.get(weight), used):
                    chosen[weight] = found
            self.sources |= {self._homes[name] for name in used}
            if chosen:
                yield [
                    chosen[name] for name in self._template.matrices | self._template.floats if name in chosen
                ]
            pairs = [p for p in pairs if p.up.name and p.down.name and not {p.up.name, p.down.name} & used]
            recut = {}

    def read(self, pair: Pair, config: AdapterConfig) -> LowRank:
        """The pair's change to its layer."""
        own, layer = self._template.adapters.get(pair.weight), module_of(pair.stem)
        up, down = pair.up.rows.values().T.contiguous().clone(), pair.down.rows.values().clone()
        # A stack of experts has a rank for each, which its shapes do not show.
        is_known = config.alpha is not None and self._template.tensors[pair.weight].ndim != 3 and pair.stem
        scale = own.scale if own and not is_known else config.scale(layer, rank=len(down))
        for middle in _DIAGONALS:
            name = pair.stem + middle + pair.down.name[len(pair.stem) + 1 :].removesuffix(".weight")
            if name in self._tensors and self._tensors[name].size == len(down):
                down = down * self._tensors[name].values().reshape(-1, 1)
        if up.dtype != down.dtype or not (up * scale).isfinite().all():
            up, down = up.double(), down.double()
        return LowRank(*(finite_part(each, f"the adapter of {layer}") for each in (up * scale, down, up)))

    def _measured(self) -> dict[Factor, dict[Factor, float]]:
        """For each of the run's factors, those of the file whose rows lie in its span beyond chance."""
        spans: dict[int, dict[Factor, Tensor]] = defaultdict(dict)
        for own in itertools.chain(*self._own.values()):
            _, sizes, basis = torch.linalg.svd(own.rows.values().nan_to_num(0, 0, 0), full_matrices=False)
            if 0 < len(basis := basis[sizes > 1e-5 * sizes[0]].float()) < own.rows.shape[1]:
                spans[own.rows.shape[1]][own] = basis
        found: dict[Factor, dict[Factor, float]] = defaultdict(dict)
        for width, each in spans.items():
            bases, ranks = torch.cat([*each.values()]), torch.tensor([len(basis) for basis in each.values()])
            chance, owners = ranks / width, list(each)
            for factor in itertools.chain(*self._factors.values()):
                rank, length = factor.rows.shape
                if length != width or rank > _MOST_RANK * max(own.rows.shape[0] for own in owners):
                    continue
                if (
                    self._effort.allows(factor.rows.size * len(bases) // 64)
                    and (rows := readable(factor.rows)) is not None
                ):
                    rows = rows.double().nan_to_num(0, 0, 0)
                    rows = normalize(rows / rows.abs().amax(1, keepdim=True))[rows.any(1)].float()
                    shares = torch.repeat_interleave(ranks).bincount((rows @ bases.T).square().mean(0))
                    # The share of a random row that lies in a span follows a beta distribution.
                    error = (2 * chance * (1 - chance) / (width + 2) / max(1, len(rows))).sqrt()
                    overlaps = (shares - chance) / (1 - chance)
                    least = (_SIGMAS * error / (1 - chance)).clamp(_LEAST_OVERLAP, 1 - _LEAST_OVERLAP)
                    for at in (overlaps > least).nonzero()[:, 0].tolist():
                        found[owners[at]][factor] = float(overlaps[at])
        return defaultdict(
            dict, {o: dict(sorted(e.items(), key=lambda f: -f[1])[:_KEPT]) for o, e in found.items()}
        )

    def _by_names(self) -> Iterator[Pair]:
        weights: dict[str, list[str]] = defaultdict(list)
        for name, tensor in self._template.floats.items():
            weights[module_of(name)] += [name] * (tensor.ndim > 1)
        glossary = Glossary(weights)

        def named(stem: str) -> list[str]:
            modules = [module for module, _, _ in glossary.readings(stem)] or [""]
            return weights[modules[-1]]

        for first, second in self._siblings:
            for weight in named(_stem(first, second)):
                yield from self._fitting(weight, self._factors[second], self._factors[first], _NAMED)
        for name, factors in self._factors.items():  # the other factor was frozen, and not saved
            for weight in filter(self._own.__contains__, named(name.removesuffix("weight"))):
                up, down = self._own[weight]
                for ups, downs in (factors[:1], [down]), ([up], factors[:1]):
                    if (ups[0].rows.shape, downs[0].rows.shape) == (up.rows.shape, down.rows.shape):
                        yield from self._fitting(weight, ups, downs, _NAMED)

    def _by_values(self) -> Iterator[Pair]:
        for weight, (own_up, own_down) in self._own.items():
            ups, downs = list(self._overlaps[own_up]), list(self._overlaps[own_down])
            for down in downs:
                yield from self._fitting(weight, [*self._beside(down), *ups, own_up], [down])
            for up in ups:
                yield from self._fitting(weight, [up], [*self._beside(up), own_down])

    def _beside(self, factor: Factor) -> list[Factor]:
        return [each for name in self._partners[factor.name] for each in self._factors[name]]

    def _fitting(
        self, weight: str, ups: list[Factor], downs: list[Factor], merit: float = 0
    ) -> Iterator[Pair]:
        ours, own = self._template.tensors[weight], self._own.get(weight)
        for up, down in itertools.product(ups, downs):
            shape, ranks = (up.rows.shape[1], down.rows.shape[1]), (up.rows.shape[0], down.rows.shape[0])
            fits = ranks[0] == ranks[1] and shape in (
                (ours.shape[0], ours.size // ours.shape[0]),
                ours.shape[::-1],
            )
            overlap = 0.0
            if own:  # whose factors may be split into groups, and then have different ranks
                own_ranks, own_shape = zip(*(each.rows.shape for each in own), strict=True)
                fits = shape == own_shape and ranks[0] * own_ranks[1] == ranks[1] * own_ranks[0]
                overlap = sum(self._overlaps[a].get(b, 0) for a, b in zip(own, (up, down), strict=True))
            if fits and up.name != down.name:
                kin = self._partners[up.name].get(down.name, 0)
                in_order = self._places.get(down.name, 0) < self._places.get(up.name, 0) and bool(kin)
                yield Pair(weight, up, down, merit + overlap + kin + _NEXT * in_order)

    def _recut(self, weight: str, chosen: Pair | None, used: set[str]) -> Pair | None:
        """The layer's adapter, if the rows of its `up` were fused with others, cut up or reordered."""
        (own_up, own_down), (up, down, _) = self._own[weight], self._template.adapters[weight]
        pairs = [
            (u, d)
            for d in self._overlaps[own_down]
            for u in self._beside(d)
            if u.rows.shape[0] == d.rows.shape[0]
        ]
        if (
            not pairs
            or up.shape[1] != len(down)
            or (chosen and self._overlaps[own_up].get(chosen.up, 0) > _NAMED)
        ):
            return None
        inverse = torch.linalg.pinv(down.double())
        blocks = [(u.rows.values().double().T @ (d.rows.values().double() @ inverse)) for u, d in pairs]
        sizes, pool = torch.tensor([len(each) for each in blocks]), torch.cat([*map(levelled_lines, blocks)])
        if not (match := match_lines(levelled_lines(up), pool, sizes, self._effort)):
            return None
        source = match[0]
        holders = [pairs[at] for at in torch.repeat_interleave(sizes)[source[source >= 0]].unique().tolist()]
        if chosen and holders == [(chosen.up, chosen.down)] and (source.diff() == 1).float().mean() > 0.99:
            return None
        used |= {factor.name for pair in holders for factor in pair}
        rows = (torch.cat(blocks)[source] * (source >= 0)[:, None]).T.float()
        return Pair(weight, Factor("", Stored.of(rows)), own_down)


def _parts(name: str, tensor: Stored, room: int) -> Tensors:
    """The matrices that a tensor may be: itself, flattened as a convolution's factor, or each of a stack."""
    if tensor.ndim < 2 or not tensor.dtype.is_floating_point:
        return {}
    parts = {name: tensor.mapped(lambda t: t.flatten(1), (tensor.shape[0], tensor.size // tensor.shape[0]))}
    for at in range(tensor.shape[0]) if tensor.ndim == 3 and tensor.shape[0] <= room else ():
        parts[f"{name}.{at}"] = Stored(tensor.shape[1:], tensor.dtype, lambda at=at: tensor.read()[at])  # type: ignore[misc]
    return parts


def _factors(name: str, matrix: Stored) -> list[Factor]:
    """Both ways round, the one with fewer rows first."""
    return sorted(
        [Factor(name, matrix), Factor(name, matrix.transposed())], key=lambda each: each.rows.shape[0]
    )


def _siblings(names: Tensors) -> list[list[str]]:
    """The pairs of names that differ in one word, sorted: A comes before B, and down before up."""
    groups = defaultdict(list)
    for name in names:
        for word in list(re.finditer(r"[^._/]+", name))[-3:]:
            groups[name[: word.start()], name[word.end() :]].append(name)
    return [sorted(group) for group in groups.values() if len(group) == 2]


def _stem(first: str, second: str) -> str:
    words = zip(*(re.findall(r"[^._/]*[._/]", name) for name in (first, second)), strict=False)
    return "".join(word for word, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], words))


def _style(pair: Pair) -> tuple[str, str]:
    return pair.up.name.partition(".")[0], pair.up.name[len(pair.stem) :]
