"""How replies become the next global model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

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

from fedwitness.settings.section import LocalPath, Options, OwnFunction, Section, built_in_or_own, is_own
from fedwitness.settings.task import ClientSettings

MOST_DEMANDED = 100  # sites in a sum: the work of sharing secrets grows with the cube of their number
FEWEST_SITES = 3  # in a sum of two, each site can work out the other's update from the model

RuleName = Literal["fedavg", "rfa", "median", "trimmed-mean", "krum", "topagg"]
RULES = get_args(RuleName)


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

    rule: Annotated[RuleName | str, built_in_or_own(RULES)] = "fedavg"
    """How updates are combined. `rfa`, `median`, `trimmed-mean` and `krum` are the robust rules.
    `"MODULE:NAME"` is a function of your own, which is given a `RuleRound`."""
    options: Options = Field(default_factory=dict)
    """Keyword arguments for that function. The built-in rules ignore this key and the next two."""
    folder: LocalPath | None = None
    """Where its module is looked for first. By default, beside this file."""
    resembles: Literal["fedavg", "rfa", "median", "trimmed-mean", "krum"] | None = None
    """The built-in rule whose result yours stays nearest to. Your rule's sensitivity to each client is
    measured from that. Without it, no theorem covers the copies that clients train on."""
    weights: Literal["examples", "equal"] = "examples"
    """`"examples"` weighs a client by the count that it claims, and `"equal"` ignores the claim. The default
    is `"equal"` for the robust rules and your own, and under `[privacy]`."""
    max_examples: PositiveInt = 10_000_000
    """A reply that claims more is dropped."""
    liars: int | None = Field(None, ge=0, le=100)
    """So many clients together get at most half of a round's weight by their claims. Higher values cut more
    honest claims. With 0, no claim is cut at all."""
    sizes: dict[str, PositiveInt] = Field(default_factory=dict)
    """True example counts by client name, such as `{ north = 9000 }`. They replace those clients' claims."""
    update_clip: ClipSetting = "auto"
    """The largest L2 norm of one update. `"auto"` follows the updates. Under `[privacy]` the default is 1."""
    model_clip: ClipSetting = "auto"
    """The model's norm in round t is at most `model_clip` + t * `model_clip_slope`. Under `[privacy]` the
    default is `"off"`."""
    model_clip_slope: NonNegativeFloat | None = None
    """The growth of that bound in each round. By default 0, or as `"auto"` sets it."""
    model_clip_max: PositiveFloat | None = None
    """Where the growth stops."""
    noise: Annotated[NonNegativeFloat | Literal["auto", "off"], WrapValidator(_one_message)] = "auto"
    """The standard deviation of the noise on each parameter, which `seed` does not fix. Under `[privacy]` the
    default is `"off"`."""
    rebase: bool = True
    """`false` averages replies with their marks, as the DUW paper does. It is allowed only for the paper's
    solver with no code."""
    trim: float = Field(0.2, ge=0, lt=0.5)
    """For `trimmed-mean`: the share of updates cut from each end, rounded down. With under five updates, 0.2
    cuts none."""
    krum_malicious: NonNegativeInt = 1
    """For `krum`: the malicious clients to allow for in a round. Its guarantee needs more than twice as many
    updates, plus 2."""
    krum_keep: PositiveInt = 1
    """For `krum`: how many updates to average. More than one is Multi-Krum."""

    secure: bool = False
    """Sites mask their updates, so that the server learns only sums of them. It needs `rule = "fedavg"`."""
    min_sites: int = Field(FEWEST_SITES, ge=2, le=MOST_DEMANDED)
    """With `secure`: the fewest sites in any sum that is unmasked. A site can demand more."""

    @property
    def own_rule(self) -> OwnFunction | None:
        """The user's own rule, if there is one."""
        own = OwnFunction("aggregation.rule", self.rule, self.folder or Path(), self.options)
        return own if is_own(self.rule) else None

    @model_validator(mode="after")
    def _sizes_are_used(self) -> Self:
        if self.sizes and self.weights == "equal":
            raise ValueError('sizes has no effect unless weights = "examples"')
        return self

    @model_validator(mode="before")
    @classmethod
    def _robust_rules_ignore_claims(cls, table: Any) -> Any:
        """Under example weights, one client could claim a majority for itself."""
        if isinstance(table, dict) and is_own(table.get("rule")):
            return {"weights": "equal", "folder": "."} | table
        if isinstance(table, dict) and table.get("rule") in ("rfa", "median", "trimmed-mean", "krum"):
            return {"weights": "equal"} | table
        return table


def check_secure(aggregation: AggregationSettings, clients: ClientSettings, tables: set[str]) -> None:
    """Raise ValueError with every setting, or other of the given `tables`, that secure sums rule out."""
    sites = min(clients.per_round or clients.count, clients.count // clients.groups)
    if conflicts := "".join(f"\n    {each}" for each in _conflicts(aggregation, sites, tables)):
        raise ValueError(f"with aggregation.secure, the server sees no single update:{conflicts}")


def _conflicts(aggregation: AggregationSettings, sites: int, tables: set[str]) -> Iterator[str]:
    if aggregation.rule != "fedavg":
        yield f'aggregation.rule = "{aggregation.rule}" must see each update, to judge it. Use "fedavg".'
    if aggregation.update_clip == "off":
        yield 'aggregation.update_clip = "off" leaves a sum of whole numbers no range. Use "auto".'
    if not aggregation.rebase:
        yield "aggregation.rebase = false averages whole replies, and sites mask only their updates."
    if sites < aggregation.min_sites:
        yield (
            f"a round, or a group, has only {sites} of the {aggregation.min_sites} clients that "
            "aggregation.min_sites asks for. So small a sum would show too much of each."
        )
    if "privacy" in tables:
        yield (
            "[privacy] hides whether a client took part, which a secure sum tells the others. It also needs "
            "the server to clip. Let each site keep a budget instead: --epsilon, or [site_privacy]."
        )
    if "attack" in tables:
        yield "[attack]'s clients would clip themselves, as no real attacker does, and so seem too weak."
