"""Saving a copy as its holder would: a safetensors file, or for adapters a folder that PEFT loads."""

from pathlib import Path

import torch

from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.outputs import check_output
from fedwitness.evidence.recording import Recorder, write_tensors
from fedwitness.files import write_atomically
from fedwitness.models import adapters
from fedwitness.tensors import State


def check_destination(run: Recorder, out: Path) -> None:
    """Raise InputError unless a copy of the run can be written to `out`, and would replace nothing else."""
    if not _is_folder(run, out):
        check_output(out, ".safetensors")
    elif not out.exists():
        check_output(out, out.suffix)
    elif not out.is_dir() or {path.name for path in out.iterdir()} - {adapters.CONFIG, adapters.WEIGHTS}:
        raise InputError(f"{out} holds something other than a released adapter, so it is left as it is.")


def write_copy(run: Recorder, copy: State, out: Path) -> Path:
    """Save the copy in the model's own dtypes, and return its path."""
    copy = copy | {name: copy[name].to(getattr(torch, dtype)) for name, dtype in run.interface.narrow.items()}
    # safetensors has no complex128.
    copy = run.interface.as_complex(copy | {n: copy[n].float() for n in run.interface.complex if n in copy})
    if as_folder := _is_folder(run, out):
        out.mkdir(mode=0o700, exist_ok=True)
        write_atomically(out / adapters.CONFIG, run.fixed_file(paths.ADAPTER_CONFIG))
    named = {adapters.saved_name(name): t for name, t in copy.items()} if run.shares_adapters else copy
    write_tensors(out / adapters.WEIGHTS if as_folder else out, named)
    return out


def _is_folder(run: Recorder, out: Path) -> bool:
    return run.shares_adapters and out.suffix != ".safetensors"
