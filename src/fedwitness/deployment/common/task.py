"""The model that a federation trains, as the server and as a site each build it."""

import hashlib
import json
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import nn

from fedwitness.data import Dataset, load_dataset, load_local
from fedwitness.data.labels import renumbered
from fedwitness.deployment.common.kit import DESCRIPTION, MODEL_CODE, Kit
from fedwitness.deployment.common.probe import Outline
from fedwitness.encoding import Encoding
from fedwitness.errors import InputError
from fedwitness.evidence.model_code import model_code
from fedwitness.models import build_model
from fedwitness.settings import Settings, parse_settings
from fedwitness.settings.task import ModelSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """The model that is trained, with its inputs and classes."""

    model: nn.Module
    input_shape: tuple[int, ...]
    classes: int
    encoding: Encoding
    code: str  # a digest of all that builds the model
    test_data: Dataset | None = None

    @classmethod
    def of_server(cls, settings: Settings, started: Encoding | None = None) -> Self:
        """Build the task from the server's settings."""
        given = settings.deployment
        if settings.app:
            raise InputError(
                "[app] runs under `fedwitness server` alone, without --control-port or `flwr run`."
            )
        if settings.attack:
            raise InputError("[attack] is for simulations. Remove it from a deployment's configuration.")
        if settings.clients.group is not None and settings.clients.groups > 1:
            raise InputError("clients.group is for simulations. One server runs all of clients.groups.")
        data = load_dataset(settings.data, started) if settings.data else None
        if data and given.input_shape not in (None, data.input_shape):
            raise InputError(
                f"deployment.input_shape is {given.input_shape}, but [data] has {data.input_shape}."
            )
        encoding = data.encoding if data else Encoding()
        if given.class_names:
            data = data and _with_classes(data, given.class_names)
            encoding = encoding.model_copy(update={"classes": given.class_names})
        if data and given.class_count and given.class_count < data.classes:
            raise InputError(f"deployment.classes is {given.class_count}, but [data] has {data.classes}.")
        shape = data.input_shape if data else given.input_shape
        classes = given.class_count or (data.classes if data else None)
        if shape is None or classes is None:
            raise InputError(
                "The server needs a [data] table of test examples, or deployment.input_shape and "
                "deployment.classes."
            )
        if 0 < len(encoding.classes) < classes:
            logger.warning(
                "[data] names %d of the %d classes, so its labels may not be the sites'. Give all the names "
                "as deployment.classes.",
                *(len(encoding.classes), classes),
            )
            encoding = encoding.model_copy(update={"classes": ()})
        model = build_model(settings.model, shape, classes)
        return cls(model, shape, classes, encoding, _code_digest(settings.model), data)

    @classmethod
    def of_site(cls, kit: Kit) -> Self:
        """Build the task from a kit. Only the kit's code runs: nothing that the server sends can name any."""
        about = kit.description
        if about.app:
            raise InputError(f"{kit.folder} holds a Flower app, which runs under `fedwitness client` alone.")
        table = {"model": about.model | {"folder": MODEL_CODE}}
        settings = parse_settings(table, kit.folder, str(kit.folder / DESCRIPTION))
        model = build_model(settings.model, about.input_shape, about.classes)
        return cls(model, about.input_shape, about.classes, kit.encoding, _code_digest(settings.model))

    def reading(self, data: Path) -> tuple[Dataset, Self]:
        """A site's examples, and the task with the classes as they were numbered there."""
        examples = load_local(data, self.input_shape, self.classes, self.encoding)
        return examples, replace(self, encoding=examples.encoding)

    @cached_property
    def outline(self) -> Outline:
        shapes = sorted((name, tuple(tensor.shape)) for name, tensor in self.model.state_dict().items())
        fit = _digest([self.input_shape, self.classes, shapes])
        return Outline(outline=fit, code=self.code, encoding=self.encoding.digest)


def _with_classes(data: Dataset, names: tuple[str, ...]) -> Dataset:
    y_train, y_test = (
        torch.from_numpy(renumbered(y.numpy(), data.encoding.classes, names, "[data]", "deployment.classes"))
        for y in (data.y_train, data.y_test)
    )
    return replace(data, y_train=y_train, y_test=y_test)


def _code_digest(settings: ModelSettings) -> str:
    files = {name: source.replace(b"\r\n", b"\n").hex() for name, source in model_code(settings).items()}
    return _digest([settings.factory or settings.name or "small-cnn", settings.freeze_backbone, files])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
