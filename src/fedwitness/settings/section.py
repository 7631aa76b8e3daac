"""What every table of the configuration shares."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)


class Section(BaseModel):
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
    try:
        return (folder / path.expanduser()).resolve()
    except (RuntimeError, OSError) as error:  # an unknown ~user, or a loop of links
        raise ValueError(f"{path} cannot be resolved: {error}") from error


# A path as the user wrote it, made absolute against the configuration file's folder.
LocalPath = Annotated[Path, AfterValidator(_beside_the_file)]
