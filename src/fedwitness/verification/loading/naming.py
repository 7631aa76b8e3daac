"""Match a file's layers to the run's by name. No value is read."""

from collections import defaultdict
from typing import NamedTuple

from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.layers import Layer
from fedwitness.verification.loading.pairing import Pairs

MAX_CANDIDATES = 32  # prefixes to try: eight for each copy that is kept, so that a few decoys do no harm
_Parts = tuple[str, ...]


class NameMatch(NamedTuple):
    """The layers that pair up by name, under one prefix."""

    prefix: str  # what the file's names have in front
    pairs: Pairs
    wrappers: list[str]  # the parts that were dropped from within the file's names


def match_names(theirs: list[Layer], ours: list[Layer], blueprint: Blueprint) -> list[NameMatch]:
    """Pair layers whose names agree without a prefix, and without parts that the run's never have.

    The matches with the most layers come first.
    """
    matches = [match for trunk in blueprint.trunks for match in _within(_parts(trunk), theirs, ours)]
    return sorted(matches, key=lambda match: -len(match.pairs))[:MAX_CANDIDATES]


def _parts(name: str) -> _Parts:
    return tuple(name.split(".")) if name else ()


def _within(trunk: _Parts, theirs: list[Layer], ours: list[Layer]) -> list[NameMatch]:
    """The matches for the layers of the module `trunk`, whose own name the file may have lost."""
    named = {
        parts[len(trunk) :]: layer for layer in ours if (parts := _parts(layer.name))[: len(trunk)] == trunk
    }
    vocabulary = {part for parts in named for part in parts}
    options: dict[str, dict[Layer, list[tuple[list[str], Layer]]]] = defaultdict(lambda: defaultdict(list))
    for layer in theirs:
        parts = _parts(layer.name)
        known: _Parts = ()
        inserted: list[str] = []
        for start in range(len(parts), -1, -1):
            if start < len(parts) and parts[start] not in vocabulary:
                inserted = [parts[start], *inserted]
                continue
            known = (*parts[start : start + 1], *known)
            if known in named and layer.tensors.keys() & named[known].tensors.keys():
                options[".".join(parts[:start])][named[known]].append((inserted, layer))
    matches = []
    for prefix, candidates in options.items():
        pairs: Pairs = {}
        wrappers = set()
        for layer, rivals in candidates.items():
            (inserted, nearest), *others = sorted(rivals, key=lambda rival: len(rival[0]))
            if not others or len(others[0][0]) > len(inserted):
                pairs[layer] = nearest
                wrappers.update(inserted)
        matches.append(NameMatch(prefix, pairs, sorted(wrappers)))
    return matches
