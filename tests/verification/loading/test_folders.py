"""Folders as transformers, the hub's download cache and torch.distributed.checkpoint write them."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch.distributed import checkpoint
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

from fedwitness.errors import InputError
from fedwitness.verification.loading import load_suspect

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_holds(suspect, truth):
    (state,) = suspect.states.values()
    torch.testing.assert_close(
        dict(state),
        {name: t.float() if t.is_floating_point() else t for name, t in truth.items()},
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
def test_a_merged_model(kind, shard_size, language_model, tmp_path):
    model, template = language_model(kind)
    model = get_peft_model(model, LoraConfig(init_lora_weights=False)).merge_and_unload().bfloat16()
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    torch.save({"state": {0: {"exp_avg": torch.ones(3)}}}, tmp_path / "optimizer.pt")  # a Trainer's
    torch.save(template, tmp_path / "older.pt")
    suspect = load_suspect(tmp_path, template)
    assert_holds(suspect, model.state_dict())
    assert "did not read these other checkpoints in the folder: older.pt" in suspect.notes


def test_a_base_and_its_adapter_in_one_folder(language_model, tmp_path):
    model, template = language_model("llama")
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    truth = model.state_dict()
    get_peft_model(model, LoraConfig(target_modules=["v_proj"])).save_pretrained(tmp_path)
    suspect = load_suspect(tmp_path, template)
    assert_holds(suspect, truth)
    assert list(suspect.adapters["model"]) == [name for name in template if "v_proj" in name]


@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_download_cache(shard_size, is_shared, language_model, tmp_path):
    model, template = language_model("llama")
    snapshot, blobs = tmp_path / "models--a--b/snapshots/0abc", tmp_path / "models--a--b/blobs"
    model.save_pretrained(snapshot, max_shard_size=shard_size)
    digest = load_suspect(snapshot, template).sha256
    blobs.mkdir()
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.symlink_to(os.path.relpath(blob := file.rename(blobs / str(number)), snapshot))
        if is_shared:
            (store := tmp_path / "blobs" / f"{number:02}").mkdir(parents=True)
            blob.symlink_to(os.path.relpath(blob.rename(store / "hash"), blobs))
            (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1\n")
    for path in (snapshot, blobs.parent, *snapshot.glob("*.safetensors")):
        suspect = load_suspect(path, template)
        assert_holds(suspect, model.state_dict())
        assert suspect.sha256 == digest
    blobs = tmp_path / "blobs" if is_shared else blobs
    blobs.symlink_to(blobs.rename(tmp_path / "the auditor's own files"))
    with pytest.raises(InputError, match="outside its folder"):
        load_suspect(snapshot, template)


def save_distributed(state, folder, **options):
    checkpoint.save(state, storage_writer=checkpoint.FileSystemWriter(folder, **options), no_dist=True)
    return folder


@pytest.mark.parametrize("form", SerializationFormat)
def test_a_distributed_checkpoint(form, leaked, template, tmp_path):
    state = {"model": leaked.state_dict(), "epoch": 3}
    save_distributed(state, tmp_path, thread_count=2, serialization_format=form)
    for path in (tmp_path, tmp_path / ".metadata", tmp_path / "__0_1.distcp"):
        assert_holds(load_suspect(path, template), leaked.state_dict())


def test_a_distributed_checkpoint_that_lost_its_hidden_index(leaked, template, tmp_path):
    (save_distributed(leaked.state_dict(), tmp_path) / ".metadata").unlink()
    with pytest.raises(InputError, match=r"hidden file \.metadata"):
        load_suspect(tmp_path, template)


def save_pieces(state, folder, ranks, start=lambda rank, piece: rank * piece.shape[1]):
    """As HuggingFaceStorageWriter does with save_distributed, for matrices that are split by columns."""
    for rank in range(ranks):
        pieces = {name: t.tensor_split(ranks, 1)[rank].clone() for name, t in state.items() if t.ndim == 2}
        places = {name: {"saved_offsets": [0, start(rank, piece)]} for name, piece in pieces.items()}
        if not rank:
            pieces = state | pieces
            places = {name: {"saved_offsets": [0] * t.ndim} for name, t in pieces.items()}
        about = {"DCP_SHARDING_INFO": json.dumps(places)}
        save_file(pieces, folder / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors", about)


def test_pieces_in_safetensors(leaked, template, tmp_path):
    save_pieces(leaked.state_dict(), tmp_path, 3)
    by_torch = {name: torch.zeros_like(tensor) for name, tensor in template.items()}
    checkpoint.load(by_torch, storage_reader=checkpoint.HuggingFaceStorageReader(tmp_path), no_dist=True)
    assert torch.equal(by_torch["fc.weight"], leaked.fc.weight)
    for path in (tmp_path, *tmp_path.iterdir()):
        assert_holds(load_suspect(path, template), by_torch)


@pytest.mark.parametrize(("start", "cause"), [(2**40, "tensor values"), (-1, "damaged"), (0.5, "damaged")])
def test_a_piece_cannot_claim_any_place(start, cause, leaked, template, tmp_path):
    save_pieces(leaked.state_dict(), tmp_path, 2, lambda rank, piece: start)
    with pytest.raises(InputError, match=cause):
        load_suspect(tmp_path, template)


def save_by_two_ranks(state, folder):
    """Each rank holds half the rows of every matrix, as under FSDP. Rank 0 joins their indexes."""
    joined = None
    for rank in (0, 1):
        halves = {name: t.chunk(2)[rank].clone() for name, t in state.items() if t.ndim > 1}
        own = save_distributed(halves if rank else state | halves, folder / str(rank))
        index = checkpoint.FileSystemReader(own).read_metadata()
        shutil.move(own / "__0_0.distcp", folder / f"__{rank}_0.distcp")
        joined = joined or index
        for key, place in list(index.storage_data.items()) if rank else ():
            start = torch.Size([len(halves[key.fqn]), *key.offset[1:]])
            place.relative_path = "__1_0.distcp"
            joined.storage_data[MetadataIndex(key.fqn, start)] = place
            joined.state_dict_metadata[key.fqn].size = state[key.fqn].shape
            joined.state_dict_metadata[key.fqn].chunks.append(
                ChunkStorageMetadata(start, halves[key.fqn].shape)
            )
    (folder / ".metadata").write_bytes(pickle.dumps(joined))


def test_tensors_that_are_split_between_ranks(leaked, template, tmp_path):
    save_by_two_ranks(leaked.state_dict(), tmp_path)
    by_torch = {name: torch.zeros_like(tensor) for name, tensor in template.items()}
    checkpoint.load(by_torch, checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(by_torch["fc.weight"], leaked.fc.weight)
    assert_holds(load_suspect(tmp_path, template), by_torch)
    (tmp_path / "__1_0.distcp").unlink()
    suspect = load_suspect(tmp_path, template)
    kept, lost = suspect.states["model"]["fc.weight"].chunk(2)
    assert torch.equal(kept, leaked.fc.weight[:12]) and not lost.any()
    assert any("missing" in note and "__1_0.distcp" in note for note in suspect.notes)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_distributed_checkpoints_index_is_not_trusted(leaked, template, tmp_path):
    folder = save_distributed(leaked.state_dict(), tmp_path / "suspect")
    index = checkpoint.FileSystemReader(folder).read_metadata()
    index.planner_data = Touch(tmp_path / "ran")
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    assert_holds(load_suspect(folder, template), leaked.state_dict())
    assert not (tmp_path / "ran").exists()
    shutil.copy(folder / "__0_0.distcp", tmp_path)
    next(iter(index.storage_data.values())).relative_path = "../__0_0.distcp"
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(InputError, match="outside its folder"):
        load_suspect(folder, template)
