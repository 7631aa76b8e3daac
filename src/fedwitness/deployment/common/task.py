"""The model that a federation trains, as the server and as a site each build it."""

import hashlib
import json
import logging
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import torch
from torch import nn

from fedwitness.data import Dataset, load_dataset, load_local
from fedwitness.data.labels import renumbered
from fedwitness.deployment.common.code import Code
from fedwitness.deployment.common.kit import DESCRIPTION, MODEL_CODE, Kit
from fedwitness.deployment.common.probe import Outline
from fedwitness.encoding import Encoding
from fedwitness.errors import InputError
from fedwitness.evidence.model_code import code_digest, model_code
from fedwitness.files import write_files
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
    code: Code  # all that builds the model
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
        if settings.site_privacy:
            raise InputError(
                "[site_privacy] is for simulations. In a deployment each site sets its own budget, with "
                "`fedwitness client --epsilon`. Remove the table."
            )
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
        return cls(model, shape, classes, encoding, _code_of(settings.model), data)

    @classmethod
    def of_site(cls, kit: Kit, approve: Callable[[Code], None] = lambda _: None) -> Self:
        """Build the task from a kit. Only the kit's code runs: nothing that the server sends can name any.

        `approve` sees that code before it runs. The model is built from a copy of just the files that the
        digest covers, since compiled files beside them would otherwise run in their place.
        """
        about = kit.description
        if about.app:
            raise InputError(f"{kit.folder} holds a Flower app, which runs under `fedwitness client` alone.")
        table = {"model": about.model | {"folder": MODEL_CODE}}
        settings = parse_settings(table, kit.folder, str(kit.folder / DESCRIPTION)).model
        files = model_code(settings)
        approve(code := _code_of(settings))
        with ExitStack() as cleanup:
            if files:
                scratch = Path(cleanup.enter_context(TemporaryDirectory(prefix="fedwitness-")))
                write_files(scratch, files)
                settings = settings.model_copy(update={"folder": scratch / MODEL_CODE})
            model = build_model(settings, about.input_shape, about.classes)
            weakref.finalize(model, cleanup.pop_all().close)  # its forward pass may import more of them
        return cls(model, about.input_shape, about.classes, kit.encoding, code)

    def reading(self, data: Path, private: bool = False) -> tuple[Dataset, Self]:
        """A site's examples, and the task with the classes as they were numbered there."""
        examples = load_local(data, self.input_shape, self.classes, self.encoding, private)
        return examples, replace(self, encoding=examples.encoding)

    @cached_property
    def outline(self) -> Outline:
        shapes = sorted((name, tuple(tensor.shape)) for name, tensor in self.model.state_dict().items())
        fit = _digest([self.input_shape, self.classes, shapes])
        return Outline(outline=fit, code=self.code.digest, encoding=self.encoding.digest)


def _with_classes(data: Dataset, names: tuple[str, ...]) -> Dataset:
    y_train, y_test = (
        torch.from_numpy(renumbered(y.numpy(), data.encoding.classes, names, "[data]", "deployment.classes"))
        for y in (data.y_train, data.y_test)
    )
    return replace(data, y_train=y_train, y_test=y_test)


def _code_of(settings: ModelSettings) -> Code:
    return Code.of(code_digest(settings), model_code(settings))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
