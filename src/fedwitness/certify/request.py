"""What the user may choose: the attack to be certified against, and how the noisy models are sampled."""

from typing import Any, Self

from pydantic import Field, PositiveInt, ValidationError, model_validator

from fedwitness.certify.mathematics.votes import Bound
from fedwitness.errors import InputError
from fedwitness.settings.section import Section


class Options(Section):
    """The base of settings that come from the command line."""

    @classmethod
    def given(cls, **values: Any) -> Self:
        """From command-line options of the same names. None is an option that was not given."""
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            option = "".join(f"--{name}: ".replace("_", "-") for name in first["loc"][:1])
            raise InputError(f"{option}{first['msg'].removeprefix('Value error, ')}.") from None


class Threat(Options):
    """The attack to certify against. Each size is an upper limit: a certificate covers smaller attacks too.

    What is left out comes from the run's [attack] table, if it has one.
    """

    attackers: int = Field(default=1, ge=1, le=100_000)
    suspects: tuple[str, ...] = ()  # by default, whichever clients would do the most harm
    round: PositiveInt | None = None  # by default, any one round
    scale: float = Field(default=1.0, ge=1, le=1e9)
    poison_ratio: float = Field(default=0.05, gt=0, le=1)
    radius: float = Field(default=0.1, ge=0, le=1e9)
    label_flips: bool = True

    @model_validator(mode="after")
    def _count_fits_names(self) -> Self:
        if "attackers" in self.model_fields_set and self.attackers < len(set(self.suspects)):
            raise ValueError(f"{len(set(self.suspects))} suspects are more than {self.attackers} attackers")
        return self


class Sampling(Options):
    """How a model is smoothed: `samples` noisy models vote, with noise `sigma` on each trained weight.

    `alpha` is the chance that what is said of one example is false.
    """

    sigma: float | None = Field(default=None, ge=1e-12, le=1e6)  # by default, see `subject.default_sigma`
    samples: int | None = Field(default=None, ge=10, le=1_000_000)  # by default, see `workload`
    alpha: float = Field(default=0.001, ge=1e-12, le=0.5)
    bound: Bound = "clopper-pearson"
