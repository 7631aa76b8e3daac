"""Marked copies that are to be certified in place of the unmarked models."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedwitness.errors import InputError
from fedwitness.evidence.entries import Copy
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State, digest
from fedwitness.verification.loading import load_suspect

Copies = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class GivenCopy:
    """A marked copy's weights, with its ledger entry."""

    entry: Copy
    weights: State


def open_copies(files: Copies, runs: list[Evidence]) -> dict[Evidence, GivenCopy]:
    """Load a copy for every run, or none. The files may come in any order: the ledgers say whose each is."""
    paths = [Path(files)] if isinstance(files, str | Path) else list(map(Path, files))
    if len(runs) > 1 and len(paths) == 1 and paths[0].is_dir():  # from `release --every-group`
        paths = sorted(paths[0].glob("*.safetensors")) or paths
    if not paths:
        return {}
    if len(paths) != len(runs):
        raise InputError(
            "Give --copy once: one run has one model."
            if len(runs) == 1
            else f"Give --copy once for each of the {len(runs)} runs. Their vote certifies no single copy."
        )
    found: dict[Evidence, GivenCopy] = {}
    for path in paths:
        run, copy = _identify(path, runs)
        if run in found:
            raise InputError(f"{path} is a second copy from {run.folder}. Give one from each run.")
        found[run] = copy
    return found


def _identify(path: Path, runs: list[Evidence]) -> tuple[Evidence, GivenCopy]:
    template = runs[0].weights(runs[0].latest.model)
    state = load_suspect(path, template).whole_model(f"Certifying {path}")
    weights = {name: state[name].to(tensor.dtype) for name, tensor in template.items()}
    fingerprint = digest(weights)
    for run in runs:
        entries = run.copies.where(digest=fingerprint)
        if entries and entries[-1].model == run.latest.model:
            return run, GivenCopy(entries[-1], weights)
        if entries:
            raise InputError(
                f"{path} is a copy of an earlier model of {run.folder}, and only the latest is certified. "
                "Make a copy of that with `fedwitness release`."
            )
    raise InputError(f"{path} is no copy that the ledger records. A changed copy has no certificate.")
