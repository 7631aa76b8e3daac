"""Which files are read for the path that an auditor gives, and that all of their tensors come out."""

import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fedwitness.errors import InputError
from fedwitness.verification.loading.checkpoints import read_checkpoint
from fedwitness.verification.loading.limits import Budget

pytestmark = pytest.mark.filterwarnings("ignore")
MATRIX = torch.arange(24.0).view(4, 6)


def read(path):
    """The values of the tensors, the names of the files that were hashed, and the notes."""
    contents, folder = read_checkpoint(path, Budget({}))
    return [tensor.read() for tensor in contents.tensors.values()], folder.files_read, contents.notes


def save(tensors, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)
    return path


def unzipped(file):
    with zipfile.ZipFile(file) as archive:
        archive.extractall(file.with_name("found"))
    file.unlink()
    return file.with_name("found")


@pytest.mark.parametrize("within", ["..", ".", "best", "best/data.pkl"])
def test_an_unzipped_checkpoint(within, tmp_path):
    found = unzipped(
        save({"epoch": 2, "model": {"a": MATRIX.T, "b": MATRIX[1:].half()}}, tmp_path / "best.pt")
    )
    values, files, _ = read(found / within)
    torch.testing.assert_close(values, [MATRIX.T, MATRIX[1:].half()])
    assert files == ["byteorder", "data.pkl", "data/0", "data/1"]


def test_unzipped_torchscript_and_npz(tmp_path):
    layer = torch.nn.Linear(6, 4)
    torch.jit.script(layer).save(tmp_path / "script.pt")
    torch.testing.assert_close(read(unzipped(tmp_path / "script.pt"))[0], [layer.weight, layer.bias])
    (tmp_path / "arrays").mkdir()
    np.savez(tmp_path / "arrays/all.npz", *(MATRIX + number for number in range(12)))
    found = unzipped(tmp_path / "arrays/all.npz")
    torch.testing.assert_close(read(found)[0], [MATRIX + number for number in range(12)])
    assert read(found / "arr_3.npy")[1] == ["arr_3.npy"]


def test_an_unzipped_checkpoint_stays_in_its_folder(tmp_path):
    found = unzipped(save({"a": MATRIX}, tmp_path / "best.pt"))
    storage = found / "best/data/0"
    storage.symlink_to(storage.rename(tmp_path / "the auditor's own"))
    with pytest.raises(InputError, match="outside its folder"):
        read(found)
    storage.unlink()
    with pytest.raises(InputError, match="needs the file 'data/0'"):
        read(found)


@pytest.mark.parametrize(
    ("pattern", "beside"),
    [
        ("consolidated.0{}.pth", "optimizer.pt"),
        ("mp_rank_0{}_model_states.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ("mp_rank_0{}/model_optim_rng.pt", "mp_rank_00/distrib_optim.pt"),
        ("model-rank-{}-part-0.safetensors", "training_args.bin"),
        ("model_world_size_2_rank_{}.pt", "optim_world_size_2_rank_0.pt"),
    ],
)
def test_ranks_that_use_the_same_names(pattern, beside, tmp_path):
    save({"moment": torch.ones(3)}, tmp_path / beside)
    for rank, half in enumerate(MATRIX.chunk(2)):
        save({"weight": half.clone()}, tmp_path / pattern.format(rank))
    assert torch.cat(read(tmp_path)[0]).equal(MATRIX)


def test_a_ranks_part_of_a_dtensor(tmp_path):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        part = DTensor.from_local(MATRIX, init_device_mesh("cpu", (2,)), [Shard(0)])
        torch.testing.assert_close(read(save({"weight": part}, tmp_path / "leak.pt"))[0], [MATRIX])
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("pattern", ["client-{}-of-2.pt", "rank_{}.pt", "client-{}.pt"])
def test_a_named_file_does_not_bring_in_a_neighbours_model(pattern, tmp_path):
    for number in (1, 2):
        save({"weight": MATRIX * number}, tmp_path / pattern.format(number))
    values, files, _ = read(tmp_path / pattern.format(2))
    torch.testing.assert_close(values, [2 * MATRIX])
    assert files == [pattern.format(2)]


def test_a_named_shard_is_read_though_another_is_damaged(tmp_path):
    first, second = (save({str(n): MATRIX}, tmp_path / f"model-{n}-of-2.safetensors") for n in (1, 2))
    second.write_bytes(second.read_bytes()[:-8])
    _, files, notes = read(first)
    assert files == [first.name]
    assert notes[0].startswith("did not read the other shards: it is truncated")


def test_folders_below_the_one_that_was_named(tmp_path):
    top, outside = tmp_path / "leak", save({"a": MATRIX}, tmp_path / "own/model.pt")
    save({"a": MATRIX}, top / ".git/lfs/objects/ab")
    (top / "link").symlink_to(outside.parent)
    with pytest.raises(InputError, match="holds no checkpoint"):
        read(top)
    save({"a": MATRIX}, top / "out/checkpoint-5/model.safetensors")
    assert read(top)[2] == ["read the folder out/checkpoint-5"]
    save({"a": MATRIX}, top / "out/checkpoint-9/model.safetensors")
    with pytest.raises(InputError, match=r"\(out/checkpoint-5, out/checkpoint-9\). Name one"):
        read(top)


def test_the_search_below_a_folder_is_bounded(tmp_path):
    save({"a": MATRIX}, tmp_path.joinpath(*"d" * 60, "model.pt"))
    with pytest.raises(InputError, match="Name one"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["leak.pt", "leak.safetensors", "leak.npz"])
def test_complex_tensors_come_out_as_pairs(name, tmp_path):
    weight = torch.complex(MATRIX, -MATRIX.flip(0))
    np.savez(tmp_path / name, weight) if name.endswith("npz") else save({"a": weight}, tmp_path / name)
    torch.testing.assert_close(read(tmp_path / name)[0], [torch.view_as_real(weight)])
