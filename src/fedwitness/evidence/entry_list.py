"""Ledger lines as entries, parsed when first looked at: a big run has hundreds of thousands."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar, cast, overload

from pydantic import ValidationError
from pydantic_core import to_json

from fedwitness.errors import EvidenceError
from fedwitness.evidence.entries import ENTRY, Entry

AnyEntry = TypeVar("AnyEntry", bound=Entry)


def parse_entry(line: bytes) -> Entry:
    """Parse one line of a ledger, or raise EvidenceError."""
    try:
        return ENTRY.validate_json(line)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise EvidenceError(
            f"The ledger has an entry that is not valid ({problem:.200}): {line[:20]!r}"
        ) from None


class EntryList(Sequence[AnyEntry]):
    """A sequence of ledger entries, each parsed on first use."""

    def __init__(self, lines: list[bytes]) -> None:
        self._lines = lines  # shared with the chain, which appends to it
        # Only a few are kept: each checkpoint lists all of its round's clients.
        self._entry = cast(Callable[[bytes], AnyEntry], lru_cache(8)(parse_entry))

    def __len__(self) -> int:
        return len(self._lines)

    @overload
    def __getitem__(self, position: int) -> AnyEntry: ...
    @overload
    def __getitem__(self, position: slice) -> list[AnyEntry]: ...
    def __getitem__(self, position: int | slice) -> AnyEntry | list[AnyEntry]:
        if isinstance(position, slice):
            return [self._entry(line) for line in self._lines[position]]
        return self._entry(self._lines[position])

    def line(self, position: int) -> bytes:
        """The entry as it was signed."""
        return self._lines[position]

    def where(self, **fields: str | int | bool) -> list[AnyEntry]:
        """The entries whose fields have these values. Only lines that spell them out are parsed."""
        lines = self._lines
        for name, value in fields.items():
            member = b"%s:%s," % (to_json(name), to_json(value))
            lines = [line for line in lines if line.find(member) > 0]
        entries = map(self._entry, lines)
        return [e for e in entries if all(getattr(e, name, None) == value for name, value in fields.items())]
