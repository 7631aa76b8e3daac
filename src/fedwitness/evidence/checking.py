"""The thorough check of a run folder or an export: every signature and every stored file."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.entries import Copy, Enrolment
from fedwitness.evidence.origins import id_of, origin_of
from fedwitness.evidence.public_keys import load_public_keys
from fedwitness.evidence.receipts import check_receipts
from fedwitness.evidence.run_folder import RunFolder, load_signing_key
from fedwitness.evidence.stored_files import lines_of
from fedwitness.evidence.timestamps import Roots, timestamp_files, timestamps_of
from fedwitness.tensors import digest

MAX_PROBLEMS_LISTED = 20


@dataclass(frozen=True)
class Checked:
    """What a thorough check of one run found."""

    folder: str
    entries: int
    rounds: int
    clients: int
    copies: int
    receipts: int
    models: int
    pruned: int
    timestamps: int
    head: str
    public_key: str
    torn_last_line: bool


def check_everything(run: RunFolder, roots: Roots | None = None) -> Checked:
    """Check every signature and stored file, and raise an EvidenceError that names each fault."""
    problems = []
    for check in _checks(run, roots or []):
        try:
            check()
        except EvidenceError as error:
            problems.append(str(error))
    if problems := list(dict.fromkeys(problems)):
        more = len(problems) - MAX_PROBLEMS_LISTED
        raise EvidenceError("\n".join(problems[:MAX_PROBLEMS_LISTED] + [f"And {more} more."] * (more > 0)))
    return Checked(
        folder=str(run.folder),
        entries=len(run.entries),
        rounds=run.latest.round,
        clients=len(run.clients),
        copies=len(run.copies),
        receipts=check_receipts(run),
        models=len(run.checkpoints),
        pruned=sum(map(run.is_pruned, range(len(run.checkpoints)))),
        timestamps=len(timestamp_files(run)),
        head=run.chain.head,
        public_key=run.start.public_key,
        torn_last_line=bool(run.chain.torn),
    )


def _checks(run: RunFolder, roots: Roots) -> Iterator[Callable[[], object]]:
    is_export = not (run.folder / paths.SIGNING_KEY).exists()
    # An export leaves these out; whatever is there must be right. The first changes as a server runs.
    left_out: dict[str, Callable[[], object]] = {
        paths.GLOBAL: partial(_check_global, run),
        paths.PUBLIC_KEY: partial(_check_public_key, run),
        paths.SIGNING_KEY: partial(_check_signing_key, run),
    }
    left_out |= {
        name: partial(run.fixed_file, name) for name in paths.NOT_EXPORTED if name in run.start.files
    }
    yield from (check for name, check in left_out.items() if not is_export or (run.folder / name).exists())
    yield partial(_check_metrics, run)
    yield lambda: run.keys
    yield from (partial(run.fixed_file, name) for name in run.start.files if name not in left_out)
    yield from (partial(_check_model, run, number) for number in range(len(run.checkpoints)))
    yield partial(_check_entries, run)
    yield partial(timestamps_of, run, roots)


def _check_model(run: RunFolder, number: int) -> None:
    if run.is_pruned(number):
        run.checked_excerpt(number, run.stored_arrays)
        return
    weights, root = run.checked_model(number, run.stored_arrays), run.checkpoints[number].patches
    if root and run.patchwork.root(weights) != root:
        raise EvidenceError(f"The ledger's entry for model {number} commits to the patches of another model.")


def _check_entries(run: RunFolder) -> None:
    enrolled: set[str] = set()
    origin = lru_cache(1)(partial(origin_of, run))
    for entry in run.chain.each_signed_entry():
        if isinstance(entry, Enrolment):
            enrolled.add(entry.client)
        elif isinstance(entry, Copy):
            stored = entry.model < len(run.checkpoints) and run.checkpoints[entry.model].index < entry.index
            if entry.client not in enrolled or not stored:
                raise EvidenceError(
                    f"Line {entry.index + 1} of the ledger names a client or model that no earlier line has."
                )
            if entry.origin is not None:
                _check_key(run, entry, origin(entry.model))


def _check_key(run: RunFolder, copy: Copy, origin: str | None) -> None:
    line = f"Line {copy.index + 1} of the ledger"
    if copy.key_commitment != run.keys.of_copy(id_of(copy)).commitment():
        raise EvidenceError(f"{line} commits to another key than its copy's.")
    if copy.origin != origin:
        raise EvidenceError(f"{line} records a copy whose code was not made from its model.")


def _check_global(run: RunFolder) -> None:
    shown = digest(run.stored_arrays(paths.GLOBAL))

    # It is replaced just after the ledger is written, so a crash can leave it one behind.
    oldest = max(0, len(run.checkpoints) - 2)

    def is_latest(seen: RunFolder) -> bool:
        return shown in [checkpoint.digest for checkpoint in seen.checkpoints[oldest:]]

    if not is_latest(run) and not is_latest(run.reopened()):
        raise EvidenceError(f"{run.folder / paths.GLOBAL} is not the ledger's latest model.")


def _check_public_key(run: RunFolder) -> None:
    with suppress(InputError):
        if load_public_keys(run.folder / paths.PUBLIC_KEY) == [run.chain.key]:
            return
    raise EvidenceError(f"{run.folder / paths.PUBLIC_KEY} is not the key that signed the ledger.")


def _check_signing_key(run: RunFolder) -> None:
    if load_signing_key(run.folder / paths.SIGNING_KEY).public_key() != run.chain.key:
        raise EvidenceError(f"{run.folder / paths.SIGNING_KEY} is not the key that signed the ledger.")


def _check_metrics(run: RunFolder) -> None:
    """The metrics are not signed and may be missing, but must not contradict the ledger."""
    path = run.folder / paths.METRICS
    recorded = {each.round: each.accuracy for each in run.checkpoints if each.finishes_round}
    for number, line in enumerate(lines_of(path), start=1):
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            shown = json.loads(line)
            if shown["accuracy"] != recorded[shown["round"]]:
                raise EvidenceError(f"Line {number} of {path} gives another accuracy than the ledger.")
