"""A run folder, held by its one writer."""

import fcntl
import filecmp
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from filelock import BaseFileLock, FileLock, Timeout
from safetensors import SafetensorError
from torch import Tensor

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.appending import LedgerWriter
from fedwitness.evidence.entries import Checkpoint, Copy, Enrolment
from fedwitness.evidence.entry_list import AnyEntry
from fedwitness.evidence.origins import id_of, origin_of
from fedwitness.evidence.patches import root_of
from fedwitness.evidence.reading import Evidence, refuse_unfinished
from fedwitness.evidence.stored_files import MAX_KEY_BYTES, lines_of, read_bytes
from fedwitness.files import replacing, write_atomically
from fedwitness.tensors import State, digest

MAX_NAME_LENGTH = 200
LOCK_SECONDS = 0.1  # outlasts the moment for which `is_locked` holds the lock


def lock_folder(folder: Path) -> BaseFileLock:
    """Take the run folder's lock, or raise InputError if another process holds it."""
    lock = FileLock(folder / paths.LOCK, thread_local=False)
    try:
        lock.acquire(timeout=LOCK_SECONDS)
    except Timeout:
        raise InputError(
            f"Another fedwitness process is writing to {folder}. Wait for it, or stop it."
        ) from None
    return lock


def is_locked(folder: Path) -> bool:
    """Whether a process is writing to the run. This changes nothing in the folder."""
    try:
        with (folder / paths.LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def serialised(state: State) -> bytes:
    """Give a state as the bytes of a safetensors file."""
    return safetensors.torch.save(_unshared(state))


def write_tensors(path: Path, state: State) -> None:
    """Write a state to a safetensors file atomically, without a second copy of the model in memory."""
    with replacing(path) as temporary:
        try:
            safetensors.torch.save_file(_unshared(state), temporary)
        except SafetensorError as error:
            if not (number := re.search(r"os error (\d+)", str(error))):
                raise
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error


def _unshared(state: State) -> State:
    """safetensors refuses tensors that share memory, as tied weights do."""
    seen, apart = set(), {}
    for name, tensor in state.items():
        place = tensor.untyped_storage().data_ptr()
        apart[name] = (tensor.clone() if place in seen else tensor).contiguous()
        seen.add(place)
    return apart


class Recorder(Evidence):
    """A run that is open for writing. Opening it takes the lock and finishes what a crash interrupted."""

    def __init__(self, folder: str | Path) -> None:
        folder = Path(folder)
        refuse_unfinished(folder)
        if not folder.is_dir():
            raise InputError(f"{folder} is not a run folder: there is no such folder.")
        if not (folder / paths.SIGNING_KEY).is_file():
            raise InputError(f"{folder} is not a run folder that can be written to: it has no signing key.")
        self._origin: tuple[int, str | None] = -1, None
        self.after_commit: list[Callable[[], None]] = []
        self.before_close: list[Callable[[], None]] = []
        self._lock = lock_folder(folder)
        try:
            self.signing_key = load_signing_key(folder / paths.SIGNING_KEY)
            if not (folder / paths.LEDGER).is_file():
                raise EvidenceError(f"{folder} has lost its {paths.LEDGER}.")
            self.ledger = LedgerWriter.resume(folder / paths.LEDGER, self.signing_key)
            super().__init__(folder, self.ledger.chain)
            self._catch_up()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            while self.before_close:
                self.before_close.pop()()
        finally:
            self._lock.release()

    def record(self, entry: AnyEntry) -> AnyEntry:
        """Append one entry, and return it as the ledger holds it."""
        return self.record_all([entry])[0]

    def record_all(self, entries: Iterable[AnyEntry]) -> list[AnyEntry]:
        """Append entries, and return them as the ledger holds them once they are on the disk."""
        linked = self.ledger.append(map(self._with_commitment, entries))
        self._note(linked)
        return linked

    def origin(self, model: int | None = None) -> str | None:
        """Give the origin of a model's marked copies, or the latest's. Its strength must be on record."""
        model = len(self.checkpoints) - 1 if model is None else model
        if self._origin[0] != model:
            self._origin = model, origin_of(self, model)
        return self._origin[1]

    def _with_commitment(self, entry: AnyEntry) -> AnyEntry:
        if not isinstance(entry, Copy) or entry.origin is None:
            return entry
        return entry.model_copy(update={"key_commitment": self.keys.of_copy(id_of(entry)).commitment()})

    def enrol(self, client: str) -> Enrolment:
        """Give the client's enrolment, recording it first if it is new."""
        if not (0 < len(client) <= MAX_NAME_LENGTH and client.isprintable()):
            raise InputError(
                f"A client's name is 1 to {MAX_NAME_LENGTH} printable characters, not {client!r:.80}."
            )
        return self.clients.get(client) or self.record(Enrolment(client=client, row=len(self.clients)))

    def commit(self, state: State, costs: Mapping[str, Any] | None = None, **fields: Any) -> Checkpoint:
        """Store the next unmarked model. It counts once its ledger entry is written, and not before."""
        number = len(self.checkpoints)
        write_tensors(self.folder / paths.model_file(number), state)
        patches = root_of(self.patchwork.digests(state)) if self.latest.patches else None
        checkpoint = self.record(Checkpoint(model=number, digest=digest(state), patches=patches, **fields))
        self._show_latest()
        if checkpoint.finishes_round:
            with (self.folder / paths.METRICS).open("a", encoding="utf-8") as file:
                file.write(_metrics_line(checkpoint, costs or {}))
        for duty in self.after_commit:
            duty()
        return checkpoint

    def _show_latest(self) -> None:
        latest, shown = self.folder / paths.model_file(self.latest.model), self.folder / paths.GLOBAL
        if not (shown.is_file() and filecmp.cmp(latest, shown, shallow=False)):
            with replacing(shown) as temporary:
                shutil.copyfile(latest, temporary)

    def _own(self, tensor: Tensor) -> Tensor:
        """Only we write here, and never into a file that exists, so a model can stay mapped from the disk."""
        return tensor

    def _catch_up(self) -> None:
        """The latest model and the metrics follow the ledger, so a crash can leave them behind it."""
        for leftover in self.folder.glob("**/.*.partial"):
            leftover.unlink()
        self.weights(self.latest.model)  # checks it against the ledger
        self._show_latest()
        metrics = self.folder / paths.METRICS
        written = {}
        for line in lines_of(metrics):
            with suppress(ValueError, LookupError, TypeError):
                written[json.loads(line)["round"]] = line.decode() + "\n"
        rounds = (checkpoint for checkpoint in self.checkpoints if checkpoint.finishes_round)
        _replace_if_changed(
            metrics, "".join(written.get(c.round) or _metrics_line(c, {}) for c in rounds).encode()
        )


def _replace_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.stat().st_size != len(content) or path.read_bytes() != content:
        write_atomically(path, content)


def _metrics_line(checkpoint: Checkpoint, costs: Mapping[str, Any]) -> str:
    summary = checkpoint.model_dump(include={"round", "accuracy", "seconds"})
    summary["epsilon"] = checkpoint.facts.get("epsilon")  # null: no privacy guarantee
    return json.dumps({**summary, "updates": len(checkpoint.contributions), **costs}) + "\n"


def load_signing_key(path: Path) -> Ed25519PrivateKey:
    """Read the ledger's private key, or raise EvidenceError."""
    with suppress(ValueError, TypeError):
        key = serialization.load_pem_private_key(read_bytes(path, MAX_KEY_BYTES), password=None)
        if isinstance(key, Ed25519PrivateKey):
            return key
    raise EvidenceError(f"{path} is damaged.")
