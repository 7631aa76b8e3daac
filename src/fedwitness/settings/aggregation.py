"""How replies become the next global model."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from fedwitness.settings.section import Section


def _one_message(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, bool):
        return "auto" if value else "off"
    try:
        return handler(value)
    except ValidationError:
        raise ValueError(f'must be a positive number, "auto" or "off" (found {value!r:.60})') from None


ClipSetting = Annotated[PositiveFloat | Literal["auto", "off"], WrapValidator(_one_message)]


class AggregationSettings(Section):
    """The [aggregation] table: the rule, the weights, the clips and the noise."""

    rule: Literal["fedavg", "rfa", "median", "trimmed-mean", "krum", "topagg"] = "fedavg"
    weights: Literal["examples", "equal"] = "examples"
    max_examples: PositiveInt = 10_000_000
    # This many clients together get at most half of a round's weight. Higher values cut more honest claims.
    # With 0, not even a claim beyond belief is cut.
    liars: int | None = Field(None, ge=0, le=100)
    sizes: dict[str, PositiveInt] = Field(default_factory=dict)  # true example counts, by client name
    update_clip: ClipSetting = "auto"
    model_clip: ClipSetting = "auto"  # rho_t = model_clip + model_clip_slope * t, up to model_clip_max
    model_clip_slope: NonNegativeFloat | None = None
    model_clip_max: PositiveFloat | None = None
    noise: Annotated[NonNegativeFloat | Literal["auto", "off"], WrapValidator(_one_message)] = "auto"
    rebase: bool = True
    trim: float = Field(0.2, ge=0, lt=0.5)
    krum_malicious: NonNegativeInt = 1
    krum_keep: PositiveInt = 1

    @model_validator(mode="after")
    def _sizes_are_used(self) -> Self:
        if self.sizes and self.weights == "equal":
            raise ValueError('sizes has no effect unless weights = "examples"')
        return self

    @model_validator(mode="before")
    @classmethod
    def _robust_rules_ignore_claims(cls, table: Any) -> Any:
        """Under example weights, one client could claim a majority for itself."""
        if isinstance(table, dict) and table.get("rule") in ("rfa", "median", "trimmed-mean", "krum"):
            return {"weights": "equal"} | table
        return table
