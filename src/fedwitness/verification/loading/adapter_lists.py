"""Adapters in a bare list, as Flower's classic API sends them: down, up, down, up, in the model's order.

No client's code is consulted, so a wrong arrangement can lose a trace but not fake one.
"""

import re
from collections.abc import Iterator

from fedwitness.verification.loading.adapters import Factors, SavedAdapter
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.layers import dotted
from fedwitness.verification.loading.pairing import grouped, without_numbers
from fedwitness.verification.loading.stored import Tensors
from fedwitness.verification.loading.tree import natural_key

_MAX_STEPS = 100_000  # of the search for arrangements: under a second, where real models need a few thousand
_MAX_ARRANGEMENTS = 16  # a block of four equal layers, two of them adapted, has six
_USUAL_TARGET = re.compile(r"\b([qv](_proj|_lin)?|query|value)\.weight$")  # PEFT's default for most models


def take_adapter_list(tensors: Tensors, blueprint: Blueprint) -> tuple[Tensors, list[SavedAdapter]]:
    """If the file is a list with adapters in it: its other tensors, and each way that they may fit."""
    largest: list[str] = max(grouped(tensors, without_numbers).values(), key=len, default=[])
    names = sorted(largest, key=natural_key)
    if 2 * len(names) <= len(tensors):
        return tensors, []
    pairs, others = _split(names, tensors, blueprint)
    arrangements = (
        sorted(_arrangements(pairs, blueprint), key=lambda each: _oddness(each, blueprint)) if pairs else []
    )
    if not arrangements:
        return tensors, []
    prefix, note = names[0].rpartition(".")[0], "placed unnamed adapters by their order and shapes"
    if len(arrangements) > 1:
        note += ", which leave several arrangements open"
    adapters = [
        SavedAdapter(prefix, f"arrangement {n}", each, [note]) for n, each in enumerate(arrangements, 1)
    ]
    return _named(others, tensors, prefix, blueprint), adapters


def _split(names: list[str], tensors: Tensors, blueprint: Blueprint) -> tuple[list[Factors], list[str]]:
    """The neighbours whose product fits a layer, and the names of the other tensors."""
    weights = {
        tensor.shape: tensor for name, tensor in blueprint.required.items() if name in blueprint.matrices
    }
    pairs, others, position = [], [], 0
    while position < len(names):
        down, up = (tensors[names[min(at, len(names) - 1)]] for at in (position, position + 1))
        factors = Factors(up, down, names[position])
        # Two neighbouring layers of the model itself can also multiply to the shape of a third.
        are_layers = {up.shape, down.shape} <= weights.keys()
        if up is not down and not are_layers and any(map(factors.fit, weights.values())):
            pairs.append(factors)
            position += 2
        else:
            others.append(names[position])
            position += 1
    is_only_a_head = sum(tensors[name].ndim > 1 for name in others) <= len(pairs)
    return (pairs, others) if is_only_a_head or len(others) == len(blueprint.own) else ([], names)


def _arrangements(pairs: list[Factors], blueprint: Blueprint) -> Iterator[dict[str, Factors]]:
    """The ways to give the pairs to layers. PEFT adapts all or none of those that differ only in numbers."""
    weights = [name for name in blueprint.matrices if name.rpartition(".")[2] == "weight"]
    # The layers of a plain Sequential have nothing but numbers, so each is picked by itself.
    kinds = [name if name.split(".")[-2:][0].isdecimal() else without_numbers(name) for name in weights]
    stack: list[tuple[int, dict[str, bool], tuple[str, ...]]] = [(0, {}, ())]
    found = 0
    for _ in range(_MAX_STEPS):
        if not stack or found == _MAX_ARRANGEMENTS:
            return
        at, decided, chosen = stack.pop()
        if at == len(weights):
            if len(chosen) == len(pairs):
                found += 1
                yield dict(zip(chosen, pairs, strict=True))
            continue
        if len(pairs) - len(chosen) > len(weights) - at:
            continue
        if decided.get(kinds[at]) is not True:
            stack.append((at + 1, decided | {kinds[at]: False}, chosen))
        fits = len(chosen) < len(pairs) and pairs[len(chosen)].fit(blueprint.required[weights[at]])
        if fits and decided.get(kinds[at]) is not False:
            stack.append((at + 1, decided | {kinds[at]: True}, (*chosen, weights[at])))


def _oddness(arrangement: dict[str, Factors], blueprint: Blueprint) -> tuple[int, int]:
    """A key that sorts unlikely arrangements last: layers that fit only transposed, then unusual ones."""
    turned = sum(f.up.shape[0] != blueprint.required[name].shape[0] for name, f in arrangement.items())
    return turned, sum(not _USUAL_TARGET.search(name) for name in arrangement)


def _named(others: list[str], tensors: Tensors, prefix: str, blueprint: Blueprint) -> Tensors:
    """Name the list's other tensors: the whole base model, or else its last layers, trained whole."""
    ours = list(blueprint.own)[len(blueprint.own) - len(others) :]
    if [tensors[name].shape for name in others] != [blueprint.own[name].shape for name in ours]:
        return {name: tensors[name] for name in others}
    return {dotted(prefix, own): tensors[name] for own, name in zip(ours, others, strict=True)}
