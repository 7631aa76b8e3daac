"""A new run folder: its keys, its fixed files and the ledger's first entries."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.appending import LedgerWriter
from fedwitness.evidence.entries import Checkpoint, Start
from fedwitness.evidence.patches import Patchwork
from fedwitness.evidence.recording import Recorder, lock_folder, write_tensors
from fedwitness.evidence.run_record import from_values
from fedwitness.evidence.shapes import shapes_of
from fedwitness.exclusions import keep_from_flower
from fedwitness.files import sync_folder, write_atomically
from fedwitness.tensors import State, digest
from fedwitness.watermark.keys import Keys
from fedwitness.watermark.layout import Layout
from fedwitness.watermark.recipe import recorded_recipe


def is_run(folder: Path) -> bool:
    """Whether the folder holds a run whose set-up was finished."""
    return (folder / paths.LEDGER).exists() and not (folder / paths.UNFINISHED).exists()


def create_run(folder: Path, keys: Keys, state: State, files: dict[str, bytes], **fields: Any) -> Recorder:
    """Create a run from the unmarked `state`. Its first entry has `fields`, and commits to keys and files."""
    signing_key = Ed25519PrivateKey.generate()
    fields |= {
        "public_key": signing_key.public_key().public_bytes_raw().hex(),
        "key_commitment": keys.commitment(),
        "tensors": list(state),
        "files": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    }
    layout = from_values(Layout, fields["layout"]) if fields["layout"] else None
    pem = serialization.Encoding.PEM
    files = files | {
        paths.MARK_KEY: keys.secret.hex().encode() + b"\n",
        paths.SIGNING_KEY: signing_key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
        paths.PUBLIC_KEY: signing_key.public_key().public_bytes(
            pem, serialization.PublicFormat.SubjectPublicKeyInfo
        ),
    }

    keep_from_flower(folder)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = lock_folder(folder)
    try:
        refuse_if_taken(folder)
        (folder / paths.UNFINISHED).touch()
        with suppress(PermissionError):  # another's folder, such as a mount: each secret has its own mode
            folder.chmod(0o700)
        for name, content in files.items():
            (folder / name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(folder / name, content)
        (folder / paths.MODELS).mkdir(mode=0o700, exist_ok=True)
        write_tensors(folder / paths.model_file(0), state)
        whole = state | (safetensors.torch.load_file(folder / paths.BASE) if paths.BASE in files else {})
        aliases = (fields.get("interface") or {}).get("aliases", {})
        start = Start(
            shapes=shapes_of(whole), frozen=_frozen(layout, whole, aliases) if layout else {}, **fields
        )
        recipe = recorded_recipe(start.recipe).patches
        patches = Patchwork(keys, layout, state, recipe, whole).root(state) if layout else None
        initial = Checkpoint(model=0, round=0, digest=digest(state), rule="initial", patches=patches)
        ledger = LedgerWriter.create(folder / paths.LEDGER, signing_key)
        ledger.append([start])
        ledger.append([initial])
        (folder / paths.UNFINISHED).unlink()
        sync_folder(folder)
    finally:
        lock.release()
    return Recorder(folder)


def _frozen(layout: Layout, whole: State, aliases: dict[str, str]) -> dict[str, str]:
    """An adapted weight may be a further name of a tied tensor, which `whole` lacks."""
    names = {layer: layout.weight(layer) for layer in layout.adapters}
    return {layer: digest({layer: whole[aliases.get(name, name)]}) for layer, name in names.items()}


def refuse_if_taken(folder: Path) -> None:
    """Raise InputError unless a new run can go in the folder."""
    if is_run(folder):
        raise InputError(f"{folder} already holds a run. Resume it, or choose another folder.")
    if not folder.exists() or (folder / paths.UNFINISHED).exists():
        return
    if not folder.is_dir() or any(path.name != paths.LOCK for path in folder.iterdir()):
        raise InputError(f"{folder} is not an empty folder. A run needs one of its own.")
