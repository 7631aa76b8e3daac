"""What the ledger shows about the copy that a verdict points to."""

from dataclasses import dataclass

from fedwitness.errors import EvidenceError
from fedwitness.evidence.bindings import bindings, key_maker
from fedwitness.evidence.entries import Checkpoint, Copy, Drop, Enrolment, Receipt, Withheld
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.receipts import signed_sending
from fedwitness.evidence.timestamps import Roots


@dataclass(frozen=True)
class PaperTrail:
    """The ledger's entries about one copy and its holder."""

    enrolment: Enrolment
    key_maker: str | None  # who made the site's key, in words
    bindings: list[str]
    copy: Copy
    receipt: Receipt | None
    withheld: Withheld | None
    answer: Checkpoint | None  # the round's end, if it used the client's reply
    drop: Drop | None
    signed_lines: list[str]


def paper_trail(run: Evidence, index: int, roots: Roots) -> PaperTrail:
    """Gather the entries about the copy at that ledger index. Raises EvidenceError if it is no copy."""
    copy = run.entries[index]
    if not isinstance(copy, Copy):
        raise EvidenceError(f"Line {index + 1} of the ledger does not record a copy.")
    copy, receipt = signed_sending(run, copy)
    enrolment = run.clients[copy.client]
    withheld = run.of_kind(Withheld).where(entry=copy.index)
    ends = run.checkpoints.where(round=copy.round) if copy.stage == "train" else []
    answers = [end for end in ends if any(each.client == copy.client for each in end.contributions)]
    drops = run.of_kind(Drop).where(client=copy.client, round=copy.round, stage=copy.stage)
    return PaperTrail(
        enrolment=enrolment,
        key_maker=enrolment.public_key and key_maker(enrolment),
        bindings=bindings(run, copy, roots),
        copy=copy,
        receipt=receipt,
        withheld=next(iter(withheld), None),
        answer=next(iter(answers), None),
        drop=next(iter(drops), None),
        signed_lines=[run.entries.line(each.index).decode() for each in (enrolment, copy, receipt) if each],
    )
