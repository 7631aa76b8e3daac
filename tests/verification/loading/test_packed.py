"""Packed weights must read as the library that wrote them decodes them. packed/write.py made the layers."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from fedwitness.errors import InputError
from fedwitness.verification.loading import load_suspect, suspect_from_tensors
from fedwitness.verification.loading.limits import Budget
from fedwitness.verification.loading.packed import unpack
from fedwitness.verification.loading.state import explained
from fedwitness.verification.loading.stored import Stored
from fedwitness.verification.loading.tree import Contents

WRITTEN = load_file(Path(__file__).parent / "packed/layers.safetensors")
CASES = [name.removeprefix("outputs of ") for name in WRITTEN if name.startswith("outputs of ")]


def parts_of(case):
    return {name.replace(case, "fc"): part for name, part in WRITTEN.items() if name.startswith(f"{case}.")}


def unpacked(tensors):
    contents = Contents({name: Stored.of(tensor) for name, tensor in tensors.items()}, "")
    unpack(contents, Budget({}))
    return contents


def assert_decodes(weight, case):
    """Some libraries decode to bfloat16. A zero that is off by one step of 8 bits would differ by 2%."""
    wanted = WRITTEN[f"outputs of {case}"]
    assert (weight @ WRITTEN["inputs"] - wanted).norm() < 0.004 * wanted.norm()


@pytest.mark.parametrize("case", CASES)
def test_a_layer_reads_as_its_library_decodes_it(case):
    (weight,) = unpacked(parts_of(case)).tensors.values()
    assert weight.read().shape == weight.shape
    assert_decodes(weight.read(), case)


@pytest.mark.parametrize("case", ["mlx-4-bits-by-64", "gptq-act-order", "compressed-tensors-NVFP4A16"])
def test_from_a_file_from_shards_and_from_memory(case, tmp_path):
    parts = parts_of(case)
    template = {"fc.weight": unpacked(parts_of("gptq-v1-8-bits")).tensors["fc.weight"].read()}
    save_file(parts, tmp_path / "leak")
    (shards := tmp_path / "shards").mkdir()
    for number, (name, part) in enumerate(parts.items(), 1):
        save_file({name: part}, shards / f"model-{number:05}-of-{len(parts):05}.safetensors")
    files = [load_suspect(path, template) for path in (tmp_path / "leak", shards)]
    for suspect in (*files, suspect_from_tensors(parts, template)):
        (state,) = suspect.states.values()
        assert_decodes(state["fc.weight"], case)


def test_a_layer_that_is_off_centre_follows_the_files_version_of_gptq():
    layers = {f"{n}.{name}": part for n in range(3) for name, part in parts_of("gptq-v1-8-bits").items()}
    layers["0.fc.qweight"] = (layers["0.fc.qweight"].view(torch.uint8).clamp_min(1) - 1).view(torch.int32)
    read = {name: each.read() for name, each in unpacked(layers).tensors.items()}
    steps = (read["1.fc.weight"] - read["0.fc.weight"]) / layers["0.fc.scales"].T.repeat_interleave(32, 1)
    assert_decodes(read["1.fc.weight"], "gptq-v1-8-bits")
    assert float(steps.median()) == pytest.approx(1, abs=1e-3)


def test_compressed_tensors_in_activation_order():
    """Its older releases, which wrote most files, give each column's group."""
    parts, order = parts_of("compressed-tensors-3-bits"), torch.arange(128).flip(0)
    wanted = unpacked(parts).tensors["fc.weight"].read()
    parts |= {name: parts[name].flip(1) for name in ("fc.weight_scale", "fc.weight_zero_point")}
    weight = unpacked(parts | {"fc.weight_g_idx": order // 32}).tensors["fc.weight"].read()
    torch.testing.assert_close(weight, wanted)


@pytest.mark.parametrize("rows", [576, 960])
def test_float8_in_blocks_of_which_the_last_is_short(rows):
    weight, scales = torch.randn(rows, 200).to(torch.float8_e4m3fn), torch.rand(-(-rows // 128), 2)
    read = unpacked({"weight": weight, "weight_scale_inv": scales}).tensors["weight"].read()
    torch.testing.assert_close(read, weight.float() * torch.kron(scales, torch.ones(128, 128))[:rows, :200])


@pytest.mark.parametrize(
    "names",
    [
        ("fc.weight", "fc.weight_scale", "fc.weight_zero_point"),
        ("fc.weight", "fc.scales", "fc.zp"),
        ("fc.weight._data", "fc.weight._scale", "fc.weight._zero_point"),
        ("fc._weight_qdata", "fc._weight_scale", "fc._weight_zero_point"),
    ],
)
def test_integers_beside_their_scales(names):
    codes, scales, zeros = torch.randint(256, (4, 32)).byte(), torch.rand(4, 1), torch.randint(256, (4, 1))
    read = unpacked(dict(zip(names, (codes, scales, zeros), strict=True))).tensors
    torch.testing.assert_close(
        {name: t.read() for name, t in read.items()}, {"fc.weight": (codes - zeros) * scales}
    )


def test_an_unknown_packing_is_named_and_a_decoy_replaces_nothing():
    decoy, odd = torch.zeros(32, 128), {"odd.qweight": torch.zeros(3, 5, dtype=torch.int32)}
    contents = unpacked(parts_of("awq") | odd | {"fc.weight": decoy})
    assert_decodes(contents.tensors["fc.qweight"].read(), "awq")
    assert contents.tensors["fc.weight"].read() is decoy
    assert contents.notes[-1].endswith("unknown way: odd.qweight")


def test_the_unpacked_values_are_paid_for():
    words, scales = torch.zeros(1, dtype=torch.int32).expand(2**15, 32), torch.ones(2**15, 1)
    with pytest.raises(InputError, match="tensor values"):
        unpacked(
            {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor([2**15, 1024])}
        )


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sampled_from(CASES), st.data())
def test_parts_that_do_not_fit_are_left_or_refused_and_never_exceed_their_shape(case, data):
    parts = parts_of(case)
    name = data.draw(st.sampled_from(sorted(parts)))
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 4, 16, 32, 128]), max_size=3))
    dtype = data.draw(st.sampled_from([parts[name].dtype, torch.uint8, torch.int64, torch.float32]))
    parts[name] = torch.ones(shape).to(dtype)
    try:
        with explained("it"):
            shapes = [(each.shape, each.read().shape) for each in unpacked(parts).tensors.values()]
    except InputError:
        return
    assert all(said == real for said, real in shapes)
