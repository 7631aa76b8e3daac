"""The small JSON files of a deployment."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from fedwitness.errors import InputError
from fedwitness.files import write_atomically

MAX_FILE_BYTES = 16 << 20


class StoredFile(BaseModel):
    format: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                return cls.model_validate_json(file.read(MAX_FILE_BYTES).decode("utf-8-sig"))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text.") from error
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"] == ("format",):
                raise InputError(f"{path} was written by a newer fedwitness. Upgrade this one.") from None
            where = ".".join(map(str, first["loc"])) or "its text"
            raise InputError(f"{path} is damaged: {where}: {first['msg']}.") from None

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2).encode() + b"\n")
