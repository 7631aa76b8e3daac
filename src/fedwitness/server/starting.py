"""What a new run fixes before its first copy: keys, bounds, where the mark goes, and its material."""

import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fedwitness.certify.defences.clipping import Bounds
from fedwitness.data import load_images
from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.creation import create_run, refuse_if_taken
from fedwitness.evidence.model_code import model_code
from fedwitness.evidence.recording import Recorder
from fedwitness.settings import Settings
from fedwitness.settings.watermark import WatermarkSettings
from fedwitness.tensors import state_of, trainable_names
from fedwitness.watermark.images import Shape, jigsaw
from fedwitness.watermark.keys import SECRET_BYTES, Keys
from fedwitness.watermark.layout import Layout, find_layout
from fedwitness.watermark.triggers.encoders import train_encoder

MAX_USER_ANCHORS = 512  # calibration runs the model on all of them in every round


def start_run(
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
    refuse_if_taken(folder)
    keys = Keys(secrets.token_bytes(SECRET_BYTES))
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
    bounds = Bounds.resolve(settings.aggregation, {name: state[name] for name in trainable}, private)
    return create_run(
        folder,
        keys,
        state,
        files,
        settings=settings.model_dump(mode="json", include=applied),
        input_shape=input_shape,
        classes=classes,
        trainable=trainable,
        bounds=asdict(bounds),
        layout=layout and asdict(layout),
        training_data=None if private else training_data,
    )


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
