"""What an outside auditor needs to trace a leak, and nothing else."""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from fedwitness.errors import EvidenceError, FedwitnessError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.groups import run_folders
from fedwitness.evidence.head import head_path
from fedwitness.evidence.outputs import check_new_folder, write_folder
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import serialised
from fedwitness.evidence.stored_files import read_bytes
from fedwitness.evidence.timestamps import timestamps_of

MOST_PASSES = 50  # each copies only the rounds that ended during the one before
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


def export(folder: Path, out: Path, public_key: Path | None = None, incomplete: bool = False) -> None:
    """Copies the run to `out`, whole or not at all, and checks each file against the ledger.

    With `incomplete`, a model that is lost or damaged is left out.
    """
    out = check_new_folder(out, [folder])
    runs = [Evidence.open(each, public_key) for each in run_folders(folder)]
    if any(run.settings.privacy and run.start.training_data for run in runs):
        logger.warning(
            "This private run's ledger has format 1, and holds a digest of all its training data. Whoever "
            "reads the export can confirm a guess of that data, which the privacy guarantee does not cover."
        )
    files = (
        (run.folder.relative_to(folder) / name, content)
        for run in runs
        for name, content in _files(run, incomplete)
    )
    write_folder(out, chain([("README.txt", README.encode())], files))


def ledger_files(run: Evidence) -> Iterator[tuple[str, bytes]]:
    """The ledger as it was read, with its head and its timestamps."""
    yield paths.LEDGER, run.chain.content
    yield str(head_path(Path(paths.LEDGER))), run.chain.seal + b"\n"
    for each in timestamps_of(run, []):
        name = paths.timestamp_file(each.line)
        yield name, read_bytes(run.folder / name)


def _files(run: Evidence, incomplete: bool) -> Iterator[tuple[str, bytes]]:
    """The models come first, since a running server may prune one, and the ledger must then say so."""
    copied = 0
    for _ in range(MOST_PASSES):
        count = len(run.checkpoints)
        for number in reversed(range(copied, count)):  # the newest are the next to be pruned
            yield from _model(run, number, incomplete)
        if all(pruning.index < len(run.entries) for pruning in run.prunings.values()):
            break
        run, copied = run.reopened(), count
    else:
        raise InputError(f"{run.folder} is pruned faster than it can be copied. Stop the run, and try again.")
    yield from ledger_files(run)
    for name in run.start.files:
        if name not in paths.NOT_EXPORTED:
            yield name, run.fixed_file(name)
    yield paths.MARK_KEY, run.keys.secret.hex().encode() + b"\n"  # last, so that a killed export lacks it


def _model(run: Evidence, number: int, incomplete: bool) -> Iterator[tuple[str, bytes]]:
    name = paths.model_file(number)
    try:
        yield name, serialised(run.weights(number))
    except (FedwitnessError, FileNotFoundError) as error:
        may_replace = number == run.latest.model and (incomplete or not (run.folder / name).exists())
        if run.is_pruned(number):
            yield paths.kept_file(number), serialised(run.excerpt(number).tensors())
        elif may_replace and (spare := run.spare_of_latest()):
            yield name, serialised(spare)
        elif incomplete:
            logger.warning("%s The export lacks that model.", error)
        else:
            raise EvidenceError(
                f"{error} Put it back from a backup. With --incomplete the export does without it: other "
                "models' copies then trace, but `ledger verify` fails."
            ) from error
