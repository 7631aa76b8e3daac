"""A site's public key, short enough to compare by eye."""

import hashlib


def fingerprint(public_key: str) -> str:
    """Give the short form of a key that is written as in `Enrolment.public_key`."""
    return hashlib.sha256(bytes.fromhex(public_key)).hexdigest()[:32]
