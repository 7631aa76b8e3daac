"""How a server treats sites on other machines."""

import math
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from fedwitness.encoding import MAX_CLASSES, tidied
from fedwitness.settings.section import Section

MAX_INPUT_VALUES = 1 << 26  # a colour image of 4,096 x 4,096 fits, and a batch of two takes half a gigabyte


class DeploymentSettings(Section):
    """The [deployment] table: quorums, deadlines and limits for sites."""

    min_sites: PositiveInt | None = None
    """Connected sites for a round to start, and usable updates for it to count. By default, more than half of
    the sites, or of `clients.per_round`."""
    round_timeout: float = Field(3600.0, ge=1, le=30 * 86400)
    """Seconds for a site to fetch its copy, train and reply."""
    gather_seconds: NonNegativeFloat = 60.0
    """After each start of the server, how long `min_sites` wait for the rest."""
    max_reply_mb: PositiveFloat | None = None
    """The largest reply. By default twice the model, plus 2. A single request is limited to 8 MiB."""
    site_groups: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """A group's number, from 0, for each site that is not to be dealt out in turn."""
    input_shape: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=3)] | None = None
    """`[channels, height, width]`, `[channels, time]` or `[features]`, of up to 2²⁶ values. By default, read
    from `[data]`."""
    classes: int | tuple[str, ...] | None = None
    """The classes' names or their number, from 2 to 100,000. By default, read from `[data]`."""

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes if isinstance(self.classes, tuple) else ()

    @property
    def class_count(self) -> int | None:
        return len(self.classes) if isinstance(self.classes, tuple) else self.classes

    @field_validator("input_shape")
    @classmethod
    def _input_fits(cls, shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if shape and math.prod(shape) > MAX_INPUT_VALUES:
            raise ValueError(f"has over {MAX_INPUT_VALUES:,} values, the limit for one input")
        return shape

    @field_validator("classes")
    @classmethod
    def _classes_fit(cls, classes: int | tuple[str, ...] | None) -> int | tuple[str, ...] | None:
        count = len(classes) if isinstance(classes, tuple) else classes
        if count is not None and not 2 <= count <= MAX_CLASSES:
            raise ValueError(f"must be from 2 to {MAX_CLASSES:,} classes (found {count})")
        if isinstance(classes, tuple) and len(set(map(tidied, classes)) - {""}) < len(classes):
            raise ValueError("has an empty name, or one name twice")
        return classes
