"""The model that a federation trains, as the server and as a site each build it."""

import hashlib
import json
from dataclasses import dataclass
from typing import Self

from torch import nn

from fedwitness.data import Dataset, load_dataset
from fedwitness.deployment.common.kit import DESCRIPTION, MODEL_CODE, Kit
from fedwitness.errors import InputError
from fedwitness.models import build_model
from fedwitness.settings import Settings, parse_settings


@dataclass(frozen=True)
class Task:
    model: nn.Module
    input_shape: tuple[int, ...]
    classes: int
    test_data: Dataset | None = None

    @classmethod
    def of_server(cls, settings: Settings) -> Self:
        given = settings.deployment
        if settings.attack:
            raise InputError("[attack] is for simulations. Remove it from a deployment's configuration.")
        if settings.clients.groups > 1:
            raise InputError(
                "clients.groups is for simulations. Run one federation for each group, and then "
                "`fedwitness certify RUN RUN ...`."
            )
        data = load_dataset(settings.data) if settings.data else None
        if data and given.input_shape not in (None, data.input_shape):
            raise InputError(
                f"deployment.input_shape is {given.input_shape}, but [data] has {data.input_shape}."
            )
        if data and given.classes and given.classes < data.classes:
            raise InputError(f"deployment.classes is {given.classes}, but [data] has {data.classes}.")
        shape = data.input_shape if data else given.input_shape
        classes = given.classes or (data.classes if data else None)
        if shape is None or classes is None:
            raise InputError(
                "The server needs a [data] table of test examples, or deployment.input_shape and "
                "deployment.classes."
            )
        return cls(build_model(settings.model, shape, classes), shape, classes, data)

    @classmethod
    def of_site(cls, kit: Kit) -> Self:
        """Only the kit's code runs. Nothing that the server sends later can name any."""
        about = kit.description
        table = {"model": about.model | {"folder": MODEL_CODE}}
        settings = parse_settings(table, kit.folder, str(kit.folder / DESCRIPTION))
        model = build_model(settings.model, about.input_shape, about.classes)
        return cls(model, about.input_shape, about.classes)

    @property
    def outline(self) -> str:
        """Equal for two tasks whose weights and data fit each other."""
        shapes = sorted((name, tuple(tensor.shape)) for name, tensor in self.model.state_dict().items())
        return hashlib.sha256(json.dumps([self.input_shape, self.classes, shapes]).encode()).hexdigest()
