"""Part of a model is placed, and the rest is listed."""

from collections import OrderedDict

import pytest
import torch
from leak_forms import FORMS, arrays_of, savez
from torch import nn

from fedwitness.errors import InputError
from fedwitness.verification.loading import load_suspect, suspect_from_tensors


def placed(suspect, truth):
    """What the only state lacks and the notes, once every tensor in it is seen to be the right one."""
    (state,) = suspect.states.values()
    for name in state:
        assert state.shape(name) == truth[name].shape
        torch.testing.assert_close(state[name], truth[name], msg=name)
    return {name for name in state.missing if "num_batches" not in name}, " | ".join(suspect.notes)


@pytest.mark.parametrize("gone", ["head.", "conv3.bias", "bn1.", "bn2.", "bn3.running_var", "conv1."])
def test_missing_tensors_are_named(gone, leaked, template):
    state = leaked.state_dict()
    suspect = suspect_from_tensors({n: t for n, t in state.items() if not n.startswith(gone)}, template)
    missing, notes = placed(suspect, state)
    assert missing == {name for name in state if name.startswith(gone) and "num_batches" not in name}
    assert gone in notes
    with pytest.raises(InputError, match=f"Running needs the whole model, and the file lacks .*{gone}"):
        suspect.whole_model("Running")


HEADS = {
    "convolution": lambda: nn.Conv2d(24, 10, 3),
    "two layers": lambda: nn.Sequential(nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 30)),
}


@pytest.mark.parametrize("form", ["state_dict", "renamed_layers", "stacked_prefixes"])
@pytest.mark.parametrize("head", HEADS)
def test_a_backbone_under_a_new_head(head, form, leaked, template, inputs, tmp_path):
    truth = leaked.state_dict()
    leaked.head = HEADS[head]()
    missing, notes = placed(load_suspect(FORMS[form](leaked, inputs, tmp_path / "suspect"), template), truth)
    assert missing == {"head.weight", "head.bias"}
    assert "not scored" in notes and "head.weight" in notes


def test_a_head_that_gained_classes_may_still_hold_its_mark(leaked, template):
    leaked.head = nn.Linear(24, 30)
    missing, notes = placed(suspect_from_tensors(leaked.state_dict(), template), leaked.state_dict())
    assert not missing and "widths that differ from the run's: head.weight" in notes


def test_a_backbone_saved_without_its_name(leaked, build):
    def split(model):
        return nn.Sequential(OrderedDict(backbone=model[:-1], head=model[-1])).state_dict()

    missing, notes = placed(suspect_from_tensors(leaked[:-1].state_dict(), split(build())), split(leaked))
    assert missing == {"head.weight", "head.bias"} and "renamed" not in notes


def test_blocks_that_were_removed_and_renumbered():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(6)))
    template = {name: t + 0.02 * torch.randn_like(t) for name, t in model.state_dict().items()}
    shorter = nn.Sequential(model[0], model[2], model[3], model[5])
    missing, _ = placed(suspect_from_tensors(shorter.state_dict(), template), model.state_dict())
    assert missing == {"1.weight", "1.bias", "4.weight", "4.bias"}


def test_a_list_that_stops_early(leaked, template, tmp_path):
    savez(tmp_path / "suspect", arrays_of(leaked)[:-2])
    missing, notes = placed(load_suspect(tmp_path / "suspect", template), leaked.state_dict())
    assert missing == {"head.weight", "head.bias"} and "head.weight" in notes


def test_an_ema_list_has_no_batch_norm_statistics(leaked, template, tmp_path):
    torch.save({"decay": 0.99, "shadow_params": list(leaked.parameters())}, tmp_path / "suspect")
    missing, notes = placed(load_suspect(tmp_path / "suspect", template), leaked.state_dict())
    assert missing == {name for name in template if "running" in name} and "bn1.running_mean" in notes


def test_a_missing_shard(leaked, template, inputs, tmp_path):
    folder = FORMS["shards"](leaked, inputs, tmp_path / "suspect")
    (folder / "model-00002-of-00003.safetensors").unlink()
    missing, notes = placed(load_suspect(folder, template), leaked.state_dict())
    assert "conv3.weight" in missing or "fc.weight" in missing or "conv2.weight" in missing
    assert "shards are missing: model-00002-of-00003.safetensors" in notes


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("fc.weight", torch.ones(24, 72, dtype=torch.int8)),
        ("fc.bias", torch.zeros(7)),
        ("conv3.weight", torch.ones(8, 8, 5, 5)),
    ],
)
def test_a_tensor_that_cannot_be_ours_is_left_out(name, tensor, leaked, template):
    state = leaked.state_dict()
    missing, notes = placed(suspect_from_tensors(state | {name: tensor}, template), state)
    assert name in missing and name in notes


def test_another_network_with_some_of_our_names_is_refused(template):
    other = nn.ModuleDict({"conv1": nn.Conv2d(1, 8, 3), "fc": nn.Linear(288, 50), "out": nn.Linear(50, 7)})
    with pytest.raises(InputError, match="different architecture"):
        suspect_from_tensors(other.state_dict(), template)


def test_masks_of_infinities_and_booleans_are_no_damage(leaked, template):
    masks = {"causal": torch.full((4, 4), -torch.inf).triu(1), "keep": torch.eye(4, dtype=torch.bool)}
    state = leaked.state_dict() | masks
    suspect = suspect_from_tensors({f"module.{name}": t for name, t in state.items()}, template | masks)
    assert placed(suspect, state) == (set(), "removed the prefix module.")


def test_a_damaged_decoy_does_not_hide_the_real_copy(leaked, template):
    decoy = template | {"head.weight": template["head.weight"] * torch.nan}
    suspect = suspect_from_tensors({"a": decoy, "b": leaked.state_dict()}, template)
    assert "left out the copy under a: it has only non-finite" in placed(suspect, leaked.state_dict())[1]
