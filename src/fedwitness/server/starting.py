"""What a new run fixes before its first copy: keys, bounds, where the mark goes, and its material."""

import logging
import math
import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedwitness.data import load_images
from fedwitness.data.labels import spread
from fedwitness.data.npz import read_inputs
from fedwitness.defences.clipping import Bounds
from fedwitness.defences.recorded_rules import is_convex
from fedwitness.encoding import ENCODING, Encoding
from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.anchors import IMAGES, INPUT, ORDINARY
from fedwitness.evidence.creation import create_run, refuse_if_taken
from fedwitness.evidence.model_code import model_code, own_code
from fedwitness.evidence.recording import Recorder, serialised
from fedwitness.models import adapters, pretrained
from fedwitness.models.discovery import MOST_EXAMPLES, Discovery, discover
from fedwitness.models.sharing import split_state
from fedwitness.randomness import secret_bytes
from fedwitness.settings import Settings
from fedwitness.settings.watermark import WatermarkSettings
from fedwitness.tensors import State, state_of, trainable_names
from fedwitness.watermark.code.distillation import LEAST_INPUTS
from fedwitness.watermark.images import Shape, jigsaw
from fedwitness.watermark.keys import SECRET_BYTES, Keys
from fedwitness.watermark.layout import Layout, weight_name
from fedwitness.watermark.placing import as_told, find_layout
from fedwitness.watermark.recipe import CURRENT
from fedwitness.watermark.triggers.encoders import train_encoder

MOST_ORDINARY_VALUES = 1 << 27  # all are stored with the run, and held as float32 for a release

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class KnownData:
    """What the server knows of the federation's data."""

    training_digest: str | None = None  # only a simulation has one
    encoding: Encoding | None = None
    test_inputs: Tensor | None = None  # the server's own


@dataclass(frozen=True)
class WrappedApp:
    """What a wrapper knows of the app around it."""

    applied: dict[str, Any]  # the settings that the wrapper applies: only they are recorded and compared
    found: Discovery | None = None  # how the model is called, if the app told
    shared: Sequence[str] = ()  # the tensors that messages hold, if not all
    bounded: bool = True  # whether anything bounds one client's part in a round. Under Flower's SecAgg+, no.


NO_DATA = KnownData()


def start_run(
    folder: Path,
    settings: Settings,
    model: nn.Module,
    input_shape: Shape,
    classes: int,
    data: KnownData = NO_DATA,
    app: WrappedApp | None = None,
) -> Recorder:
    """Start a run from the model's present weights. A model that cannot be marked leaves nothing behind."""
    refuse_if_taken(folder)
    keys = Keys(secret_bytes(SECRET_BYTES))
    found = as_told(app.found, settings.watermark) if app and app.found else discover(model, input_shape)
    shared = app.shared if app and app.shared else list(model.state_dict())
    interface, state, base = split_state(model, found.interface, shared)
    trainable = [name for name in trainable_names(model) if name in state]
    if not trainable or not all(state[name].isfinite().all() for name in trainable):
        raise InputError("The model must have trainable parameters, all finite, and messages must hold them.")
    layout = _layout(settings.watermark, model, found, trainable) if settings.watermark.enabled else None
    files = model_code(settings.model) | own_code(settings)
    if data.encoding:
        files[ENCODING] = data.encoding.as_bytes()
    if base:
        files[paths.BASE] = serialised(base)
    if config := pretrained.config_of(model):
        files[paths.MODEL_CONFIG] = config
    if config := adapters.config_of(model):
        files[paths.ADAPTER_CONFIG] = config
    if rest := {name: base[name] for name in sorted(adapters.own_names(model) & base.keys())}:
        files[paths.ADAPTER_REST] = serialised(rest)
    if layout and interface.classes:
        files[paths.TRIGGER_MATERIAL] = serialised(_trigger_material(settings.watermark, keys, input_shape))
    anchors = _anchors(settings.watermark.anchors, found) if layout else {}
    if layout and settings.watermark.against_distillation:
        _check_head(model, layout, found, trainable)
        anchors[ORDINARY] = _ordinary_inputs(settings.watermark.anchors, found, data.test_inputs)
    if anchors:
        files[paths.ANCHORS] = serialised(anchors)
    private = settings.privacy is not None
    if private and data.training_digest:
        # A digest tells neighbouring data sets apart. The ledger gets only this file's hash, which is salted.
        files[paths.TRAINING_DIGEST] = f"{data.training_digest} {secrets.token_hex(SECRET_BYTES)}\n".encode()
    bounds = Bounds.resolve(settings.aggregation, {name: state[name] for name in trainable}, private)
    bounds = bounds.with_defences(settings, is_convex(settings, layout, wrapped=bool(app)))
    if app and not app.bounded:  # no noise can cover an update of any length
        bounds = replace(bounds, covers=False, noise_calibrated=False, narrows=False)
    if layout and bounds.covers:  # the noise hides what the veils were there to hide
        layout = replace(layout, veils=())
    applied = app.applied if app else None
    return create_run(
        folder,
        keys,
        state,
        files,
        settings=settings.model_dump(mode="json", include=applied, exclude={"app", "metrics", "evidence"}),
        input_shape=input_shape,
        classes=classes,
        trainable=trainable,
        bounds=asdict(bounds),
        layout=layout and asdict(layout),
        interface=asdict(interface),
        recipe=CURRENT.model_dump(mode="json"),
        training_data=None if private else data.training_digest,
    )


def _layout(settings: WatermarkSettings, model: nn.Module, found: Discovery, trainable: list[str]) -> Layout:
    layout = find_layout(
        model,
        found,
        trainable,
        head=settings.head,
        feature_layer=settings.feature_layer,
        carriers=settings.layers,
    )
    if layout.feature_layer is None and (settings.solver == "paper" or not settings.has_code):
        raise InputError(
            "This model cannot be marked by triggers alone: they need a classifier in which a trainable "
            "layer feeds the head. Use the default watermark.solver and watermark.code."
        )
    holder = layout.feature_layer or layout.head
    if settings.common_mark and not (layout.classes and f"{holder}.weight".lstrip(".") in trainable):
        raise InputError("watermark.common_mark needs a classifier whose last layers are trained and shared.")
    return layout


def _trigger_material(settings: WatermarkSettings, keys: Keys, shape: Shape) -> State:
    if len(shape) != 3 and (settings.encoder == "learned" or isinstance(settings.ood, Path)):
        raise InputError("The learned encoder and watermark.ood files need image inputs.")
    if isinstance(settings.ood, Path):
        sources = load_images(settings.ood, (shape[0], shape[1], shape[2]), settings.triggers)
    else:
        stream, count = keys.stream("sources"), settings.triggers
        made = jigsaw(stream, count, shape) if settings.ood == "jigsaw" else stream.uniform(count, *shape)
        sources = made.mul(255).round().byte()
    return {"sources": sources} | (
        state_of(train_encoder(sources / 255, CURRENT.triggers.key_bits)[0])
        if settings.encoder == "learned"
        else {}
    )


def _anchors(path: Path | None, found: Discovery) -> State:
    """The user's file of public inputs, and the example, unless the file takes its place."""
    interface, batch, anchors = found.interface, found.example or [], {}
    if path and interface.takes_images:
        channels, height, width = interface.inputs[0].shape
        anchors[IMAGES] = load_images(path, (channels, height, width), MOST_EXAMPLES)
    elif path:
        batch = read_inputs(path, {each.name: each.shape for each in interface.inputs}, MOST_EXAMPLES)
    return anchors | {INPUT.format(at): tensor for at, tensor in enumerate(batch)}


def _check_head(model: nn.Module, layout: Layout, found: Discovery, trainable: list[str]) -> None:
    name, (first, *others) = weight_name(layout.head), found.interface.inputs
    is_plain = name in trainable and isinstance(model.get_submodule(layout.head), nn.Linear | nn.Conv2d)
    readable = not (others or first.vocabulary or found.interface.tensors or layout.adapters)
    if not (is_plain and readable and len(model.get_parameter(name)) == layout.classes):
        raise InputError(
            "watermark.against_distillation is for classifiers of images, tables or signals whose weights "
            "are all shared, and whose last layer is trained and has one output for each class."
        )


def _ordinary_inputs(path: Path | None, found: Discovery, test_inputs: Tensor | None) -> Tensor:
    """Made-up inputs will not do: the code has to be where the clients' data is."""
    (kind,) = found.interface.inputs
    most = max(
        LEAST_INPUTS, min(CURRENT.distillation.most_inputs, MOST_ORDINARY_VALUES // math.prod(kind.shape))
    )
    if path and found.interface.takes_images:
        inputs = load_images(path, (kind.shape[0], kind.shape[1], kind.shape[2]), most)
    elif path:
        inputs = read_inputs(path, {kind.name: kind.shape}, most)[0].float()
    else:
        inputs = torch.empty(0) if test_inputs is None else test_inputs[spread(len(test_inputs), most)]
    if len(inputs) < LEAST_INPUTS:
        raise InputError(
            f"watermark.against_distillation needs at least {LEAST_INPUTS} inputs that resemble the clients' "
            f"data, and {path or 'the server'} has {len(inputs)}. Give public or synthetic ones as "
            "watermark.anchors. They need no labels, and about 2,000 work best."
        )
    if not path:
        logger.warning(
            "The code against distillation is shaped on %d of the server's test inputs, which the run folder "
            "keeps. watermark.anchors gives others.",
            len(inputs),
        )
    return inputs
