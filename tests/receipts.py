"""Receipts as the first format stored them: for the copy alone, and not for the ledger before it."""

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec


def first_receipt(delivery, key):
    return key.sign(delivery.statement("fedwitness receipt 1"), ec.ECDSA(hashes.SHA256())).hex()
