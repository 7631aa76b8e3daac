"""How replies become the next global model."""

from typing import Annotated, Any, Literal

from pydantic import (
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from fedwitness.settings.section import Section


def _one_message(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, bool):
        return "auto" if value else "off"
    try:
        return handler(value)
    except ValidationError:
        raise ValueError(f'must be a positive number, "auto" or "off" (found {value!r:.60})') from None


Bound = Annotated[PositiveFloat | Literal["auto", "off"], WrapValidator(_one_message)]


class AggregationSettings(Section):
    rule: Literal["fedavg"] = "fedavg"
    weights: Literal["examples", "equal"] = "examples"
    max_examples: PositiveInt = 10_000_000
    update_clip: Bound = "auto"
    model_clip: Bound = "auto"  # rho_t = model_clip + model_clip_slope * t, up to model_clip_max
    model_clip_slope: NonNegativeFloat | None = None
    model_clip_max: PositiveFloat | None = None
    noise: Annotated[NonNegativeFloat | Literal["auto", "off"], WrapValidator(_one_message)] = "auto"
    rebase: bool = True
