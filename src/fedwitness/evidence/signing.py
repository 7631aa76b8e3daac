"""A signed line: one JSON object, whose last member is an Ed25519 signature of the object without it."""

import hashlib

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_OPENING, _CLOSING = b',"signature":"', b'"}'
_MEMBER_BYTES = len(_OPENING) + 128 + len(_CLOSING)


def signed(body: bytes, key: Ed25519PrivateKey) -> bytes:
    """Add a signature to a JSON object, as its last member."""
    return body[:-1] + _member(key.sign(body))


def is_signed(line: bytes, key: Ed25519PublicKey) -> bool:
    """Whether that key signed the line."""
    body, member = line[:-_MEMBER_BYTES], line[-_MEMBER_BYTES:]
    try:
        signature = bytes.fromhex(member[len(_OPENING) : -len(_CLOSING)].decode())
        key.verify(signature, body + b"}")
    except (InvalidSignature, ValueError):
        return False
    return member == _member(signature)


def line_hash(line: bytes) -> str:
    """Give the hash by which the next line refers to this one."""
    return hashlib.sha256(line).hexdigest()


def _member(signature: bytes) -> bytes:
    return _OPENING + signature.hex().encode() + _CLOSING
