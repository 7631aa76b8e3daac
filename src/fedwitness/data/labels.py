"""Class labels, and choosing examples so that every class keeps its share."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedwitness.data.dataset import Examples
from fedwitness.data.images import are_signals, to_tensor
from fedwitness.encoding import MAX_CLASSES, folded, listed, tidied
from fedwitness.errors import InputError

HELD_OUT_SHARE = 0.2  # the usual 80/20 split


def from_splits(
    splits: Sequence[tuple[np.ndarray, np.ndarray]], source: str, signals: bool | None = None
) -> Examples:
    """Join a training split and an optional test split, so that both get one scale and one numbering."""
    splits = [splits[0], *(split for split in splits[1:] if split[0].size or split[1].size)]
    labels = [_one_per_row(y, source) for _, y in splits]
    for (x, _), y in zip(splits, labels, strict=True):
        if x.shape[:1] != y.shape:
            raise InputError(f"{source} has {len(y)} labels for inputs of shape {x.shape}.")
        if x.shape[1:] != splits[0][0].shape[1:]:
            raise InputError(
                f"{source} has training inputs of shape {splits[0][0].shape} but test inputs of {x.shape}."
            )
    parts = [x for x, _ in splits]
    joined = np.concatenate(parts) if len(parts) > 1 else parts[0]
    signals = are_signals(joined, source) if signals is None else signals
    if len(parts) == 2 and joined.ndim > 2 and joined.dtype.kind in "biuf" and parts[0].size and not signals:
        peaks = [float(x.max()) for x in parts]
        if 0 < min(peaks) <= 1 and max(peaks) > 2:
            raise InputError(f"{source} has one split scaled to [0, 1] and the other to 0..255.")
    inputs = to_tensor(joined, source, signals)
    y, names = number_classes(np.concatenate(labels), source)
    return Examples(inputs, y, len(y) - len(labels[0]), names)


def _one_per_row(y: np.ndarray, source: str) -> np.ndarray:
    if y.ndim == 1 or (y.ndim == 2 and 1 in y.shape):
        return y.reshape(-1)
    if y.ndim == 2 and y.dtype.kind in "biuf" and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
        return y.argmax(1)
    raise InputError(f"{source} has labels of shape {y.shape}. Expected one class a row, or one-hot rows.")


def number_classes(y: np.ndarray, source: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """The labels as numbers, and any names. Numerals stand for themselves, and names go in sorted order."""
    if y.dtype.kind in "US":
        y = np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y
        if not np.char.isdecimal(y).all() or np.char.str_len(y).max() >= len(str(MAX_CLASSES)):
            names, numbers = np.unique(y, return_inverse=True)
            return numbers.astype(np.int64), tuple(map(str, names))
        y = y.astype(np.int64)
    if y.dtype.kind in "if" and (y == -1).any() and (np.abs(y) == 1).all():
        return (y > 0).astype(np.int64), ("-1", "1")  # beside other labels, -1 may well mean none
    if y.dtype.kind not in "biuf" or not 0 <= float(y.min()) <= float(y.max()) < MAX_CLASSES or (y % 1).any():
        span = f" They run from {float(y.min()):g} to {float(y.max()):g}." if y.dtype.kind in "iuf" else ""
        raise InputError(f"{source} has labels that are not whole numbers from 0 to {MAX_CLASSES - 1}.{span}")
    return y.astype(np.int64), ()


def match_classes(names: Sequence[str], classes: Sequence[str], source: str, owner: str) -> list[int]:
    """The place of each name among `classes`. Letter case counts only where it tells two classes apart."""
    place_of: dict[tuple[object, str], int | None] = {}
    for form in (str, tidied, folded):
        for place, name in enumerate(map(form, classes)):
            place_of[form, name] = None if (form, name) in place_of else place
    tried = [[place_of.get((form, form(name))) for form in (str, tidied, folded)] for name in names]
    places = [next((place for place in each if place is not None), -1) for each in tried]
    if unknown := [name for name, place in zip(names, places, strict=True) if place < 0]:
        raise InputError(
            f"{source} has classes that {owner} lacks: {listed(unknown)}. Its classes are {listed(classes)}."
        )
    return places


def renumbered(
    y: np.ndarray, own: Sequence[str], classes: Sequence[str], source: str, owner: str
) -> np.ndarray:
    """Labels that index the names `own`, as places among `classes`.

    Without such names they stand for themselves, unless one of `classes` is named by a number.
    """
    if not (own or any(name.strip().isdecimal() for name in classes)):
        return y
    used, y = np.unique(y, return_inverse=True)
    padded = {str(int(name)): name for name in classes if name.strip().isdecimal()}  # 7 is the class 07
    names = [own[n] if own else padded.get(str(n), str(n)) for n in used]
    return np.array(match_classes(names, classes, source, owner))[y]


def stratified_order(y: Tensor) -> Tensor:
    """A fixed shuffle that starts with one example of each class. Every prefix keeps the class shares."""
    # RandomState's stream is frozen, so a later release holds out the same examples.
    shuffled = torch.from_numpy(np.random.RandomState(0).permutation(len(y)))
    labels, by_class = y[shuffled].sort(stable=True)
    counts = labels.bincount()
    rank = torch.arange(len(y)) - (counts.cumsum(0) - counts)[labels]
    return shuffled[by_class[(rank.double() / counts[labels]).argsort(stable=True)]]


def split_rows(y: Tensor, test_count: int, source: str) -> tuple[Tensor, Tensor]:
    """The rows to train on and to test on: the last `test_count`, or else a fixed fifth of each class."""
    if test_count:
        rows = torch.arange(len(y))
        return rows[:-test_count], rows[-test_count:]
    if len(y) < 2:
        raise InputError(f"{source} has one example, too few to both train and test.")
    order, held_out = stratified_order(y), max(1, round(len(y) * HELD_OUT_SHARE))
    return order[:-held_out].sort().values, order[-held_out:].sort().values


def spread(count: int, limit: int) -> np.ndarray:
    """At most `limit` positions from all over a collection, which may be sorted by class."""
    return np.sort(np.random.RandomState(0).permutation(count)[:limit])
