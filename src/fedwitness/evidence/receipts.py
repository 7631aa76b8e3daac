"""What the two sides sign about a copy: the server the ledger's head, and the site a receipt.

Each statement begins with its own label, so that no signature made for one purpose serves another.
"""

import json
from typing import TYPE_CHECKING, Annotated, Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from fedwitness.errors import EvidenceError
from fedwitness.evidence.entries import Copy, Receipt, Stage
from fedwitness.evidence.signing import line_hash

if TYPE_CHECKING:
    from fedwitness.evidence.run_record import RunRecord

Hex32 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Delivery(BaseModel):
    """One copy, as both sides name it. It leaves out what the ledger says of the mark."""

    model_config = ConfigDict(frozen=True)

    run: Hex32  # the ledger's public key
    entry: NonNegativeInt
    client: str
    round: NonNegativeInt
    stage: Stage
    digest: Hex32

    @classmethod
    def of(cls, run: str, copy: Copy) -> Self:
        return cls(
            run=run,
            entry=copy.index,
            client=copy.client,
            round=copy.round,
            stage=copy.stage,
            digest=copy.digest,
        )

    def statement(self, label: str, *more: str) -> bytes:
        """Give the bytes to sign, which begin with the `label` of their purpose."""
        fields = [label, self.run, self.entry, self.client, self.round, self.stage, self.digest, *more]
        return json.dumps(fields, separators=(",", ":")).encode()

    def receipt(self, site_key: ec.EllipticCurvePrivateKey, line_hash: str) -> str:
        """Sign for the copy and for the hash of its line, which binds the ledger up to there."""
        return site_key.sign(self._received(line_hash), ec.ECDSA(hashes.SHA256())).hex()

    def has_receipt(self, signature: str, public_key: str, line_hash: str | None) -> bool:
        """Whether that key signed for the copy. A stored receipt may cover no `line_hash`."""
        try:
            key = serialization.load_der_public_key(bytes.fromhex(public_key))
            if not isinstance(key, ec.EllipticCurvePublicKey):
                return False
            key.verify(bytes.fromhex(signature), self._received(line_hash), ec.ECDSA(hashes.SHA256()))
        except (InvalidSignature, UnsupportedAlgorithm, ValueError):
            return False
        return True

    def _received(self, line_hash: str | None) -> bytes:
        if line_hash is None:
            return self.statement("fedwitness receipt 1")
        return self.statement("fedwitness receipt 2", line_hash)


class SignedHead(BaseModel):
    """The server's word that its ledger's line for this delivery has this hash, which covers all before."""

    model_config = ConfigDict(frozen=True)

    delivery: Delivery
    line_hash: Hex32
    signature: str
    to_cover: bool = True  # tells a site to sign for `line_hash` too; only stored heads say False

    @classmethod
    def signed(cls, delivery: Delivery, line_hash: str, key: Ed25519PrivateKey) -> Self:
        """Sign the head with the ledger's key."""
        signature = key.sign(delivery.statement("fedwitness head 1", line_hash))
        return cls(delivery=delivery, line_hash=line_hash, signature=signature.hex())

    def receipt(self, site_key: ec.EllipticCurvePrivateKey) -> str:
        """Sign for the delivery, as its site."""
        return self.delivery.receipt(site_key, self.line_hash)

    def is_signed(self) -> bool:
        """Whether the key of the run that it names signed this head."""
        try:
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.delivery.run))
            key.verify(
                bytes.fromhex(self.signature), self.delivery.statement("fedwitness head 1", self.line_hash)
            )
        except (InvalidSignature, ValueError):
            return False
        return True


def signed_sending(run: "RunRecord", copy: Copy) -> tuple[Copy, Receipt | None]:
    """Find the entry that the site signed for, and its checked receipt. A resumed round sends again."""
    same = run.copies.where(digest=copy.digest, client=copy.client, round=copy.round, stage=copy.stage)
    for each in same:
        if (each.origin, each.key_commitment) == (copy.origin, copy.key_commitment):
            for receipt in run.of_kind(Receipt).where(entry=each.index):
                check_receipt(run, receipt)
                return each, receipt
    return copy, None


def check_receipts(run: "RunRecord") -> int:
    """Check every receipt in the ledger, and return how many there are."""
    receipts = run.of_kind(Receipt)
    for receipt in receipts:
        check_receipt(run, receipt)
    return len(receipts)


def check_receipt(run: "RunRecord", receipt: Receipt) -> None:
    """Raise EvidenceError unless the receipt was signed with the key that its site was enrolled with."""
    copy = run.entries[receipt.entry] if receipt.entry < receipt.index else None
    if not isinstance(copy, Copy) or copy.client != receipt.client:
        raise EvidenceError(f"The receipt in line {receipt.index + 1} is not for a copy of {receipt.client}.")
    key = run.clients[copy.client].public_key or ""
    covered = line_hash(run.entries.line(copy.index)) if receipt.covers_ledger else None
    if not Delivery.of(run.start.public_key, copy).has_receipt(receipt.site_signature, key, covered):
        raise EvidenceError(f"The receipt in line {receipt.index + 1} was not signed by {receipt.client}.")
