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

    What is left out comes from the run's `[attack]` table, if it has one. A value out of range raises
    ValueError.

    Attributes:
        attackers: The number of malicious clients.
        suspects: Names to count among them. The rest are whichever would do the most harm.
        round: The poisoned round. By default, any one.
        scale: The factor on an attacker's update.
        poison_ratio: The poisoned share of each batch.
        radius: The L2 norm of the backdoor's trigger.
        label_flips: Whether poisoning may change labels.
    """

    attackers: int = Field(default=1, ge=1, le=100_000)
    suspects: tuple[str, ...] = ()
    round: PositiveInt | None = None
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
    """How a model is smoothed: noisy copies of it vote. A value out of range raises ValueError.

    Attributes:
        sigma: The noise on each trained weight. By default `aggregation.noise` if it is a number, or else
            0.01.
        samples: The noisy models that bound the vote. By default 1000, or 100 for a large network.
        alpha: The chance that what is said of one example is false.
        bound: How the vote is bounded. CRFL's paper uses `"hoeffding"`.
    """

    sigma: float | None = Field(default=None, ge=1e-12, le=1e6)
    samples: int | None = Field(default=None, ge=10, le=1_000_000)
    alpha: float = Field(default=0.001, ge=1e-12, le=0.5)
    bound: Bound = "clopper-pearson"
