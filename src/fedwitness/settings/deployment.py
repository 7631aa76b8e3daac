"""How a server treats sites on other machines."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from fedwitness.settings.section import Section


class DeploymentSettings(Section):
    min_sites: PositiveInt | None = None  # by default, more than half of those asked
    round_timeout: float = Field(3600.0, ge=1, le=30 * 86400)
    gather_seconds: NonNegativeFloat = 60.0
    max_reply_mb: PositiveFloat | None = None  # by default, twice the model's size and a margin
    # A server without [data] cannot read these off its examples.
    input_shape: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=3)] | None = None
    classes: int | None = Field(None, ge=2)
