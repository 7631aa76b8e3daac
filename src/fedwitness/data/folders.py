"""Folders of image files, a subfolder for each class."""

import logging
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np

from fedwitness.data.dataset import Examples
from fedwitness.data.image_files import SUFFIXES, read_images, with_depth
from fedwitness.data.labels import match_classes, number_classes
from fedwitness.encoding import Encoding, folded, listed
from fedwitness.errors import InputError

# Each in the order of preference.
TRAIN_WORDS = ("train", "training")
TEST_WORDS = ("test", "testing", "val", "valid", "validation", "eval", "dev")
LITTER = ("__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini")
UNREAD_PICTURES = (".cr2", ".dcm", ".dicom", ".dng", ".exr", ".heic", ".heif", ".jxl", ".nef", ".nii", ".svg")
MOST_LOST = 0.05  # of a class: a few strays change nothing

logger = logging.getLogger(__name__)


def read_folder(
    folder: Path, channels: int | None, size: tuple[int, int] | None, encoding: Encoding
) -> Examples:
    """Read CLASS/image files, directly or under a folder for each split."""
    splits = _splits(folder)
    names = [path.name for path in _subfolders(splits[0])]
    files: list[list[tuple[Path, int]]] = []
    for split in splits:
        if stray := _loose_images(split):
            raise InputError(f"{stray[0]} has no class. Put the images of each class in a subfolder.")
        groups = {group.name: found for group in _subfolders(split) if (found := image_files(group))}
        places = match_classes([*groups], names, str(split), str(splits[0]))
        files.append(
            [(file, at) for at, found in zip(places, groups.values(), strict=True) for file in found]
        )
    if not files[0]:
        _report_skipped(folder, set())
        raise InputError(f"{splits[0]} holds no IDX files and no class subfolders with images.")
    numbers, class_names = number_classes(np.array(names), str(splits[0]))
    labelled = [entry for split_files in files for entry in split_files]
    _report_skipped(folder, {file for file, _ in labelled})
    if encoding.format > 1:  # a run of format 1 goes on with the examples that it had
        _refuse_lost_pictures(splits)
    _doubt_the_classes(splits[0])
    paths, y = [file for file, _ in labelled], numbers[[at for _, at in labelled]]
    encoding = with_depth(encoding, paths)
    x = read_images(paths, channels, size, encoding)
    return Examples(x, y, len(labelled) - len(files[0]), class_names, encoding.bits)


def image_files(folder: Path) -> list[Path]:
    """Every image under the folder, in a fixed order."""
    return [file for file in _files(folder) if _is_image(file)]


def _splits(folder: Path) -> list[Path]:
    """The folder that holds the classes for training, and any that holds those for testing."""
    inside = _subfolders(folder)
    train, test = _split_named(inside, TRAIN_WORDS), _split_named(inside, TEST_WORDS)
    if train is None and test is None and len(inside) == 1 and not _loose_images(folder):
        # An archive unpacks into a folder of its own.
        deeper = _splits(inside[0])
        if deeper != inside or folded(inside[0].name) == folded(folder.name):
            return deeper
    if train is None and test and _subfolders(test) and not _loose_images(test):
        raise InputError(f"{folder} has {test.name}/ but no train/.")
    if train is None or (test is None and _loose_images(train)):  # a class of vehicles, not a split
        return [folder]
    return [_unwrapped(split) for split in (train, test) if split]


def _split_named(folders: list[Path], words: tuple[str, ...]) -> Path | None:
    """The folder whose name is one of `words`, or has one in it, as training_set does, and holds folders."""
    if exact := [each for word in words for each in folders if folded(each.name) == word]:
        return exact[0]
    for word in words:
        part = re.compile(rf"(?<![a-z]){word}(set|data|images|imgs)?(?![a-z])")
        named = [each for each in folders if part.search(folded(each.name))]
        named = [each for each in named if _subfolders(each) and not _loose_images(each)]
        if len(named) > 1:
            raise InputError(f"It is not clear which of {named[0]} and {named[1]} to use. Give one of them.")
        if named:
            return named[0]
    return None


def _unwrapped(split: Path) -> Path:
    inside = _subfolders(split)
    return inside[0] if [each.name for each in inside] == [split.name] and _subfolders(inside[0]) else split


def _doubt_the_classes(folder: Path) -> None:
    groups = _subfolders(folder)
    inner = {tuple(folded(each.name) for each in _subfolders(group)) for group in groups}
    if len(inner) == 1 and len(shared := inner.pop()) > 1 and not any(map(_loose_images, groups)):
        logger.warning(
            "%s: the classes are taken to be %s. If they are %s, give the folder that holds those.",
            *(folder, listed([group.name for group in groups]), listed(shared)),
        )


def _refuse_lost_pictures(splits: list[Path]) -> None:
    """Refuses a class that would lose many of its pictures. One beside a converted copy is not lost."""
    for group in (group for split in splits for group in _subfolders(split)):
        read = {file.stem for file in image_files(group)}
        lost = [f for f in _files(group) if f.suffix.lower() in UNREAD_PICTURES and f.stem not in read]
        if len(lost) > MOST_LOST * len(read):
            raise InputError(
                f"{group} has {len(lost):,} pictures in a format that is not read, such as {lost[0].name}. "
                "Convert them to PNG, or move them away."
            )


def _report_skipped(folder: Path, read: set[Path]) -> None:
    skipped = [file for file in _files(folder) if file not in read]
    unread = [file for file in skipped if not _is_image(file)]
    kinds = Counter(file.suffix.lower() or "no suffix" for file in unread).most_common(5)
    for files, why in (
        (unread, f"are of no image format that is read ({', '.join(f'{n} {kind}' for kind, n in kinds)})"),
        ([file for file in skipped if _is_image(file)], "are in neither the training nor the test folder"),
    ):
        if files:
            names = listed([str(file.relative_to(folder)) for file in files])
            logger.warning("%s: %d files %s, and are left out: %s.", folder, len(files), why, names)


def _files(folder: Path) -> list[Path]:
    """The files under a folder. Links are followed, except into a folder above them."""
    files, above = [], {str(folder): {folder.resolve(), *folder.resolve().parents}}
    for parent, children, names in os.walk(folder, onerror=_raise, followlinks=True):
        on_the_way = above.pop(parent) | {Path(parent).resolve()}
        children[:] = [n for n in children if _is_visible(n) and Path(parent, n).resolve() not in on_the_way]
        above |= {os.path.join(parent, name): on_the_way for name in children}  # noqa: PTH118 - as os.walk
        files += [Path(parent, name) for name in names if _is_visible(name)]
    return sorted(files)


def _raise(error: OSError) -> None:
    raise error


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _is_visible(path.name) and path.is_dir())


def _loose_images(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if _is_visible(p.name) and _is_image(p) and p.is_file())


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in LITTER


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES
