"""Data sets known by name: the shipped sample, and torchvision's."""

import os
import re
import sys
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fedwitness.data.dataset import Examples
from fedwitness.data.labels import from_splits
from fedwitness.data.npz import read_npz
from fedwitness.errors import InputError

DEMO_DATA = Path(__file__).parent / "sample" / "fashion-mnist-sample.npz"

BY_FLAG = ({"train": True}, {"train": False})
BY_SPLIT = ({"split": "train"}, {"split": "test"})
EMNIST_SPLITS = ("balanced", "byclass", "bymerge", "digits", "letters", "mnist")
# Name -> torchvision's class, and its arguments for the training and the test split.
TORCHVISION: dict[str, tuple[str, tuple[dict[str, Any], ...]]] = {
    "mnist": ("MNIST", BY_FLAG),
    "fashion-mnist": ("FashionMNIST", BY_FLAG),
    "kmnist": ("KMNIST", BY_FLAG),
    "cifar10": ("CIFAR10", BY_FLAG),
    "cifar100": ("CIFAR100", BY_FLAG),
    "usps": ("USPS", BY_FLAG),
    "svhn": ("SVHN", BY_SPLIT),
    "stl10": ("STL10", BY_SPLIT),
    **{
        f"emnist-{split}": ("EMNIST", tuple({"split": split, **flag} for flag in BY_FLAG))
        for split in EMNIST_SPLITS
    },
}
TORCHVISION["emnist"] = TORCHVISION["emnist-balanced"]


def read_named(name: str, download_to: Path | None) -> Examples:
    """The examples of the data set with that name."""
    known = {_plain(each): each for each in (DEMO_DATA.stem, *TORCHVISION)}
    if _plain(name) not in known:
        raise InputError(
            f'No data set is named "{name}". Use data.path for your own, or one of: '
            f"{', '.join(sorted(known.values()))}."
        )
    name = known[_plain(name)]
    if name == DEMO_DATA.stem:
        return _sample()

    from torchvision import datasets  # slow to import, and needed only here

    root = download_to or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fedwitness")
    kind, splits = TORCHVISION[name]
    try:
        with redirect_stdout(sys.stderr):
            parts = [getattr(datasets, kind)(str(root), download=True, **split) for split in splits]
    except Exception as error:  # torchvision passes on whatever urllib, tarfile or its parsers raise
        raise InputError(
            f"Cannot download or read {name} in {root}: {str(error).strip()}\n"
            "Without a network, copy torchvision's files there, or give data.path."
        ) from error
    arrays = [(np.asarray(part.data), np.asarray(_labels(part))) for part in parts]
    if kind == "EMNIST":  # its files hold the images transposed, and number the letters from 1
        arrays = [(x.swapaxes(1, 2), y - (name == "emnist-letters")) for x, y in arrays]
    return from_splits(arrays, name)


@cache
def _sample() -> Examples:
    """The shipped sample, unpacked once for a process. `load_dataset` copies the rows that it takes."""
    return read_npz(DEMO_DATA)


def _labels(part: Any) -> Any:
    return part.targets if hasattr(part, "targets") else part.labels


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
