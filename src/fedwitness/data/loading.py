"""From settings or a path to tensors."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from fedwitness.data.dataset import Dataset, Examples, is_table
from fedwitness.data.folders import image_files, read_folder
from fedwitness.data.idx import NAME as IDX_NAME
from fedwitness.data.idx import idx_files, read_idx, read_idx_folder
from fedwitness.data.image_files import read_images, with_depth
from fedwitness.data.images import conform, to_tensor
from fedwitness.data.labels import renumbered, split_rows, spread, stratified_order
from fedwitness.data.named import read_named
from fedwitness.data.npz import read_npz, read_npz_images
from fedwitness.encoding import Encoding, listed
from fedwitness.errors import InputError
from fedwitness.files import reading
from fedwitness.settings.task import DataSettings

logger = logging.getLogger(__name__)


def load_dataset(settings: DataSettings, started: Encoding | None = None) -> Dataset:
    """The data that the settings name. Where it has no test split, a fixed fifth is held out.

    Give the encoding that a run `started` with to have its data read as it was then.
    """
    size = (settings.size, settings.size) if settings.size else None
    encoding = started or Encoding(bits=settings.bits)
    if settings.label:
        from fedwitness.data.table_sources import read_tables  # brings in pandas

        found, encoding = read_tables(settings, started)
    elif settings.name:
        found = [(settings.name, read_named(settings.name, settings.download_to))]
    else:
        found = [
            (str(path), _read(path, settings.channels, size, settings.signals, encoding))
            for path in settings.paths
        ]
        depths = [examples.bits for _, examples in found if examples.bits]
        encoding = encoding.model_copy(update={"bits": depths[0] if len(set(depths)) == 1 else encoding.bits})

    first_source, first = found[0]
    channels: int | None = settings.channels
    if first.x.ndim == 4:
        channels = channels or max(examples.x.shape[1] for _, examples in found)
    columns: list[list[Tensor]] = []
    for domain, (source, examples) in enumerate(found):
        if bool(examples.class_names) != bool(first.class_names):
            raise InputError(f"{first_source} and {source} do not name the same classes.")
        train, test = split_rows(torch.from_numpy(examples.y), examples.test_count, source)
        y = torch.from_numpy(
            renumbered(examples.y, examples.class_names, first.class_names, source, first_source)
        )
        train, test = _limit(train, y, settings.train_limit), _limit(test, y, settings.test_limit)
        x_train, x_test = (conform(examples.x[rows], channels, size, source) for rows in (train, test))
        if columns and x_train.shape[1:] != columns[0][0].shape[1:]:
            raise InputError(
                f"{first_source} has inputs of shape {tuple(columns[0][0].shape[1:])}, but {source} of "
                f"{tuple(x_train.shape[1:])}. For images, set data.size."
            )
        columns.append([x_train, y[train], x_test, y[test], torch.full_like(train, domain)])
    x_train, y_train, x_test, y_test, domains = (
        columns[0] if len(columns) == 1 else map(torch.cat, zip(*columns, strict=True))
    )
    encoding = encoding.model_copy(update={"classes": first.class_names})
    return Dataset(x_train, y_train, x_test, y_test, domains, encoding)


def load_local(
    path: str | Path,
    input_shape: tuple[int, ...],
    classes: int | None = None,
    encoding: Encoding | None = None,
    private: bool = False,
) -> Dataset:
    """A site's own data, as the federation's model takes it. Nothing is held out.

    Give the federation's number of `classes` to have the labels checked against it. `private` refuses
    data whose classes or depth the federation has not fixed, since one example could change all the others.
    """
    path, encoding = Path(path), encoding or Encoding()
    channels, size = (input_shape[0], (input_shape[1], input_shape[2])) if input_shape[2:] else (None, None)
    if is_table(path) or encoding.columns:
        from fedwitness.data.table_sources import read_at_site  # brings in pandas

        examples = read_at_site(path, encoding)
    else:
        examples = _read(path, channels, size, len(input_shape) == 2, encoding)
    x = conform(examples.x, channels, size, str(path))
    if x.shape[1:] != tuple(input_shape):
        raise InputError(f"{path} has inputs of shape {tuple(x.shape[1:])}; the model takes {input_shape}.")
    if private and examples.class_names and not encoding.classes:
        raise InputError(
            f"{path} names its classes and the kit does not, so their numbers would tell of the data. Label "
            "by number, or ask the operator to give the names as deployment.classes."
        )
    if private and examples.bits not in (None, encoding.bits):
        raise InputError(
            f"{path} has 16-bit files and the kit has no depth for them, so their scale would tell of the "
            "brightest. Save them in 8 bits, or ask the operator to set data.bits."
        )
    if examples.class_names and not encoding.classes:
        encoding = _numbered_here(path, examples.class_names, classes, encoding)
    y = torch.from_numpy(
        renumbered(examples.y, examples.class_names, encoding.classes, str(path), "the federation")
    )
    if classes and y.max() >= classes:
        hint = " Its labels start at 1: take 1 off each." if (y.min(), y.max()) == (1, classes) else ""
        raise InputError(
            f"{path} has label {int(y.max())}; the federation's run from 0 to {classes - 1}.{hint}"
        )
    count = len(y) - examples.test_count
    return Dataset(
        x[:count], y[:count], x[count:], y[count:], torch.zeros(count, dtype=torch.int64), encoding
    )


def _numbered_here(path: Path, names: tuple[str, ...], classes: int | None, encoding: Encoding) -> Encoding:
    """The encoding with a site's own class names, for a federation that has no list of them."""
    fix = "The operator can give the names as deployment.classes."
    if encoding.columns:
        raise InputError(f"{path} has the labels {listed(names)}, and the federation's are numbers.")
    if classes and len(names) != classes:
        raise InputError(
            f"{path} names {len(names)} classes and the federation has {classes}, so their numbers would not "
            f"match. Label by number, or add an empty folder for each class that is missing. {fix}"
        )
    if classes:
        logger.warning(
            "The federation has no names for its classes, so those in %s are numbered from 0 in this order, "
            "which must be the same at every site: %s. %s",
            *(path, listed(names), fix),
        )
    return encoding.model_copy(update={"classes": names})


def load_images(path: str | Path, shape: tuple[int, int, int], limit: int) -> Tensor:
    """At most `limit` images as uint8 of the given (channels, height, width). Labels are not needed."""
    path = Path(path)
    with reading(path):
        if not path.is_dir():
            array = read_idx(path) if IDX_NAME.fullmatch(path.name) else read_npz_images(path)
        elif idx := [file for (_, role), file in sorted(idx_files(path).items()) if role == "images"]:
            array = read_idx(idx[-1])
        elif files := image_files(path):
            files = [files[at] for at in spread(len(files), limit)]
            return read_images(files, shape[0], shape[1:], with_depth(Encoding(), files))
        else:
            raise InputError(f"{path} holds no images.")
    images = to_tensor(array, str(path))
    return conform(images[spread(len(images), limit)], shape[0], shape[1:], str(path))


def _read(
    path: Path, channels: int | None, size: tuple[int, int] | None, signals: bool | None, encoding: Encoding
) -> Examples:
    with reading(path):
        if path.is_dir():
            return read_idx_folder(path) if idx_files(path) else read_folder(path, channels, size, encoding)
        if IDX_NAME.fullmatch(path.name):
            raise InputError(f"{path} is one IDX file of a set. Give the folder that holds them.")
        if is_table(path):
            raise InputError(f"{path} is a table. Name its column of labels as data.label.")
        return read_npz(path, False if size else signals)


def _limit(rows: Tensor, y: Tensor, limit: int | None) -> Tensor:
    if limit is None or limit >= len(rows):
        return rows
    return rows[stratified_order(y[rows])[:limit].sort().values]
