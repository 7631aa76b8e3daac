"""What the ledger shows about the copy that a verdict points to."""

from dataclasses import dataclass

from fedwitness.errors import EvidenceError
from fedwitness.evidence.entries import Checkpoint, Copy, Drop, Enrolment, Receipt, Withheld
from fedwitness.evidence.fingerprint import fingerprint
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.receipts import receipt_for


@dataclass(frozen=True)
class PaperTrail:
    enrolment: Enrolment
    site_key: str | None  # its fingerprint
    copy: Copy
    receipt: Receipt | None
    withheld: Withheld | None
    answer: Checkpoint | None  # the round's end, if it used the client's reply
    drop: Drop | None
    signed_lines: list[str]


def paper_trail(run: Evidence, index: int) -> PaperTrail:
    copy = run.entries[index]
    if not isinstance(copy, Copy):
        raise EvidenceError(f"Line {index + 1} of the ledger does not record a copy.")
    # A resumed round sends the same copy again, and the receipt may be for either sending.
    sendings = run.copies.where(digest=copy.digest, client=copy.client, round=copy.round, stage=copy.stage)
    receipts = ((each, receipt_for(run, each)) for each in sendings)
    copy, receipt = next((pair for pair in receipts if pair[1]), (copy, None))
    enrolment = run.clients[copy.client]
    withheld = run.of_kind(Withheld).where(entry=copy.index)
    ends = run.checkpoints.where(round=copy.round) if copy.stage == "train" else []
    answers = [end for end in ends if any(each.client == copy.client for each in end.contributions)]
    drops = run.of_kind(Drop).where(client=copy.client, round=copy.round, stage=copy.stage)
    return PaperTrail(
        enrolment=enrolment,
        site_key=enrolment.public_key and fingerprint(enrolment.public_key),
        copy=copy,
        receipt=receipt,
        withheld=next(iter(withheld), None),
        answer=next(iter(answers), None),
        drop=next(iter(drops), None),
        signed_lines=[run.entries.line(each.index).decode() for each in (enrolment, copy, receipt) if each],
    )
