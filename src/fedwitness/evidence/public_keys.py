"""Reading the public keys against which a ledger is checked."""

import re
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from fedwitness.errors import InputError
from fedwitness.evidence import paths

MAX_KEY_FILE_BYTES = 4 << 20
_PEM_BLOCK = re.compile(rb"-----BEGIN PUBLIC KEY-----[^-]+-----END PUBLIC KEY-----")


def load_public_keys(path: Path) -> list[Ed25519PublicKey]:
    """Read the Ed25519 keys in a PEM file. A run of groups has a key for each group.

    In place of a file's name, `path` may be a key as a site is shown it: 64 hexadecimal digits.
    """
    if re.fullmatch(r"[0-9a-fA-F]{64}", str(path)):
        return [Ed25519PublicKey.from_public_bytes(bytes.fromhex(str(path)))]
    try:
        with path.open("rb") as file:
            blocks = _PEM_BLOCK.findall(file.read(MAX_KEY_FILE_BYTES))
        keys = [serialization.load_pem_public_key(block) for block in blocks]
    except OSError as error:
        raise InputError(f"Cannot read the public key {path}: {error.strerror}.") from error
    except (ValueError, UnsupportedAlgorithm) as error:
        raise InputError(f"{path} is not a public key in PEM form.") from error
    if not (usable := [key for key in keys if isinstance(key, Ed25519PublicKey)]):
        raise InputError(
            f"{path} holds no Ed25519 public key in PEM form, as a run's {paths.PUBLIC_KEY} does."
        )
    return usable
