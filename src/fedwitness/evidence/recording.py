"""A run folder, open for writing."""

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
from filelock import BaseFileLock, FileLock, Timeout
from safetensors import SafetensorError
from torch import Tensor

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.appending import LedgerWriter
from fedwitness.evidence.entries import Checkpoint, Copy, Enrolment
from fedwitness.evidence.entry_list import AnyEntry
from fedwitness.evidence.origins import id_of, origin_of
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.run_folder import load_signing_key, refuse_unfinished
from fedwitness.evidence.stored_files import lines_of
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
    """A run that is open for writing. Opening it takes the lock and finishes what a crash interrupted.

    A `guest` does neither. It only adds entries, which it may do while another process trains the run.
    """

    def __init__(self, folder: str | Path, guest: bool = False) -> None:
        folder = Path(folder)
        refuse_unfinished(folder)
        if not folder.is_dir():
            raise InputError(f"{folder} is not a run folder: there is no such folder.")
        if not (folder / paths.SIGNING_KEY).is_file():
            raise InputError(f"{folder} is not a run folder that can be written to: it has no signing key.")
        self._origin: tuple[int, str | None] = -1, None
        self._sound: dict[int, tuple[int, ...]] = {}  # by model, its file's stamp when written or checked
        self.last_copies: dict[str, Copy] = {}  # by client, of those that this process has recorded
        self.after_commit: list[Callable[[], None]] = []
        self.before_close: list[Callable[[], None]] = []
        self._lock = None if guest else lock_folder(folder)
        try:
            self.signing_key = load_signing_key(folder / paths.SIGNING_KEY)
            if not (folder / paths.LEDGER).is_file():
                raise EvidenceError(f"{folder} has lost its {paths.LEDGER}.")
            self.ledger = LedgerWriter.resume(folder / paths.LEDGER, self.signing_key)
            super().__init__(folder, self.ledger.chain)
            self.ledger.on_others = self._note
            if not guest:
                self._catch_up()
            elif not self.is_current:  # the release that is training it knows no turns
                self._lock = lock_folder(folder)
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
            if self._lock:
                self._lock.release()

    def record(self, entry: AnyEntry) -> AnyEntry:
        """Append one entry, and return it as the ledger holds it."""
        return self.record_all([entry])[0]

    def record_all(self, entries: Iterable[AnyEntry]) -> list[AnyEntry]:
        """Append entries, and return them as the ledger holds them once they are on the disk."""
        with self.ledger.turn():
            linked = self.ledger.append(map(self._completed, entries))
            self._note(linked)
            self.last_copies |= {each.client: each for each in linked if isinstance(each, Copy)}
        return linked

    def origin(self, model: int | None = None) -> str | None:
        """Give the origin of a model's marked copies, or the latest's. Its strength must be on record."""
        model = len(self.checkpoints) - 1 if model is None else model
        if self._origin[0] != model:
            self._origin = model, origin_of(self, model)
        return self._origin[1]

    def _completed(self, entry: AnyEntry) -> AnyEntry:
        if isinstance(entry, Copy) and entry.model in self.prunings and self.is_pruned(entry.model):
            raise InputError(f"The model of round {entry.round} was pruned while this copy was being marked.")
        if not isinstance(entry, Copy) or entry.origin is None:
            return entry
        return entry.model_copy(update={"key_commitment": self.keys.of_copy(id_of(entry)).commitment()})

    def enrol(self, client: str, **identity: Any) -> Enrolment:
        """Give the client's enrolment, recording it first if it is new, with a site's `identity`."""
        if not (0 < len(client) <= MAX_NAME_LENGTH and client.isprintable()):
            raise InputError(
                f"A client's name is 1 to {MAX_NAME_LENGTH} printable characters, not {client!r:.80}."
            )
        if client not in self.clients:
            with self.ledger.turn():  # another writer may have taken the name, or the row
                if client not in self.clients:
                    self.record(Enrolment(client=client, row=len(self.clients), **identity))
        return self.clients[client]

    def commit(self, state: State, costs: Mapping[str, Any] | None = None, **fields: Any) -> Checkpoint:
        """Store the next unmarked model. It counts once its ledger entry is written, and not before."""
        number = len(self.checkpoints)
        write_tensors(self.folder / paths.model_file(number), state)
        stamp = self._stamp(number)
        patches = self.patchwork.root(state) if self.latest.patches else None
        checkpoint = self.record(Checkpoint(model=number, digest=digest(state), patches=patches, **fields))
        self._sound[number] = stamp
        self._show_latest()
        if checkpoint.finishes_round:
            with (self.folder / paths.METRICS).open("a", encoding="utf-8") as file:
                file.write(_metrics_line(checkpoint, costs or {}))
        for duty in self.after_commit:
            duty()
        return checkpoint

    def weights(self, model: int) -> State:
        """The unmarked model of that number. A file is not hashed again until something touches it."""
        stamp = self._stamp(model)
        if stamp and stamp == self._sound.get(model) and not self.is_pruned(model):
            state = self.stored_tensors(paths.model_file(model))
            return {name: state[name] for name in self.start.tensors}
        state, self._sound[model] = super().weights(model), stamp
        return state

    def _stamp(self, model: int) -> tuple[int, ...]:
        """What any write to the model's file changes. Empty if there is no such file."""
        with suppress(OSError):
            found = (self.folder / paths.model_file(model)).stat()
            return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        return ()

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
    if "attack_success" in checkpoint.facts:
        summary["attack_success"] = checkpoint.facts["attack_success"]
    return json.dumps({**summary, "updates": len(checkpoint.contributions), **costs}) + "\n"
