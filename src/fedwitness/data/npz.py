"""NumPy archives, under the key names in common use."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch
from numpy.lib.npyio import NpzFile
from torch import Tensor

from fedwitness.data.dataset import Examples
from fedwitness.data.labels import from_splits
from fedwitness.errors import InputError

INPUTS = ("x", "images", "image", "imgs", "img", "data", "inputs", "features")
LABELS = ("y", "labels", "label", "targets", "target")
TRAIN = ("train", "training", "tr")
TEST = ("test", "testing", "te")
VALIDATION = ("val", "valid", "validation")
UNSPLIT = ("",)
DAMAGE = (
    ValueError,
    EOFError,
    MemoryError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_npz(path: Path, signals: bool | None = False) -> Examples:
    """The examples in an archive, with its test split if it has one."""
    with _open(path) as archive:
        train = _pair(archive, TRAIN, path) or _pair(archive, UNSPLIT, path)
        if train is None and sorted(archive.files) == ["arr_0", "arr_1"]:  # np.savez(path, x, y)
            train = archive["arr_0"], archive["arr_1"]
        if train is None:
            raise InputError(
                f"{path} holds {_listing(archive)}. Expected x_train and y_train "
                "(with x_test and y_test, if there is a test split), or x and y."
            )
        test = _pair(archive, TEST, path) or _pair(archive, VALIDATION, path)
    return from_splits([train, test] if test else [train], str(path), signals)


def read_npz_images(path: Path) -> np.ndarray:
    """The images in an archive, which needs no labels."""
    with _open(path) as archive:
        keys = [_key(archive, INPUTS, split, path) for split in (TRAIN, UNSPLIT, TEST)]
        keys += archive.files if len(archive.files) == 1 else [k for k in archive.files if k == "arr_0"]
        key = next(filter(None, keys), None)
        if key is None:
            raise InputError(f"{path} holds {_listing(archive)}. Expected the images as x or x_train.")
        return archive[key]


def read_inputs(path: Path, shapes: Mapping[str, tuple[int, ...]], most: int) -> list[Tensor]:
    """Up to `most` rows of a model's inputs, as they are. Each array has the name of an input in `shapes`."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. For inputs that are no images, give an .npz file.")
    with _open(path) as archive:
        if set(shapes) <= set(archive.files):
            arrays = [archive[name] for name in shapes]
        elif len(shapes) == 1:
            arrays = [read_npz_images(path)]
        else:
            raise InputError(f"{path} holds {_listing(archive)}. Expected {', '.join(shapes)}.")
    for (name, shape), array in zip(shapes.items(), arrays, strict=True):
        fits = array.ndim and array.shape == (len(arrays[0]), *shape) and array.size
        if not fits or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise InputError(
                f"{name} in {path} has shape {array.shape}. Expected rows of finite numbers of shape "
                f"{shape}, as in the example, and as many for each input."
            )
    return [torch.tensor(array[:most].astype(array.dtype.newbyteorder("="))) for array in arrays]


@contextmanager
def _open(path: Path) -> Iterator[NpzFile]:
    try:
        with NpzFile(path, allow_pickle=False) as archive:  # type: ignore[arg-type]
            assert archive.zip is not None
            archive.files = [
                name[:-4] for name in archive.zip.namelist() if name.endswith(".npy") and "/" not in name
            ]
            yield archive
    except DAMAGE as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds pickled Python objects, which are never loaded. Save plain numeric arrays."
            ) from error
        raise InputError(
            f"{path} is not a readable .npz file: {error}. Data is an .npz, .csv or .tsv file, or a folder "
            "of IDX files or of images."
        ) from error


def _pair(archive: NpzFile, split: tuple[str, ...], path: Path) -> tuple[np.ndarray, np.ndarray] | None:
    x, y = _key(archive, INPUTS, split, path), _key(archive, LABELS, split, path)
    if x and y:
        return archive[x], archive[y]
    if x or y:
        raise InputError(f"{path} has {x or y} but no {'labels' if x else 'inputs'} to go with it.")
    return None


def _key(archive: NpzFile, roles: tuple[str, ...], split: tuple[str, ...], path: Path) -> str | None:
    spellings = {spelling for role in roles for name in split for spelling in (role + name, name + role)}
    keys = [key for key in archive.files if re.sub(r"[\W_]", "", key.lower()) in spellings]
    if len(keys) > 1:
        raise InputError(f"{path} has {' and '.join(keys)}, and it is not clear which to use. Keep one.")
    return keys[0] if keys else None


def _listing(archive: NpzFile) -> str:
    return ", ".join(archive.files[:12]) or "no arrays"
