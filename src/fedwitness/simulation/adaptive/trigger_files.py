"""The optimised trigger of each round, kept in the run folder for a resumed run and for the researcher."""

import safetensors.torch
from safetensors import SafetensorError

from fedwitness.data.backdoor_triggers import Patch
from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import write_tensors

FOLDER = "attack"


def _name(round: int) -> str:
    return f"{FOLDER}/trigger-{round:06}.safetensors"


def save_trigger(run: Evidence, round: int, patch: Patch) -> None:
    """Store a round's trigger in the run folder."""
    (run.folder / FOLDER).mkdir(exist_ok=True)
    write_tensors(run.folder / _name(round), {"values": patch.values})


def load_trigger(run: Evidence, round: int, like: Patch) -> Patch:
    """Read a round's trigger back, or raise InputError."""
    path = run.folder / _name(round)
    try:
        values = safetensors.torch.load_file(path).get("values")
    except (OSError, SafetensorError):
        values = None
    if values is None or values.shape != like.values.shape:
        raise InputError(f"{path} is missing or damaged, and the attack cannot go on without its trigger.")
    return Patch(values)
