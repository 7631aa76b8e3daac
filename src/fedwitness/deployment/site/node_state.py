"""A ClientApp's `context.state`, kept on the disk so that it outlasts a restart of either side."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flwr.app import RecordDict

from fedwitness.files import write_atomically
from fedwitness.flower._internals import RecordDictProto, recorddict_from_proto, recorddict_to_proto

NOW, BEFORE = "state.pb", "state-before-round-{}.pb"  # Flower's own protocol buffers


class NodeState:
    """Stores a ClientApp's state in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextmanager
    def during(self, training: int | None) -> Iterator[RecordDict]:
        """The state for one message. A repeated round of `training` starts as it did the first time."""
        now = self._folder / NOW
        content = stored = now.read_bytes() if now.exists() else b""
        if training is not None:
            before = self._folder / BEFORE.format(training)
            if before.exists():
                content = before.read_bytes()
            else:
                self._write(before, content)
            for older in set(self._folder.glob(BEFORE.format("*"))) - {before}:
                older.unlink()
        records = recorddict_from_proto(RecordDictProto.FromString(content))
        yield records
        if (changed := recorddict_to_proto(records).SerializeToString()) != stored:
            self._write(now, changed)

    def _write(self, path: Path, content: bytes) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, content)
