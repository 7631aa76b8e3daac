"""A new run folder: fresh keys, the material for triggers, and the ledger's first entries."""

import hashlib
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch import nn

from fedwitness.certify.clipping import Bounds
from fedwitness.data import load_images
from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.appending import LedgerWriter
from fedwitness.evidence.entries import Checkpoint, Start
from fedwitness.evidence.model_code import model_code
from fedwitness.evidence.recording import Recorder, lock_folder, serialised
from fedwitness.files import sync_folder, write_atomically
from fedwitness.settings import Settings
from fedwitness.settings.watermark import WatermarkSettings
from fedwitness.tensors import digest, state_of, trainable_names
from fedwitness.watermark.encoders import train_encoder
from fedwitness.watermark.images import Shape, jigsaw
from fedwitness.watermark.keys import SECRET_BYTES, Keys
from fedwitness.watermark.layout import Layout, find_layout

MAX_USER_ANCHORS = 512


def is_run(folder: Path) -> bool:
    return (folder / paths.LEDGER).exists() and not (folder / paths.UNFINISHED).exists()


def create_run(
    folder: Path,
    settings: Settings,
    model: nn.Module,
    input_shape: Shape,
    classes: int,
    training_data: str | None = None,
    applied: dict[str, Any] | None = None,
) -> Recorder:
    """Start a run from the model's present weights. A model that cannot be marked leaves nothing behind.

    `applied` names the settings to record, where the run does not apply them all.
    """
    _refuse_if_taken(folder)
    keys, signing_key = Keys(secrets.token_bytes(SECRET_BYTES)), Ed25519PrivateKey.generate()
    state, trainable = state_of(model), trainable_names(model)
    if not trainable or not all(state[name].isfinite().all() for name in trainable):
        raise InputError("The model must have trainable parameters, all finite.")
    layout = _layout(settings.watermark, model, input_shape) if settings.watermark.enabled else None
    files = model_code(settings.model)
    if layout:
        files |= _marking_material(settings.watermark, keys, input_shape)
    private = settings.privacy is not None
    if private and training_data:
        # A digest tells neighbouring data sets apart. The ledger gets only this file's hash, which is salted.
        files[paths.TRAINING_DIGEST] = f"{training_data} {secrets.token_hex(SECRET_BYTES)}\n".encode()
    start = Start(
        public_key=signing_key.public_key().public_bytes_raw().hex(),
        key_commitment=keys.commitment(),
        settings=settings.model_dump(mode="json", include=applied),
        input_shape=input_shape,
        classes=classes,
        tensors=list(state),
        trainable=trainable,
        bounds=Bounds.resolve(settings.aggregation, {name: state[name] for name in trainable}, private),
        layout=layout,
        training_data=None if private else training_data,
        files={name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    )
    pem = serialization.Encoding.PEM
    files |= {
        paths.MARK_KEY: keys.secret.hex().encode() + b"\n",
        paths.SIGNING_KEY: signing_key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
        paths.PUBLIC_KEY: signing_key.public_key().public_bytes(
            pem, serialization.PublicFormat.SubjectPublicKeyInfo
        ),
        paths.model_file(0): serialised(state),
    }

    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = lock_folder(folder)
    try:
        _refuse_if_taken(folder)
        (folder / paths.UNFINISHED).touch()
        with suppress(PermissionError):  # another's folder, such as a mount: each secret has its own mode
            folder.chmod(0o700)
        for name, content in files.items():
            (folder / name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(folder / name, content)
        initial = Checkpoint(model=0, round=0, digest=digest(state), rule="initial")
        ledger = LedgerWriter.create(folder / paths.LEDGER, signing_key)
        ledger.append([start])
        ledger.append([initial])
        (folder / paths.UNFINISHED).unlink()
        sync_folder(folder)
    finally:
        lock.release()
    return Recorder(folder)


def _refuse_if_taken(folder: Path) -> None:
    if is_run(folder):
        raise InputError(f"{folder} already holds a run. Resume it, or choose another folder.")
    if not folder.exists() or (folder / paths.UNFINISHED).exists():
        return
    if not folder.is_dir() or any(path.name != paths.LOCK for path in folder.iterdir()):
        raise InputError(f"{folder} is not an empty folder. A run needs one of its own.")


def _layout(settings: WatermarkSettings, model: nn.Module, input_shape: Shape) -> Layout:
    inputs = torch.full((2, *input_shape), 0.5).to(next(model.parameters()))
    layout = find_layout(
        model, inputs, head=settings.head, feature_layer=settings.feature_layer, carriers=settings.layers
    )
    if layout.feature_layer is None and (settings.solver == "paper" or not settings.has_code):
        raise InputError(
            "This model cannot be marked by triggers alone: no trainable layer feeds its head. Use the "
            "default watermark.solver and watermark.code."
        )
    return layout


def _marking_material(settings: WatermarkSettings, keys: Keys, shape: Shape) -> dict[str, bytes]:
    if len(shape) != 3 and (
        settings.encoder == "learned" or isinstance(settings.ood, Path) or settings.anchors
    ):
        raise InputError("The learned encoder, watermark.ood files and watermark.anchors need image inputs.")
    if isinstance(settings.ood, Path):
        sources = load_images(settings.ood, (shape[0], shape[1], shape[2]), settings.triggers)
    else:
        stream, count = keys.stream("sources"), settings.triggers
        made = jigsaw(stream, count, shape) if settings.ood == "jigsaw" else stream.uniform(count, *shape)
        sources = made.mul(255).round().byte()
    material = {"sources": sources.contiguous()}
    if settings.encoder == "learned":
        material |= state_of(train_encoder(sources / 255)[0])
    files = {paths.TRIGGER_MATERIAL: safetensors.torch.save(material)}
    if settings.anchors:
        anchors = load_images(settings.anchors, (shape[0], shape[1], shape[2]), MAX_USER_ANCHORS)
        files[paths.ANCHORS] = safetensors.torch.save({"anchors": anchors.contiguous()})
    return files
