"""Small JSON files, each with the version of its format."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from fedwitness.errors import InputError
from fedwitness.files import reading, write_atomically

MAX_FILE_BYTES = 16 << 20


class StoredFile(BaseModel):
    """The base of JSON files that carry the version of their format."""

    format: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and validate the file, or raise InputError."""
        with reading(path), path.open("rb") as file:
            return cls.parse(file.read(MAX_FILE_BYTES), path)

    @classmethod
    def parse(cls, content: bytes, path: Path) -> Self:
        try:
            return cls.model_validate_json(content.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text.") from error
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"] == ("format",):
                raise InputError(f"{path} was written by a newer fedwitness. Upgrade this one.") from None
            where = ".".join(map(str, first["loc"])) or "its text"
            raise InputError(f"{path} is damaged: {where}: {first['msg']}.") from None

    def as_bytes(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"

    def write(self, path: Path) -> None:
        """Replace the file atomically."""
        write_atomically(path, self.as_bytes())
