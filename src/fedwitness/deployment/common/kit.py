"""A site's start-up kit: where the server is, whom to trust, and the model to train."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from fedwitness.deployment.common.address import Address
from fedwitness.deployment.common.site_keys import as_hex, load_private_key
from fedwitness.deployment.common.tls import load_certificate
from fedwitness.encoding import ENCODING, Encoding
from fedwitness.errors import InputError
from fedwitness.evidence.fingerprint import fingerprint
from fedwitness.stored import StoredFile

# Within a kit.
DESCRIPTION = "kit.json"
AUTHORITY = "ca.crt"
KEY = "site.key"
MODEL_CODE = "model"
APP_CODE = "app"
RECEIVED = "received"


class Description(StoredFile):
    """What a kit says of its site, the server and the task."""

    format: Literal[1, 2] = 1  # type: ignore[assignment]  # 2 has an app
    name: str
    address: str
    public_key: str = Field(pattern=r"^([0-9a-f]{2})+$")
    # For the built-in loop: the configuration's [model], without its paths, and the shapes.
    model: dict[str, Any] = Field(default_factory=dict)
    input_shape: tuple[PositiveInt, ...] = ()
    classes: NonNegativeInt = 0
    app: list[str] | None = None  # in their place, the files of a user's own app

    @model_validator(mode="after")
    def _has_a_task(self) -> Self:
        if not (self.app or (self.input_shape and self.classes)):
            raise ValueError("it describes neither a model nor an app")
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in self.app or ()):
            raise ValueError("it names a file outside the kit")
        return self


@dataclass(frozen=True)
class Kit:
    """An opened kit, with its site's key."""

    folder: Path
    description: Description
    address: Address
    key_file: Path
    key: ec.EllipticCurvePrivateKey
    opening: str = field(default_factory=lambda: secrets.token_hex(8), compare=False)  # new at each start

    @classmethod
    def open(cls, folder: Path, key_file: Path | None = None, address: str | None = None) -> Self:
        """Read a kit, with another key file or address if given."""
        if not (folder / DESCRIPTION).is_file():
            raise InputError(
                f"{folder} is not a kit: it has no {DESCRIPTION}. Give the folder that the operator sent, "
                "unpacked."
            )
        description = Description.read(folder / DESCRIPTION)
        load_certificate(folder / AUTHORITY)
        if key_file is None and not (folder / KEY).exists():
            raise InputError(
                f"{folder} has no {KEY}. Copy it from the site's earlier kit. If the site keeps its own key, "
                "give it with --key."
            )
        key_file = key_file or folder / KEY
        key = load_private_key(key_file)
        if as_hex(key.public_key()) != description.public_key:
            raise InputError(
                f"{key_file} is not the key of {description.name}, whose fingerprint is "
                f"{fingerprint(description.public_key)}. Give that key with --key."
            )
        provisioned = Address.parse(description.address)
        server = Address.parse(address, provisioned.port) if address else provisioned
        return cls(folder, description, server, key_file, key)

    @property
    def name(self) -> str:
        return self.description.name

    @property
    def encoding(self) -> Encoding:
        """The federation's classes and columns, if the kit has them."""
        return Encoding.read(self.folder / ENCODING) if (self.folder / ENCODING).exists() else Encoding()

    @property
    def authority(self) -> Path:
        return self.folder / AUTHORITY
