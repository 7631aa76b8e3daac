"""What every table of the configuration shares."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    PlainSerializer,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)


class Section(BaseModel):
    """The base of the configuration's tables."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _true_is_no_number(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        result = handler(value)
        if isinstance(value, bool) and type(result) in (int, float):
            raise ValueError(f"must be a number (found {str(value).lower()})")
        return result


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    folder = (info.context or {}).get("folder", Path())
    path = Path(os.fsdecode(str(path).encode(errors="surrogateescape")))  # UTF-8, whatever the locale
    try:
        return (folder / path.expanduser()).resolve()
    except (RuntimeError, OSError) as error:  # an unknown ~user, or a loop of links
        raise ValueError(f"{path} cannot be resolved: {error}") from error


def _as_text(path: Path) -> str:
    """JSON must be UTF-8, and a file's name need not be."""
    return os.fsencode(path).decode(errors="replace")


# A path as the user wrote it, made absolute against the configuration file's folder.
LocalPath = Annotated[Path, AfterValidator(_beside_the_file), PlainSerializer(_as_text, when_used="json")]
