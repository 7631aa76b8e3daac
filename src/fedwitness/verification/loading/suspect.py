"""From a path to whole models."""

import hashlib
import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.tensors import State


@dataclass(frozen=True)
class Suspect:
    states: dict[str, State]
    sha256: str
    form: str
    notes: tuple[str, ...]


def load_suspect(path: Path, template: Mapping[str, Tensor]) -> Suspect:
    try:
        content = path.read_bytes()
        if content[8:9] == b"{":
            found, form = safetensors.torch.load(content), "safetensors"
        else:
            found, form = torch.load(io.BytesIO(content), "cpu", weights_only=True), "PyTorch checkpoint"
    except Exception as error:
        raise InputError(f"{path} cannot be read as a checkpoint.") from error
    if missing := [name for name in template if name not in found]:
        raise InputError(f"{path} lacks {', '.join(missing)}.")
    state = {
        name: found[name].float() if t.is_floating_point() else found[name] for name, t in template.items()
    }
    return Suspect({"model": state}, hashlib.sha256(content).hexdigest(), form, ())
