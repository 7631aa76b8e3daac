"""A run's copies as their holder has them: in files, and with the names of their tensors."""

from contextlib import suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError

from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.shapes import blank, shapes_of
from fedwitness.models import adapters
from fedwitness.models.running import widened
from fedwitness.research.attacks.removal.leaker import Outline
from fedwitness.tensors import State
from fedwitness.verification.loading import load_suspect


def shared_blanks(run: Evidence) -> State:
    """Zeros in place of the tensors that the run's copies hold."""
    shapes = run.start.shapes or shapes_of(run.weights(run.latest.model))  # format 1 records none
    return blank({name: shapes[name] for name in run.start.tensors})


def outline_of(run: Evidence, seed: int) -> Outline:
    """Name the matrices of a run's copies, from its ledger. The model's code is not needed."""
    shared, layout = shared_blanks(run), run.layout
    names = [name for name in run.start.trainable if shared[name].ndim > 1]
    if layout:
        own = ((a.a, a.b) if (a := layout.adapters.get(n)) else (layout.weight(n),) for n in layout.layers)
        names = [name for each in own for name in each if name in shared]
    head = layout.weight(layout.head) if layout else next(reversed(names), None)
    return Outline(names, list(dict.fromkeys([*run.start.trainable, *names])), head, seed)


def read_copy(run: Evidence, path: Path) -> State:
    """Read a copy as `release` or an earlier attack wrote it, or else as `trace` would. It is widened."""
    shared = shared_blanks(run)
    state = _as_written(run, path, shared)
    if state is None and run.shares_adapters:
        raise InputError(
            f"{path} is not an adapter of this run. Give a folder or a .safetensors file as PEFT or "
            "`fedwitness release` saves one."
        )
    state = state or load_suspect(path, shared).whole_model(f"Attacking {path}")
    return {name: widened(tensor) for name, tensor in state.items()}


def _as_written(run: Evidence, path: Path, shared: State) -> State | None:
    """The file's tensors under the model's names, if it has every shared one as a plain tensor."""
    stored = State()
    with suppress(SafetensorError, OSError):
        stored = safetensors.torch.load_file(path / adapters.WEIGHTS if path.is_dir() else path)
    known, state = shared if run.shares_adapters else shared | run.blank_base, State()
    for name, like in known.items():
        keys = (name, adapters.saved_name(name), *adapters.as_saved({name: like}))
        if (key := next((key for key in keys if key in stored), None)) is not None:
            state |= run.interface.as_pairs({name: stored[key]})
    is_plain = all(
        (t.ndim, t.is_floating_point()) == (known[n].ndim, known[n].is_floating_point())
        for n, t in state.items()
    )
    return state if is_plain and shared.keys() <= state.keys() else None
