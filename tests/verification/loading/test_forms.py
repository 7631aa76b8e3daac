import hashlib
import zipfile

import pytest
import safetensors.torch
import torch
from leak_forms import EXACT, FORMS
from torch import nn

from fedwitness.models.builtin import preresnet
from fedwitness.verification.loading import load_suspect


def only_state(path, template):
    (state,) = map(dict, load_suspect(path, template).states.values())
    assert list(state) == list(template)
    assert [t.dtype for t in state.values()] == [t.dtype for t in template.values()]
    return state


@torch.no_grad()
def output_error(state, model, inputs):
    wanted = model(inputs)
    return float((torch.func.functional_call(model, state, inputs) - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_leaked_function(form, leaked, template, inputs, tmp_path):
    state = only_state(FORMS[form](leaked, inputs, tmp_path / "suspect"), template)
    assert output_error(template, leaked, inputs) > 0.3
    assert output_error(state, leaked, inputs) < (1e-4 if form in EXACT else 0.1)


@pytest.mark.parametrize("form", ["onnx", "flower_npz", "renamed_layers", "whole_model", "meaningless_names"])
def test_a_residual_network(form, inputs, tmp_path):
    torch.manual_seed(0)
    model = preresnet((1, 8, 8), 10, depths=(2, 1), bottleneck=False)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    model(inputs).square().mean().backward()
    optimiser.step()
    state = only_state(FORMS[form](model, inputs, tmp_path / "suspect"), model.state_dict())
    assert output_error(state, model.eval(), inputs) < 1e-4


@pytest.mark.parametrize("form", ["clean", "flower_npz", "renamed_layers", "onnx"])
def test_a_narrowed_layer_keeps_its_own_width(form, build, leaked, template, inputs, tmp_path):
    narrow, kept, state = build(width=5), [0, 2, 3, 6, 7], leaked.state_dict()
    state |= {name: t[kept] for name, t in state.items() if name.startswith(("conv1", "bn1")) and t.ndim}
    narrow.load_state_dict(state | {"conv2.weight": state["conv2.weight"][:, kept]})
    state = only_state(FORMS[form](narrow, inputs, tmp_path / "suspect"), template)
    assert output_error(state, narrow, inputs) < 1e-4


def test_a_fused_batch_norm_comes_back_as_an_identity(leaked, template, inputs, tmp_path):
    suspect = load_suspect(FORMS["fused_batch_norm"](leaked, inputs, tmp_path / "suspect"), template)
    assert suspect.states["model"]["bn1.weight"].eq(1).all()
    assert any("fused BatchNorm" in note for note in suspect.notes)


def test_distinct_copies_are_all_returned_with_the_average_last(leaked, template, tmp_path):
    torch.save({"ema": template, "model": leaked.state_dict()}, tmp_path / "suspect")
    states = load_suspect(tmp_path / "suspect", template).states
    assert list(states) == ["model", "ema"]
    assert torch.equal(states["model"]["fc.weight"], leaked.fc.weight)
    assert torch.equal(states["ema"]["fc.weight"], template["fc.weight"])


def test_decoy_models_cannot_crowd_out_the_real_one(build, leaked, template, tmp_path):
    decoys = {f"a{seed}": build(seed).state_dict() for seed in range(1, 7)}
    torch.save(decoys | {"z": leaked.state_dict()}, tmp_path / "suspect")
    assert next(iter(load_suspect(tmp_path / "suspect", template).states)) == "z"


def test_tied_weights_stored_once(tmp_path):
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))
    model[1].weight = model[0].weight
    template = {name: 2 * tensor for name, tensor in model.state_dict().items()}
    safetensors.torch.save_model(model, tmp_path / "suspect")
    assert torch.equal(only_state(tmp_path / "suspect", template)["1.weight"], model[0].weight)


def test_spectral_norm_and_old_weight_norm(leaked, template, inputs, tmp_path):
    nn.utils.parametrizations.spectral_norm(leaked.fc)
    nn.utils.spectral_norm(leaked.conv3)
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(leaked.head)
    torch.save(leaked.state_dict(), tmp_path / "suspect")
    assert output_error(only_state(tmp_path / "suspect", template), leaked.eval(), inputs) < 1e-4


def test_any_part_of_a_sharded_checkpoint_leads_to_the_whole(leaked, template, inputs, tmp_path):
    folder = FORMS["shards"](leaked, inputs, tmp_path / "suspect")
    index, shard = folder / "model.safetensors.index.json", folder / "model-00002-of-00003.safetensors"
    files = sorted(folder.glob("model*"))
    listing = "".join(f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n" for file in files)
    digests = {load_suspect(path, template).sha256 for path in (folder, index, shard)}
    assert digests == {hashlib.sha256(listing.encode()).hexdigest()}
    index.unlink()
    for path in (folder, shard):
        assert output_error(only_state(path, template), leaked, inputs) == 0


@pytest.mark.filterwarnings("ignore")
def test_torchs_default_onnx_exporter(leaked, template, inputs, tmp_path):
    torch.onnx.export(leaked, (inputs[:2],), tmp_path / "model.onnx", verbose=False)
    assert output_error(only_state(tmp_path / "model.onnx", template), leaked, inputs) < 1e-4


def test_the_digest_is_the_files_and_the_suffix_means_nothing(leaked, template, inputs, tmp_path):
    path = FORMS["clean"](leaked, inputs, tmp_path / "model.pt")
    suspect = load_suspect(path, template)
    assert (suspect.form, suspect.notes) == ("safetensors", ())
    assert suspect.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_file_saved_without_checksums(leaked, template, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(leaked.state_dict(), tmp_path / "suspect")
    finally:
        torch.serialization.set_crc32_options(True)
    with zipfile.ZipFile(tmp_path / "suspect") as archive:
        assert archive.testzip()
    assert torch.equal(only_state(tmp_path / "suspect", template)["fc.weight"], leaked.fc.weight)
