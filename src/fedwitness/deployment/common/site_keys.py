"""A site's key, which is its identity. The files are OpenSSH's, which a SuperNode reads."""

from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from fedwitness.errors import InputError
from fedwitness.files import write_atomically

MAX_KEY_BYTES = 1 << 14
HOW_TO_MAKE = 'Make one with `fedwitness keygen FILE`, or `ssh-keygen -t ecdsa -b 384 -N ""`.'


def generate_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Write a new private key to `path`, and its public half beside it."""
    key = ec.generate_private_key(ec.SECP384R1())
    write_atomically(path, key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    write_atomically(public_path(path), public + b"\n")
    return key


def public_path(private: Path) -> Path:
    """Give the path of a private key's public half."""
    return private.with_name(f"{private.name}.pub")


def load_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Read a site's private key, or raise InputError."""
    try:
        key = serialization.load_ssh_private_key(_read(path), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{path} is not an OpenSSH ECDSA private key without a passphrase. {HOW_TO_MAKE}")
    return key


def load_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    """Read a site's public key, or raise InputError."""
    content = _read(path)
    if b"PRIVATE KEY" in content:
        raise InputError(f"{path} is a private key, which should stay at its site. Give the .pub file.")
    try:
        key = serialization.load_ssh_public_key(content.decode("utf-8-sig").strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{path} is not an OpenSSH ECDSA public key in UTF-8 text. {HOW_TO_MAKE}")
    return key


def as_hex(key: ec.EllipticCurvePublicKey) -> str:
    """Write a key as the roster and the ledger keep it."""
    return key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo).hex()


def as_pem(public_key: str) -> bytes:
    """Convert a key from the roster's form to the one by which Flower knows a node."""
    key = serialization.load_der_public_key(bytes.fromhex(public_key))
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def verify(pem: bytes, message: bytes, signature: bytes) -> None:
    """Raise InvalidSignature unless the node with that key signed the message."""
    key = serialization.load_pem_public_key(pem)
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InvalidSignature
    key.verify(signature, message, ec.ECDSA(hashes.SHA256()))


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_KEY_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read the key {path}: {error.strerror}.") from error
