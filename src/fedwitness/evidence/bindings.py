"""The records of others that keep the operator from rewriting a copy's entry, in words."""

from fedwitness.evidence import paths
from fedwitness.evidence.entries import Copy, Enrolment, Receipt
from fedwitness.evidence.fingerprint import fingerprint
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.receipts import check_receipt, signed_sending
from fedwitness.evidence.timestamps import Roots, Timestamp, timestamps_of

SITES_NAMED = 3
UNBOUND = (
    "No timestamp, and no receipt under a key that a site made, binds this entry. The operator could have "
    "written it, and its time, at any moment."
)
_MAKERS = {
    "site": "The ledger says that the site made this key itself. The site can confirm its fingerprint, {}.",
    "operator": "The operator made this key ({}), and so could have signed in the site's name.",
    None: "The ledger does not say who made this key ({}). By default the operator does, and could then have "
    "signed in the site's name.",
}


def key_maker(site: Enrolment) -> str:
    """Say who made the site's key."""
    return _MAKERS[site.key_made_by].format(fingerprint(site.public_key or ""))


def bindings(run: Evidence, copy: Copy, roots: Roots) -> list[str]:
    """Describe each record that binds the copy's entry. Raises EvidenceError if one does not hold."""
    stamps = [each for each in timestamps_of(run, roots) if each.line > copy.index]
    receipts = _first_receipts(run, copy)
    independent = [each for each in receipts if run.clients[each.client].key_made_by == "site"]
    said = [_of_timestamps(run, stamps)] if stamps else []
    said += [_of_receipts(receipts, independent)] if receipts else []
    return said + [UNBOUND] * (not stamps and not independent)


def delivery(run: Evidence, copy: Copy) -> str:
    """Say whether a receipt shows that the copy reached its client."""
    _, receipt = signed_sending(run, copy)
    if receipt is None:
        return f"The ledger has no receipt. That the copy reached {copy.client} is the operator's word."
    signed = f"Line {receipt.index + 1} holds a receipt for this copy, signed with the key of {copy.client}."
    return f"{signed} {key_maker(run.clients[copy.client])}"


def _first_receipts(run: Evidence, copy: Copy) -> list[Receipt]:
    """Each site's earliest that covers the copy's line."""
    first: dict[str, Receipt] = {}
    for receipt in run.of_kind(Receipt).where(covers_ledger=True):
        if receipt.entry >= copy.index and receipt.client not in first:
            check_receipt(run, receipt)
            first[receipt.client] = receipt
    return list(first.values())


def _of_timestamps(run: Evidence, stamps: list[Timestamp]) -> str:
    first, last = min(stamps, key=lambda each: each.time), stamps[-1]
    text = f"A timestamp by {first.authority} says that this entry existed by {first.moment}."
    later = f", the last at {last.moment}" * (last is not first)
    text += f" Timestamps cover {last.line:,} of the ledger's {len(run.entries):,} lines{later}."
    if first.checked:
        return (
            f"{text} The authority's signature was checked against certificates that the examiner supplied."
        )
    return (
        f"{text} The authority's signature was NOT checked, so this proves nothing yet: give --timestamp-ca."
    )


def _of_receipts(receipts: list[Receipt], independent: list[Receipt]) -> str:
    shown = (independent or receipts)[:SITES_NAMED]
    names = ", ".join(each.client for each in shown)
    more = len(independent or receipts) - len(shown)
    since = shown[0].time.replace("T", " ").replace("+00:00", " UTC")
    text = (
        f"Receipts of {names}{f' and {more} more' * bool(more)} cover this entry, from {since} by the "
        "operator's clock."
    )
    if not independent:
        text += (
            " The operator made their keys, or may have, so they bind it only through the sites' own books."
        )
    return f"{text} A site confirms this with `fedwitness receipts ITS_FOLDER --ledger {paths.LEDGER}`."
