import copy
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

from fedwitness.errors import InputError
from fedwitness.models import build_model, loss_and_accuracy
from fedwitness.models.builtin import BUILT_IN
from fedwitness.settings.task import ModelSettings
from fedwitness.tensors import digest, trainable_names

SHAPE = (1, 8, 8)


def build(seed=0, **settings):
    return build_model(ModelSettings(**settings), SHAPE, 3, seed)


def from_source(folder, body, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "net.py").write_text(f"from torch import nn\ndef make():\n    {body}\n")
    return build(factory="net:make", folder=folder, **settings)


@pytest.mark.parametrize(
    ("name", "shape", "millions"),
    [
        ("softmax", (784,), 0.00785),
        ("small-cnn", (1, 28, 28), 0.417),
        ("digits-cnn", (3, 28, 28), 14.22),
        ("preresnet-18", (3, 8, 8), 11.17),
        ("preresnet-50", (3, 8, 8), 23.52),
    ],
)
def test_built_in_models_have_their_usual_sizes(name, shape, millions):
    with torch.device("meta"):
        model = BUILT_IN[name](shape, 10)
        assert model(torch.zeros(2, *shape)).shape == (2, 10)
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, rel=2e-3)


def test_the_seed_fixes_the_weights_and_spares_the_global_generator():
    before = torch.get_rng_state()
    first, again, other = (digest(build(seed).state_dict()) for seed in (1, 1, 2))
    assert first == again != other and torch.equal(before, torch.get_rng_state())


def test_factories_of_one_name_in_two_folders_stay_apart(tmp_path):
    path = list(sys.path)
    for width in (3, 4):
        (tmp_path / str(width)).mkdir()
        (tmp_path / str(width) / "sizes.py").write_text(f"WIDTH = {width}")
    body = "import sizes; return nn.Sequential(nn.Flatten(), nn.Linear(64, sizes.WIDTH))"
    assert [from_source(tmp_path / name, body)[1].out_features for name in "343"] == [3, 4, 3]
    assert sys.path == path


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 1", "returned int"),
        ("raise SystemExit('no GPU')", "SystemExit: no GPU"),
        ("import absent_package", "No module named 'absent_package'"),
        ("return nn.Linear(5, 3)", "does not accept"),
        ("return nn.Identity()", "one row of class scores"),
        ("return nn.Sequential(nn.Flatten(), nn.Linear(64, 2))", "2 outputs, but the data has 3"),
    ],
)
def test_an_unusable_factory_is_refused_with_the_cause(body, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        from_source(tmp_path, body)


def test_a_missing_module_names_the_folder_searched(tmp_path):
    with pytest.raises(InputError, match="has no module nowhere"):
        build(factory="nowhere:make", folder=tmp_path)


@pytest.mark.parametrize(
    "save",
    [
        safetensors.torch.save_file,
        torch.save,
        lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path),
        lambda state, path: torch.save({f"module.{name}": t for name, t in state.items()}, path),
    ],
)
def test_starting_weights(save, tmp_path):
    state = build(seed=5).state_dict()
    save(state, tmp_path / "weights.bin")
    assert digest(build(weights=tmp_path / "weights.bin").state_dict()) == digest(state)


@pytest.mark.parametrize(
    ("content", "cause"), [(nn.Linear(2, 2), "never loaded"), ({"w": torch.ones(1)}, "do not fit")]
)
def test_unusable_starting_weights(content, cause, tmp_path):
    torch.save(content, tmp_path / "weights.pt")
    with pytest.raises(InputError, match=cause):
        build(weights=tmp_path / "weights.pt")


def test_a_frozen_backbone_keeps_its_statistics_too(tmp_path):
    body = "return nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(64, 3))"
    model = copy.deepcopy(from_source(tmp_path, body, freeze_backbone=True))
    before = digest(model.state_dict())
    model.train()
    model(torch.rand(4, *SHAPE))
    assert trainable_names(model) == ["3.weight", "3.bias"] and digest(model.state_dict()) == before


def test_scoring_covers_every_batch_and_restores_the_mode():
    model, labels = nn.Sequential(nn.Dropout(0.9)), torch.arange(300) % 2
    scores = torch.tensor([3.0, 1.0]).log().expand(300, 2)
    loss, accuracy = loss_and_accuracy(model, scores, labels)
    assert accuracy == 0.5 and loss == pytest.approx(-torch.tensor([0.75, 0.25]).log().mean())
    assert model[0].training
