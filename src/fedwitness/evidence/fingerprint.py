"""A site's public key, short enough to compare by eye."""

import hashlib


def fingerprint(public_key: str) -> str:
    """For a key as `Enrolment.public_key` has it."""
    return hashlib.sha256(bytes.fromhex(public_key)).hexdigest()[:32]
