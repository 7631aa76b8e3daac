"""One small data set, saved in the ways that people really save one."""

import gzip
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedwitness.data import as_inputs, load_dataset, load_images, load_local
from fedwitness.errors import InputError
from fedwitness.settings.task import DataSettings

X = np.random.default_rng(0).integers(0, 256, (30, 8, 6), dtype=np.uint8)
Y = np.arange(30) % 3
NAMES = np.array(["ant", "bée", "cow"])


def load(path, **settings):
    return load_dataset(DataSettings(path=path, **settings))


def archive(path, x=X, y=Y, keys="x_train y_train x_test y_test"):
    np.savez(path, **dict(zip(keys.split(), (x[:24], y[:24], x[24:], y[24:]), strict=True)))
    return path


def assert_is_the_set(data):
    assert data.x_train.dtype == torch.uint8 and data.y_train.dtype == torch.int64
    assert (len(data.y_train), data.input_shape, data.classes) == (24, (1, 8, 6), 3)
    images, labels = torch.cat([data.x_train, data.x_test]), torch.cat([data.y_train, data.y_test])
    found = [(image.numpy().tobytes(), int(label)) for image, label in zip(images, labels, strict=True)]
    assert sorted(found) == sorted(zip((image.tobytes() for image in X), Y.tolist(), strict=True))


ARCHIVES = {
    "plain": {},
    "nhwc": {"x": X[..., None]},
    "nchw": {"x": X[:, None]},
    "unit floats": {"x": X / 255},
    "half floats": {"x": (X / 255).astype(np.float16)},
    "floats to 255": {"x": X.astype(np.float32)},
    "big-endian": {"x": X.astype(">i4"), "y": Y.astype(">i8")},
    "fortran order": {"x": np.asfortranarray(X)},
    "opaque alpha": {"x": np.stack([X, np.full_like(X, 255)], -1)},
    "label column": {"y": Y[:, None]},
    "float labels": {"y": Y.astype(float)},
    "one-hot": {"y": np.eye(3)[Y]},
    "labels as text": {"y": Y.astype(str)},
    "named classes": {"y": NAMES[Y]},
    "scikit-learn keys": {"keys": "X_train Y_train X_test Y_test"},
    "medmnist keys": {"keys": "train_images train_labels val_images val_labels"},
    "camel keys": {"keys": "trainX trainY testX testY"},
}


@pytest.mark.parametrize("form", ARCHIVES)
def test_an_archive_in_any_usual_form(form, tmp_path):
    assert_is_the_set(load(archive(tmp_path / "set.npz", **ARCHIVES[form])))


def test_without_a_test_split_a_fixed_stratified_fifth_is_held_out(tmp_path):
    np.savez(tmp_path / "set.npz", X, Y)
    data = load(tmp_path / "set.npz")
    assert_is_the_set(data)
    assert data.y_test.bincount().tolist() == [2, 2, 2]
    assert torch.equal(data.x_test, load(tmp_path / "set.npz").x_test)


REFUSED = {
    "normalised": ({"x": (X - 128.0) / 50}, "leave any normalisation to the model"),
    "16 bits": ({"x": X * 257.0}, "pixels from"),
    "mixed scales": ({"x": np.concatenate([X[:24], X[24:] / 255])}, "one split scaled"),
    "nan": ({"x": X * np.nan}, "NaN"),
    "flattened": ({"x": np.resize(X, (30, 64))}, "flattened 8x8"),
    "unclear channels": ({"x": np.resize(X, (30, 3, 8, 3))}, "which axis"),
    "short labels": ({"y": Y[:-1]}, "5 labels"),
    "negative label": ({"y": Y - 1}, "whole numbers"),
    "regression": ({"y": Y / 4}, "whole numbers"),
    "objects": ({"y": Y.astype(object)}, "never loaded"),
    "unknown keys": ({"keys": "a b c d"}, "holds a, b, c, d"),
    "no labels": ({"keys": "x_train b x_test y_test"}, "no labels"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_an_unusable_archive_is_refused_with_the_cause(form, tmp_path):
    options, cause = REFUSED[form]
    with pytest.raises(InputError, match=cause):
        load(archive(tmp_path / "set.npz", **options))


@given(st.integers(0, 10**6), st.binary(min_size=1, max_size=4), st.booleans())
def test_a_damaged_archive_is_refused_or_still_right(tmp_path_factory, at, noise, cut):
    path = archive(tmp_path_factory.mktemp("damaged") / "set.npz")
    content = path.read_bytes()
    at %= len(content)
    path.write_bytes(content[:at] + (b"" if cut else noise + content[at + len(noise) :]))
    try:
        data = load(path)
    except InputError as error:
        assert "set.npz" in str(error)
    else:
        assert_is_the_set(data)


def test_labels_of_minus_one_and_one_are_two_classes_even_at_a_site_with_one(tmp_path):
    server = load(archive(tmp_path / "set.npz", y=2 * (Y % 2) - 1))
    assert server.encoding.classes == ("-1", "1") and server.y_train.tolist() == (Y[:24] % 2).tolist()
    for label, number in ((-1, 0), (1, 1)):
        site = load_local(archive(tmp_path / "site.npz", y=0 * Y + label), (1, 8, 6), 2, server.encoding)
        assert site.y_train.unique().tolist() == [number]


def test_a_table_keeps_its_values(tmp_path):
    table = np.linspace(-500, 500, 150).reshape(30, 5)
    data = load(archive(tmp_path / "set.npz", table))
    torch.testing.assert_close(as_inputs(data.x_train), torch.tensor(table[:24]).float())


def idx(array):
    shape = b"".join(size.to_bytes(4) for size in array.shape)
    return bytes([0, 0, 8, array.ndim]) + shape + array.astype(np.uint8).tobytes()


def idx_folder(folder, pattern="{}-{}-idx{}-ubyte", pack=bytes, splits=("train", "t10k"), x=X, y=Y):
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in zip(splits, (slice(24), slice(24, None)), strict=True):
        for role, array in (("images", x), ("labels", y)):
            (folder / pattern.format(split, role, array.ndim)).write_bytes(pack(idx(array[rows])))
    return folder


@pytest.mark.parametrize(
    ("pattern", "pack"),
    [
        ("{}-{}-idx{}-ubyte", bytes),
        ("{}-{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-{}-idx{}-ubyte.gz", bytes),
        ("{}-{}.idx{}-ubyte", bytes),
    ],
)
def test_idx_files(pattern, pack, tmp_path):
    assert_is_the_set(load(idx_folder(tmp_path, pattern, pack)))


@pytest.mark.parametrize(
    ("pack", "cause"),
    [
        (lambda content: content[:-1], "cut short"),
        (lambda content: gzip.compress(content)[:-9], "damaged gzip"),
        (lambda content: b"<html>" + content, "not an IDX file"),
    ],
)
def test_damaged_idx_files(pack, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load(idx_folder(tmp_path, pack=pack))


@pytest.mark.parametrize(
    ("name", "split", "first"), [("EMNIST", "balanced", 0), ("emnist_letters", "letters", 1)]
)
def test_emnist_by_name_is_upright_and_numbered_from_zero(name, split, first, tmp_path):
    pattern = f"emnist-{split}-{{}}-{{}}-idx{{}}-ubyte"
    idx_folder(tmp_path / "EMNIST/raw", pattern, splits=("train", "test"), x=X.swapaxes(1, 2), y=Y + first)
    assert_is_the_set(load_dataset(DataSettings(name=name, download_to=tmp_path)))


def test_torchvision_names_ignore_case_and_punctuation(tmp_path):
    idx_folder(tmp_path / "FashionMNIST/raw")
    assert_is_the_set(load_dataset(DataSettings(name="FashionMNIST", download_to=tmp_path)))
    with pytest.raises(InputError, match=r"No data set is named.*cifar10"):
        load_dataset(DataSettings(name="cifar"))


def image_folder(folder, suffix="png", convert=Image.fromarray, test="test", **options):
    for at, (image, label) in enumerate(zip(X, Y, strict=True)):
        path = folder / ("train" if at < 24 else test) / NAMES[label] / f"{at}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        convert(image).save(path, **options)
    return folder


def _turned_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


FOLDERS = {
    "png": {},
    "upper-case bmp": {"suffix": "BMP"},
    "val": {"test": "Val"},
    "16 bits": {"convert": lambda x: Image.fromarray(x.astype(np.uint16) * 257)},
    "with alpha": {"convert": lambda x: Image.fromarray(x).convert("LA")},
    "turned": {"convert": lambda x: Image.fromarray(np.rot90(x)), "exif": _turned_exif()},
}


@pytest.mark.parametrize("form", FOLDERS)
def test_image_folders_with_what_desktops_leave_in_them(form, tmp_path):
    image_folder(tmp_path, **FOLDERS[form])
    for junk in (".DS_Store", "train/ant/._0.png", "train/ant/Thumbs.db", "train/__MACOSX/ant/0.png"):
        (tmp_path / junk).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / junk).write_bytes(b"junk")
    assert_is_the_set(load(tmp_path))


def _png(size):
    content = io.BytesIO()
    Image.new("RGB", size).save(content, "png")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("train/ant/bad.png", b"junk", "bad.png is not a readable image"),
        ("train/ant/big.png", _png((9, 9)), "Set data.size"),
        ("train/loose.png", _png((6, 8)), "loose.png has no class"),
        ("test/dog/0.png", _png((6, 8)), "lacks: 'dog'"),
    ],
    ids=["damaged", "size", "loose", "new class"],
)
def test_an_unusable_image_is_named(name, content, cause, tmp_path):
    path = image_folder(tmp_path) / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        load(tmp_path)


def test_domains_are_brought_to_one_shape_and_limited_each(tmp_path):
    colour = np.full((30, 12, 12, 3), (200, 100, 0), np.uint8)
    domains = [archive(tmp_path / "grey.npz"), archive(tmp_path / "colour.npz", colour)]
    with pytest.raises(InputError, match=r"set data\.size"):
        load_dataset(DataSettings(domains=domains))

    data = load_dataset(DataSettings(domains=domains, size=8, train_limit=6))
    assert data.input_shape == (3, 8, 8) and data.domain_train.tolist() == [0] * 6 + [1] * 6
    assert data.y_train.bincount().tolist() == [4, 4, 4]
    assert data.x_train[-1, :, 0, 0].tolist() == [200, 100, 0]
    assert load(domains[1], channels=1).x_train.unique().tolist() == [118]


def test_a_sites_data_is_fitted_to_the_federation(tmp_path):
    path = archive(tmp_path / "set.npz")
    assert load_local(path, (3, 4, 4), classes=5).x_train.shape == (24, 3, 4, 4)
    with pytest.raises(InputError, match="has label 2"):
        load_local(path, (1, 8, 6), classes=2)
    with pytest.raises(InputError, match="names 3 classes and the federation has 5"):
        load_local(image_folder(tmp_path / "images"), (1, 8, 6), classes=5)


def test_unlabelled_images_come_from_any_source(tmp_path):
    for source in (archive(tmp_path / "a.npz"), idx_folder(tmp_path / "b"), image_folder(tmp_path / "c")):
        images = load_images(source, (1, 8, 6), limit=5)
        assert len({image.numpy().tobytes() for image in images} & {image.tobytes() for image in X}) == 5


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent"):
        load(tmp_path / "absent.npz")
