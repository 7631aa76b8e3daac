"""What every table of the configuration shares."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

FUNCTION = r"^[\w.]+:\w+$"  # MODULE:NAME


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


@dataclass(frozen=True)
class OwnFunction:
    """A user's function that a setting names, in place of something built in."""

    setting: str
    name: str
    folder: Path
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.setting} {self.name}"


def is_own(name: object) -> bool:
    """Whether a setting's value is MODULE:NAME."""
    return isinstance(name, str) and re.fullmatch(FUNCTION, name) is not None


def built_in_or_own(names: Sequence[str]) -> BeforeValidator:
    """Validate a setting that takes one of `names`, or MODULE:NAME."""

    def checked(value: Any) -> Any:
        if value in names or is_own(value):
            return value
        hint = "".join(f'; did you mean "{each}"?' for each in get_close_matches(str(value), names, n=1))
        choices = ", ".join(map(json.dumps, names))
        raise ValueError(f'must be {choices} or your own "MODULE:NAME" (found {value!r:.60}){hint}')

    return BeforeValidator(checked)


def _storable(options: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(options, allow_nan=False))
    except (TypeError, ValueError):
        raise ValueError("the ledger can record no date, inf or nan. Give it as text") from None


Options = Annotated[dict[str, Any], AfterValidator(_storable)]  # an own function's keyword arguments
