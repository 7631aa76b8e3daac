"""What an outside auditor needs to trace a leak, and nothing else."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.groups import run_folders
from fedwitness.evidence.head import head_path
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import serialised
from fedwitness.files import sync_folder, write_atomically

WARNING = (
    "The export holds the run's marking key and its unmarked models. Whoever has it can forge any client's "
    "copy, or leak a model that traces to nobody. Give it to a trusted auditor only, and never to a client."
)
README = f"""\
Evidence from a fedwitness run, for an outside auditor.

Get the run's public-key.pem from a source that you trust, ideally one that had it before the leak. It is left
out of this folder on purpose: a key that comes with the evidence cannot vouch for it. Then:

    fedwitness ledger verify THIS_FOLDER --public-key public-key.pem
    fedwitness trace SUSPECT --run THIS_FOLDER --public-key public-key.pem --report report.html

A folder {paths.MODEL_CODE}/, if any, is the operator's Python code, which `trace` runs. Read it first.

{WARNING}
"""

logger = logging.getLogger(__name__)


def export(folder: Path, out: Path, public_key: Path | None = None) -> None:
    """Each file is checked against the ledger as it is copied. `out` appears whole or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. An export needs one of its own.")
    out = out.resolve()
    if out.is_relative_to(folder.resolve()):
        raise InputError(f"{out} is inside the run folder. Choose a place outside it.")
    runs = [Evidence.open(each, public_key) for each in run_folders(folder)]
    if any(run.settings.privacy and run.start.training_data for run in runs):
        logger.warning(
            "This private run's ledger has format 1, and holds a digest of all its training data. Whoever "
            "reads the export can confirm a guess of that data, which the privacy guarantee does not cover."
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.", suffix=".partial") as scratch:
        for run in runs:
            for name, content in _files(run):
                path = scratch / run.folder.relative_to(folder) / name
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_atomically(path, content)
        write_atomically(Path(scratch, "README.txt"), README.encode())
        Path(scratch).replace(out)
    sync_folder(out.parent)


def _files(run: Evidence) -> Iterator[tuple[Path, bytes]]:
    yield Path(paths.LEDGER), b"\n".join([*run.chain.lines, b""])
    yield head_path(Path(paths.LEDGER)), run.chain.seal + b"\n"
    yield Path(paths.MARK_KEY), run.keys.secret.hex().encode() + b"\n"
    for name in run.start.files:
        if name not in paths.NOT_EXPORTED:
            yield Path(name), run.fixed_file(name)
    for number in range(len(run.checkpoints)):
        yield Path(paths.model_file(number)), serialised(run.weights(number))
