"""The server's side of receipts: the head that goes with each copy, and what comes back for it."""

import logging
from collections import defaultdict

from flwr.app import ConfigRecord

from fedwitness.evidence.entries import Copy, Receipt, Withheld
from fedwitness.evidence.receipts import Delivery, SignedHead
from fedwitness.evidence.recording import Recorder
from fedwitness.evidence.signing import line_hash

MAX_ASKED = 200  # receipts in one message, newest first

logger = logging.getLogger(__name__)


class Signatures:
    """Asks sites for receipts, and records those that are valid."""

    def __init__(self, run: Recorder) -> None:
        self._run = run
        self._signed = {receipt.entry for receipt in run.of_kind(Receipt)}
        self._owed: dict[str, dict[int, Copy]] = defaultdict(dict)
        for copy in run.copies:
            if copy.index not in self._signed:
                self._owed[copy.client][copy.index] = copy
        self._latest: dict[str, int] = {}

    def ask(self, client: str) -> ConfigRecord:
        """Sign the head for the client's latest copy, and ask for receipts lost to a crash or a deadline."""
        copy = self._run.last_copies[client]
        self._owed[copy.client][copy.index], self._latest[copy.client] = copy, copy.index
        run, delivery = self._run, Delivery.of(self._run.start.public_key, copy)
        head = SignedHead.signed(delivery, self._hash_of(copy.index), run.signing_key)
        return ConfigRecord({"head": head.model_dump_json(), "receipts-wanted": self._wanted(client)})

    def collect(self, client: str, given: ConfigRecord) -> bool:
        """Record the reply's valid receipts. False if there is none for the copy that it answers."""
        owed = self._owed[client]
        key = self._run.clients[client].public_key or ""
        for index in self._wanted(client):
            signature, delivery = given.get(str(index)), Delivery.of(self._run.start.public_key, owed[index])
            if isinstance(signature, str) and delivery.has_receipt(signature, key, self._hash_of(index)):
                plain = bytes.fromhex(signature).hex()  # that reader skips any amount of white space
                self._run.record(
                    Receipt(client=client, entry=index, site_signature=plain, covers_ledger=True)
                )
                del owed[index]
                self._signed.add(index)
        copy = owed.get(self._latest[client])
        if copy:
            self._run.record(Withheld(client=client, entry=copy.index))
            logger.warning("round %d: %s gave no valid receipt. Its copy still traces.", copy.round, client)
        return copy is None

    def has_final_model(self, client: str) -> bool:
        """Whether the site has signed for a release of the latest model."""
        copies = self._run.copies.where(model=self._run.latest.model, client=client, stage="release")
        return any(copy.index in self._signed for copy in copies)

    def _hash_of(self, index: int) -> str:
        return line_hash(self._run.entries.line(index))

    def _wanted(self, client: str) -> list[int]:
        return list(self._owed[client])[-MAX_ASKED:]
