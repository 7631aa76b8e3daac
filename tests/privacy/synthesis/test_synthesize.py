import json

import numpy as np
import pytest
import torch
from PIL import Image

from fedwitness.data import DEMO_DATA, load_dataset, load_images
from fedwitness.privacy.synthesis import synthesize
from fedwitness.settings.task import DataSettings


def bars(count=600, classes=3):
    """Class c is a bright bar in the c-th pair of rows."""
    y = np.arange(count) % classes
    x = np.random.default_rng(0).integers(0, 40, (count, 8, 8), dtype=np.uint8)
    x[np.arange(count), 2 * y] = x[np.arange(count), 2 * y + 1] = 230
    return x, y


@pytest.fixture
def data(tmp_path):
    x, y = bars()
    np.savez(tmp_path / "data.npz", x=x, y=y)
    return tmp_path / "data.npz"


def test_the_command_writes_usable_images_a_sheet_and_its_guarantee(cli, data, tmp_path):
    out = tmp_path / "new folder" / "made.npz"
    result = cli("synthesize", data, "--epsilon", 8, "--out", out, "--json")
    told = json.loads(result.out)
    assert result.code == 0
    assert told["gain"] > 0.5
    assert {"epsilon", "delta", "top_k", "sigma", "queries"} <= told.keys()
    with np.load(out) as made:
        x, y = made["x_train"], made["y_train"]
        assert made["epsilon"] == told["epsilon"] <= 8
    assert (x.shape, x.dtype, np.bincount(y).tolist()) == ((600, 8, 8), np.uint8, [200] * 3)
    assert (x.reshape(600, 4, 16).mean(2).argmax(1) == y).mean() > 0.9
    assert load_dataset(DataSettings(path=out)).classes == 3
    assert load_images(out, (1, 8, 8), 50).shape == (50, 1, 8, 8)
    with Image.open(told["contact_sheet"]) as sheet:
        assert sheet.size == (16 * 58, 3 * 58)


def test_colour_images_and_class_names_are_kept_and_the_test_split_is_unused(cli, tmp_path):
    x, y = bars(90)
    x, names = np.stack([x, x // 2, 0 * x], -1), np.array(["cat", "ant", "bee"])[y]
    np.savez(tmp_path / "data.npz", x_train=x, y_train=names, x_test=x[:9], y_test=names[:9])
    options = ["--epsilon", 100, "--count", 12, "--size", 6, "--json"]
    result = cli("synthesize", tmp_path / "data.npz", "--out", tmp_path / "made.npz", *options)
    assert json.loads(result.out)["teachers"] == 72  # a fifth is held out for the trial
    with np.load(tmp_path / "made.npz") as made:
        x, y = made["x_train"], made["y_train"]
    assert x.shape == (12, 6, 6, 3)
    assert x[y == "cat"][:, 0, :, 0].mean() > 100 > x[y == "bee"][:, 0, :, 0].mean()
    assert x[..., 0].mean() > x[..., 2].mean() + 20


def test_the_user_hears_of_empty_classes_and_weak_budgets(cli, data, tmp_path):
    out = ["--out", tmp_path / "made.npz"]
    assert "classes [3" in cli("synthesize", data, *out, "--epsilon", 200, "--classes", 4).err
    weak = cli("synthesize", data, *out, "--epsilon", 0.01, "--unchecked")
    assert (weak.code, "mostly noise" in weak.err) == (0, True)


def test_images_that_teach_nothing_are_not_written_even_if_one_class_is_common(cli, tmp_path):
    x, _ = bars(1000)
    np.savez(tmp_path / "data.npz", x=0 * x, y=np.arange(1000) % 10 == 0)
    result = cli("synthesize", tmp_path / "data.npz", "--epsilon", 8, "--out", tmp_path / "made.npz")
    assert result.code == 2 and "teach too little" in result.err and "has spent epsilon 8" in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["data.npz"]


def test_the_user_hears_when_the_list_of_classes_comes_from_the_data(cli, data, tmp_path):
    command = ["synthesize", data, "--epsilon", 1, "--out", tmp_path / "made.npz", "--unchecked"]
    assert "highest label" in cli(*command).err
    assert "highest label" not in cli(*command, "--classes", 3).err


def test_the_command_runs_datalens_on_any_shape_and_says_what_it_left_out(cli, tmp_path):
    x, y = bars(34)
    np.savez(tmp_path / "data.npz", x=np.stack([x[:, :7, :5]] * 3, -1), y=y)
    options = ["--method", "datalens", "--teacher-width", 4, "--count", 257, "--json", "--unchecked"]
    result = cli(
        "synthesize", tmp_path / "data.npz", "--epsilon", 1, "--out", tmp_path / "made.npz", *options
    )
    told = json.loads(result.out)
    assert (told["method"], told["teachers"], told["queries"]) == ("datalens", 2, 480)
    assert "4 of the images" in result.err
    assert "mostly noise" in result.err
    with np.load(told["out"]) as made:
        assert made["x_train"].shape == (257, 7, 5, 3)
        assert np.bincount(made["y_train"]).tolist() == [86, 86, 85]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--epsilon", 0], "epsilon must be"),
        (["--epsilon", "nan"], "epsilon must be"),
        (["--delta", 1], "delta must"),
        (["--delta", 0.002], "under 1 / 600"),
        (["--epsilon", 0.01], "Nothing was spent"),
        (["--classes", 2], "labels must run from 0 to 1"),
        (["--count", 10**9], "2 GiB"),
        (["--device", "abacus"], "--device"),
        (["--out", "data.npz"], "would overwrite"),
        (["--method", "magic"], "magic"),
        (["--teacher-width", 8], "needs --method datalens"),
        (["--method", "datalens", "--classes", 101], "up to 100 classes"),
        (["--method", "datalens", "--teacher-width", 10**10], "--teacher-width"),
        (["--out", "."], "must name the .npz"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_lost(cli, data, monkeypatch, options, message):
    monkeypatch.chdir(data.parent)
    before = data.read_bytes()
    result = cli("synthesize", data, "--epsilon", 1, "--out", "made.npz", *options)
    assert (result.code, message in result.err) == (2, True), result.err
    assert (list(data.parent.iterdir()), data.read_bytes()) == ([data], before)


@pytest.mark.parametrize(("shape", "message"), [((9, 5), "table"), ((9, 200, 200), "--size")])
def test_data_that_is_not_small_images_is_refused(cli, tmp_path, shape, message):
    np.savez(tmp_path / "data.npz", x=np.zeros(shape, np.float32), y=np.arange(9) % 2)
    result = cli("synthesize", tmp_path / "data.npz", "--epsilon", 1, "--out", tmp_path / "made.npz")
    assert (result.code, message in result.err) == (2, True)


def test_a_single_image_is_enough_to_run():
    made = synthesize(torch.zeros((1, 1, 1, 1), dtype=torch.uint8), torch.tensor([0]), 1, 1.0)
    assert made.images.shape == (1, 1, 1, 1)
    assert made.mostly_noise


def test_thousands_of_teachers_teach_real_classes():
    data = load_dataset(DataSettings(path=DEMO_DATA, size=14, train_limit=4000))
    made = synthesize(data.x_train, data.y_train, 10, 10.0, count=1000)
    nearest = torch.cdist(data.x_test.flatten(1).float(), made.images.flatten(1).float()).argmin(1)
    assert made.guarantee.teachers == 4000
    assert (made.labels[nearest] == data.y_test).float().mean() > 0.55
