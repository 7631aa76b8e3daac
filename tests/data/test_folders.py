"""Folders of images and arrays of signals, as sites keep them."""

import zlib

import numpy as np
import pytest
from PIL import Image

from fedwitness.certify.unlabelled import read_unlabelled
from fedwitness.data import load_dataset, load_local
from fedwitness.encoding import Encoding
from fedwitness.errors import InputError
from fedwitness.settings.task import DataSettings


def fill(root, *folders, suffix=".png"):
    """Two images in each folder, as bright as ten times its place."""
    for place, folder in enumerate(folders):
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(2):
            Image.new("L", (8, 8), 10 * place).save(root / folder / f"{number}{suffix}")
    return root


def read(root, *classes):
    return load_local(root, (1, 8, 8), len(classes) or None, Encoding(classes=classes))


def labels(data):
    """Of each folder that `fill` made for training."""
    places = (data.x_train[:, 0, 0, 0] / 10).round().tolist()
    return [label for _, label in sorted(set(zip(places, data.y_train.tolist(), strict=True)))]


@pytest.mark.parametrize(
    ("folders", "classes", "expected"),
    [
        (["normal", "Pneumonia"], ["normal", "pneumonia"], [0, 1]),
        ([" ZEBRA ", "e\u0301meu"], ["cat", "émeu", "zebra"], [2, 1]),
        (["zebra"], ["cat", "zebra"], [1]),
        (["a", "A", "b"], ["A", "B", "a"], [2, 0, 1]),
        (["1", "02"], ["1", "02", "other"], [0, 1]),
        (["1", "0"], ["cat", "zebra"], [1, 0]),
    ],
)
def test_a_sites_classes_take_the_federations_numbers(tmp_path, folders, classes, expected):
    assert labels(read(fill(tmp_path, *folders), *classes)) == expected


def test_an_unknown_class_is_refused(tmp_path):
    with pytest.raises(InputError, match="lacks: 'pnemonia'"):
        read(fill(tmp_path, "normal", "pnemonia"), "normal", "pneumonia")


def test_a_federation_without_names_says_how_the_site_numbered_them(tmp_path, caplog):
    load_local(fill(tmp_path, "normal", "Pneumonia"), (1, 8, 8), 2)
    assert "'Pneumonia', 'normal'" in caplog.text


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("TrainData", "Validation Images"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/train", "archive/val2017"),
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, train, test):
    data = read(fill(tmp_path, f"{train}/cats", f"{train}/dogs", f"{test}/Dogs"))
    assert labels(data) == [0, 1] and data.y_test.tolist() == [1, 1]


def test_classes_may_be_named_like_splits(tmp_path):
    assert labels(read(fill(tmp_path, "test_tube", "train_station"))) == [0, 1]


def test_parts_of_unknown_names_are_doubted(tmp_path, caplog):
    read(fill(tmp_path, "one/cats", "one/dogs", "two/cats", "two/dogs"))
    assert "If they are 'cats', 'dogs'" in caplog.text


def test_avif_wide_pgm_and_linked_folders_are_read(tmp_path, caplog):
    root = fill(tmp_path / "data", "a", "b", suffix=".avif")
    (root / "a" / "deep.pgm").write_bytes(b"P5 8 8 4095\n" + np.full(64, 4095, ">u2").tobytes())
    (root / "b" / "more").symlink_to(fill(tmp_path, "elsewhere") / "elsewhere")
    (root / "b" / "loop").symlink_to(root)
    data = read(root)
    assert data.y_train.tolist() == [0] * 3 + [1] * 4 and data.x_train[2].min() == 255
    assert not caplog.text


def test_what_is_left_out_is_counted_and_named(tmp_path, caplog):
    fill(tmp_path, "train/a", "train/b", "test/a", "val/a")
    for name in ("0.dcm", "Thumbs.db"):
        (tmp_path / "train" / "a" / name).touch()
    read(tmp_path)
    assert "(1 .dcm)" in caplog.text and "train/a/0.dcm" in caplog.text and "Thumbs" not in caplog.text
    assert "2 files are in neither" in caplog.text


RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def scans(root, pixels, count=2):
    for number in range(count):
        (root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / "ab"[number % 2] / f"{number}.png")
    return root


def at_depth(bits):
    return np.rint(RAMP / 255 * (2**bits - 1)).astype(np.uint16)


def test_a_class_does_not_lose_its_pictures_or_their_frames(tmp_path):
    (fill(tmp_path / "phone", "a", "b") / "b" / "photo.HEIC").touch()
    with pytest.raises(InputError, match=r"not read, such as photo\.HEIC"):
        read(tmp_path / "phone")
    for file in fill(tmp_path / "stacks", "a", "b", suffix=".tif").glob("*/*"):
        Image.new("L", (8, 8)).save(file, save_all=True, append_images=[Image.new("L", (8, 8), 9)])
    with pytest.raises(InputError, match="several frames"):
        read(tmp_path / "stacks")


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_scan_reads_as_its_8_bit_copy_and_a_dark_one_keeps_the_federations_depth(tmp_path, bits):
    server = load_dataset(DataSettings(path=scans(tmp_path / "server", at_depth(bits))))
    assert server.encoding.bits == bits and np.array_equal(server.x_train[0, 0], RAMP)
    dark = scans(tmp_path / "site", np.minimum(at_depth(bits), at_depth(bits)[1, 4]))
    assert load_local(dark, (1, 16, 16), 2, server.encoding).x_train.max() == 20
    assert read_unlabelled(dark / "a/0.png", (1, 16, 16), server.encoding)[0].max() == 20
    assert np.array_equal(load_local(tmp_path / "server", (1, 16, 16)).x_train[0, 0], RAMP)


@pytest.mark.parametrize(("bits", "own", "cause"), [(10, 12, "raise data.bits"), (16, 10, "nearly black")])
def test_scans_of_another_depth_than_the_federations_are_refused(tmp_path, bits, own, cause):
    with pytest.raises(InputError, match=cause):
        load_local(scans(tmp_path, at_depth(own), 20), (1, 16, 16), 2, Encoding(bits=bits))


def test_one_bright_file_does_not_blacken_the_rest(tmp_path):
    Image.fromarray(at_depth(16)).save(scans(tmp_path, at_depth(10), 20) / "a/hot.png")
    with pytest.raises(InputError, match=r"hot\.png uses 16 bits"):
        load_dataset(DataSettings(path=tmp_path))


def test_dim_16_bit_colour_is_refused(tmp_path):
    def chunk(content):
        return (len(content) - 4).to_bytes(4) + content + zlib.crc32(content).to_bytes(4)

    head = b"IHDR" + (1).to_bytes(4) * 2 + bytes([16, 2, 0, 0, 0])
    pixel = b"IDAT" + zlib.compress(b"\0" + (1023).to_bytes(2) * 3)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (head, pixel, b"IEND"))))
    with pytest.raises(InputError, match="16-bit colour"):
        read_unlabelled(tmp_path / "a.png", (3, 1, 1), Encoding())


@pytest.mark.parametrize(("ink", "seen"), [(0, 255 - RAMP), (255, RAMP)])
@pytest.mark.parametrize("colours", [1, 3])
def test_a_drawing_on_a_transparent_ground_stays_visible(tmp_path, ink, seen, colours):
    drawing = np.dstack([np.full_like(RAMP, ink)] * colours + [RAMP])
    assert np.array_equal(load_local(scans(tmp_path, drawing), (1, 16, 16)).x_train[0, 0], seen)


def test_a_run_of_the_first_format_reads_its_images_as_it_did(tmp_path):
    def read_as_then(name, pixels):
        return load_dataset(DataSettings(path=scans(tmp_path / name, pixels)), Encoding(format=1)).x_train

    assert read_as_then("scans", at_depth(12)).max() == 16
    assert read_as_then("drawings", np.dstack([0 * RAMP, RAMP])).max() == 0


@pytest.mark.parametrize("scale", [lambda x: x, lambda x: 200 * x, lambda x: x - 0.5])
def test_signals_keep_their_values(tmp_path, scale):
    x = scale(np.random.default_rng(0).random((10, 3, 64), np.float32))
    np.savez(tmp_path / "s.npz", x_train=x, y_train=np.arange(10) % 2, x_test=x[:2], y_test=[0, 1])
    for data in load_dataset(DataSettings(path=tmp_path / "s.npz")), load_local(tmp_path / "s.npz", (3, 64)):
        assert np.array_equal(data.x_train, x)


def test_the_setting_overrules_the_shape(tmp_path):
    np.savez(tmp_path / "s.npz", x=np.full((10, 8, 64), 0.5), y=np.arange(10) % 2)
    assert load_dataset(DataSettings(path=tmp_path / "s.npz", signals=False)).input_shape == (1, 8, 64)
