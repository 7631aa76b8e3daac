"""Who got which copy and when, as rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import merge
from operator import attrgetter

from fedwitness.evidence.entries import Copy, Program, Receipt, Stage
from fedwitness.evidence.run_record import RunRecord


@dataclass(frozen=True)
class Sending:
    """One copy that left the server, or was about to."""

    client: str
    group: int | None
    entry: int  # its index in the ledger
    time: str
    round: int
    stage: Stage
    model: int
    marked: bool
    receipt: str | None  # when the site's signature for it was recorded
    digest: str
    code: str | None  # this and the next are the digests of its `Program`, if it has one
    settings: str | None


def sendings(run: RunRecord, group: int | None = None, **fields: str | int) -> Iterator[Sending]:
    """List the run's copies in order: all, or those whose fields have these values."""
    signed = {receipt.entry: receipt.time for receipt in run.of_kind(Receipt)}
    programs: dict[Stage, Program] = {}
    kinds: list[Sequence[Program | Copy]] = [run.of_kind(Program), run.copies.where(**fields)]
    for entry in merge(*kinds, key=attrgetter("index")):
        if isinstance(entry, Program):
            programs[entry.stage] = entry
            continue
        program = programs.get(entry.stage)
        yield Sending(
            client=entry.client,
            group=group,
            entry=entry.index,
            time=entry.time,
            round=entry.round,
            stage=entry.stage,
            model=entry.model,
            marked=entry.marked,
            receipt=signed.get(entry.index),
            digest=entry.digest,
            code=program.digests.code if program else None,
            settings=program.digests.settings if program else None,
        )
