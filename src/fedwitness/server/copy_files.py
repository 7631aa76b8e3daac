"""Saving a copy as its holder would: a safetensors file, or for adapters a folder that PEFT loads."""

from pathlib import Path

import torch

from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.outputs import check_output
from fedwitness.evidence.recording import write_tensors
from fedwitness.evidence.run_files import RunFiles
from fedwitness.files import write_atomically
from fedwitness.models import adapters
from fedwitness.tensors import State


def check_destination(run: RunFiles, out: Path) -> None:
    """Raise InputError unless a copy of the run can be written to `out`, and would replace nothing else."""
    if not _is_folder(run, out):
        check_output(out, ".safetensors")
    elif not out.exists():
        check_output(out, out.suffix)
    elif not out.is_dir() or {path.name for path in out.iterdir()} - {adapters.CONFIG, adapters.WEIGHTS}:
        raise InputError(f"{out} holds something other than a released adapter, so it is left as it is.")


def write_copy(run: RunFiles, copy: State, out: Path) -> Path:
    """Save the copy in the model's own dtypes, and return its path."""
    copy = copy | {name: copy[name].to(getattr(torch, dtype)) for name, dtype in run.interface.narrow.items()}
    # safetensors has no complex128.
    copy = run.interface.as_complex(copy | {n: copy[n].float() for n in run.interface.complex if n in copy})
    if _is_folder(run, out):
        out.mkdir(mode=0o700, exist_ok=True)
        config, base = adapters.self_contained(run.fixed_file(paths.ADAPTER_CONFIG), run.base)
        write_atomically(out / adapters.CONFIG, config)
        whole = run.interface.with_aliases(base | run.adapter_rest() | copy)
        write_tensors(out / adapters.WEIGHTS, adapters.as_saved(whole))
    else:
        write_tensors(
            out, {adapters.saved_name(n): t for n, t in copy.items()} if run.shares_adapters else copy
        )
    return out


def _is_folder(run: RunFiles, out: Path) -> bool:
    return paths.ADAPTER_CONFIG in run.start.files and out.suffix != ".safetensors"
