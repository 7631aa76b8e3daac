"""From settings or a path to tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from fedwitness.data.dataset import Dataset, Examples
from fedwitness.data.folders import image_files, read_folder, read_images
from fedwitness.data.idx import NAME as IDX_NAME
from fedwitness.data.idx import idx_files, read_idx, read_idx_folder
from fedwitness.data.images import conform, to_tensor
from fedwitness.data.labels import spread, stratified_order
from fedwitness.data.named import read_named
from fedwitness.data.npz import read_npz, read_npz_images
from fedwitness.errors import InputError
from fedwitness.settings.task import DataSettings

HELD_OUT_SHARE = 0.2  # the usual 80/20 split


def load_dataset(settings: DataSettings) -> Dataset:
    """The data that the settings name. Where it has no test split, a fixed fifth is held out."""
    size = (settings.size, settings.size) if settings.size else None
    if settings.name:
        named = read_named(settings.name, settings.download_to)
        found = [(settings.name, named)]
    else:
        paths = [settings.path] if settings.path else settings.domains
        found = [(str(path), _read(path, settings.channels, size)) for path in paths]

    first_source, first = found[0]
    channels: int | None = settings.channels
    if first.x.ndim == 4:
        channels = channels or max(examples.x.shape[1] for _, examples in found)
    columns: list[list[Tensor]] = []
    for domain, (source, examples) in enumerate(found):
        if examples.class_names != first.class_names:
            raise InputError(f"{first_source} and {source} do not name the same classes.")
        y = torch.from_numpy(examples.y)
        train, test = _split_rows(y, examples.test_count, source)
        train, test = _limit(train, y, settings.train_limit), _limit(test, y, settings.test_limit)
        x_train, x_test = (conform(examples.x[rows], channels, size, source) for rows in (train, test))
        if columns and x_train.shape[1:] != columns[0][0].shape[1:]:
            raise InputError(
                f"{first_source} has inputs of shape {tuple(columns[0][0].shape[1:])}, but {source} of "
                f"{tuple(x_train.shape[1:])}. For images, set data.size."
            )
        columns.append([x_train, y[train], x_test, y[test], torch.full_like(train, domain)])
    return Dataset(*(columns[0] if len(columns) == 1 else map(torch.cat, zip(*columns, strict=True))))


def load_local(path: str | Path, input_shape: tuple[int, ...], classes: int | None = None) -> Dataset:
    """A site's own data, brought to the model's input shape. Nothing is held out.

    Give the federation's number of `classes` to have the labels checked against it.
    """
    channels, size = (input_shape[0], (input_shape[1], input_shape[2])) if input_shape[2:] else (None, None)
    examples = _read(Path(path), channels, size)
    x, y = conform(examples.x, channels, size, str(path)), torch.from_numpy(examples.y)
    if x.shape[1:] != tuple(input_shape):
        raise InputError(f"{path} has inputs of shape {tuple(x.shape[1:])}; the model takes {input_shape}.")
    if classes and examples.class_names and len(examples.class_names) != classes:
        raise InputError(
            f"{path} names {len(examples.class_names)} classes and the federation has {classes}, so their "
            "numbers would not match. Label by number, or add an empty folder for each class that is missing."
        )
    if classes and y.max() >= classes:
        raise InputError(f"{path} has label {int(y.max())}; the federation's run from 0 to {classes - 1}.")
    count = len(y) - examples.test_count
    return Dataset(x[:count], y[:count], x[count:], y[count:], torch.zeros(count, dtype=torch.int64))


def load_images(path: str | Path, shape: tuple[int, int, int], limit: int) -> Tensor:
    """At most `limit` images as uint8 of the given (channels, height, width). Labels are not needed."""
    path = Path(path)
    with _reading(path):
        if not path.is_dir():
            array = read_idx(path) if IDX_NAME.fullmatch(path.name) else read_npz_images(path)
        elif idx := [file for (_, role), file in sorted(idx_files(path).items()) if role == "images"]:
            array = read_idx(idx[-1])
        elif files := image_files(path):
            return read_images([files[at] for at in spread(len(files), limit)], shape[0], shape[1:])
        else:
            raise InputError(f"{path} holds no images.")
    images = to_tensor(array, str(path))
    return conform(images[spread(len(images), limit)], shape[0], shape[1:], str(path))


def _read(path: Path, channels: int | None, size: tuple[int, int] | None) -> Examples:
    with _reading(path):
        if path.is_dir():
            return read_idx_folder(path) if idx_files(path) else read_folder(path, channels, size)
        if IDX_NAME.fullmatch(path.name):
            raise InputError(f"{path} is one IDX file of a set. Give the folder that holds them.")
        return read_npz(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


def _split_rows(y: Tensor, test_count: int, source: str) -> tuple[Tensor, Tensor]:
    if test_count:
        rows = torch.arange(len(y))
        return rows[:-test_count], rows[-test_count:]
    if len(y) < 2:
        raise InputError(f"{source} has one example, too few to both train and test.")
    order, held_out = stratified_order(y), max(1, round(len(y) * HELD_OUT_SHARE))
    return order[:-held_out].sort().values, order[-held_out:].sort().values


def _limit(rows: Tensor, y: Tensor, limit: int | None) -> Tensor:
    if limit is None or limit >= len(rows):
        return rows
    return rows[stratified_order(y[rows])[:limit].sort().values]
