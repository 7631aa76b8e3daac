import gzip
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from leak_forms import FORMS, savez
from torch import nn

from fedwitness.errors import InputError
from fedwitness.verification.loading import load_suspect


@pytest.fixture
def path(tmp_path):
    return tmp_path / "suspect"


@pytest.fixture
def refused(path, template):
    def refused(cause, suspect=path):
        with pytest.raises(InputError) as error:
            [dict(state) for state in load_suspect(suspect, template).states.values()]
        message = str(error.value).replace(str(suspect), "")
        assert cause in message
        return message

    return refused


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<!doctype html><title>404</title>", "not a model file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "Git LFS pointer"),
        (gzip.compress(b"weights", mtime=0), "gzip"),
        (pickle.dumps({"epoch": 3}), "no tensors"),
        ((2**30).to_bytes(8, "little") + b"{}", "truncated"),
    ],
)
def test_files_that_are_no_model(content, cause, path, refused):
    path.write_bytes(content)
    refused(cause)


def test_paths_that_are_no_file(path, tmp_path, refused):
    refused("No such file")
    refused("holds no checkpoint", tmp_path)
    os.mkfifo(path)
    refused("not a regular file")


@pytest.mark.parametrize("form", ["clean", "state_dict", "old_style_torch", "flower_npz", "onnx"])
def test_truncated_files(form, leaked, inputs, path, refused):
    content = FORMS[form](leaked, inputs, path).read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])
    refused("truncated")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_matrix_with_no_finite_weight(value, leaked, path, refused):
    leaked.double().fc.weight.data[:] = value
    torch.save(leaked.state_dict(), path)
    refused("non-finite values (NaN or infinity) in fc.weight")


def test_another_architecture(path, refused):
    torch.save(nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 10)).state_dict(), path)
    refused("different architecture")


def test_integers_without_a_scale(template, path, refused):
    torch.save({name: t.mul(100).char() if t.ndim > 1 else t for name, t in template.items()}, path)
    refused("hold integers")


def test_a_folder_of_several_checkpoints(template, path, refused):
    path.mkdir()
    for name in ("a.pt", "b.pt"):
        torch.save(template, path / name)
    refused("several checkpoints (a.pt, b.pt)")


def test_a_suspect_cannot_point_outside_its_folder(template, path, tmp_path, refused):
    own = tmp_path / "own.safetensors"
    safetensors.torch.save_file(template, own)
    path.mkdir()
    (path / "model.safetensors").symlink_to(own)
    refused("cp -rL")
    for name in ("../own.safetensors", str(own), "model.safetensors"):
        (path / "index.json").write_text(json.dumps({"weight_map": {"fc.weight": name}}))
        refused("outside its folder")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def save_object_array(checkpoint, path):
    savez(path, [np.array([checkpoint], dtype=object)])


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda checkpoint, path: torch.save(checkpoint, path, _use_new_zipfile_serialization=False),
        lambda checkpoint, path: path.write_bytes(pickle.dumps(checkpoint)),
        save_object_array,
    ],
)
def test_code_in_a_pickle_never_runs(save, template, path, tmp_path):
    marker = tmp_path / "ran"
    save({"hook": Touch(marker), "state_dict": template}, path)
    suspect = load_suspect(path, template)
    assert not marker.exists()
    assert any("inert data" in note for note in suspect.notes)
    pickle.loads(pickle.dumps(Touch(marker)))
    assert marker.exists()


def test_a_files_control_characters_do_not_reach_messages(path, refused):
    torch.save({"\x1b[2Jweight": torch.ones(3, 3)}, path)
    assert "\x1b" not in refused("different architecture")


def test_an_oversized_file(path, refused):
    path.touch()
    os.truncate(path, 2**33)
    refused("bytes on disk")


def test_a_zip_bomb(path, refused):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("arr_0.npy", bytes(70 * 2**20))
    refused("after decompression")


def test_four_bytes_that_claim_to_be_a_terabyte(template, path, refused):
    torch.save(template | {"fc.weight": torch.ones(1).expand(2**19, 2**19)}, path)
    refused("tensor values")


def test_an_array_header_that_claims_a_terabyte(path, refused):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**38,)})
    path.write_bytes(header.getvalue())
    refused("tensor values")


def test_too_many_tensors(path, refused):
    safetensors.torch.save_file({str(i): torch.ones(1) for i in range(11_000)}, path)
    refused("tensors.")


def test_containers_that_nest_loop_or_multiply(path, refused):
    deep, wide, loop = [], [], []
    loop.append(loop)
    for _ in range(100):
        deep = [deep]
    for _ in range(30):
        wide = [wide, wide]
    for container, cause in ((deep, "levels deep"), (wide, "containers"), (loop, "contains itself")):
        path.write_bytes(pickle.dumps(container))
        refused(cause)
