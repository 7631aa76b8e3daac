"""Malicious clients, for simulations only."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fedwitness.settings.section import LocalPath, Options, OwnFunction, Section, built_in_or_own, is_own
from fedwitness.settings.task import TrainingSettings

Kind = Literal["centralised", "dba"]
TriggerKind = Literal["bars", "faint", "optimised", "none"]


class AttackSettings(Section):
    """The [attack] table: which simulated clients attack, when and how."""

    kind: Annotated[Kind | str, built_in_or_own(get_args(Kind))] = "centralised"
    """With `"centralised"` every attacker uses the whole trigger, and with `"dba"` its own part.
    `"MODULE:NAME"` is a function of your own, which is given an `AttackRound`."""
    options: Options = Field(default_factory=dict)
    """Keyword arguments for that function. The built-in kinds ignore them."""
    folder: LocalPath | None = None
    """Where your own attack's and trigger's modules are looked for first. By default, beside this file."""
    clients: list[NonNegativeInt] = Field(default_factory=list)
    """The attackers, by number. By default `[0]`, or `[0, 1, 2, 3]` for DBA."""
    trigger: Annotated[TriggerKind | str, built_in_or_own(get_args(TriggerKind))] = "bars"
    """`"bars"` paints DBA's four white bars at the top left. `"faint"` adds to CRFL's four pixels at the
    bottom right, or to a table's last two features. Images need 10 pixels a side. `"optimised"` is found
    during the run. `"MODULE:NAME"` is a function of your own, which stamps a batch of inputs. For an attack
    of your own the default is `"none"`, and then no success is measured."""
    trigger_norm: PositiveFloat = 0.1
    """The L2 norm of the faint trigger. Pixels stop at white."""
    trigger_size: PositiveInt = 5  # as in A3FL
    """The optimised trigger's side in pixels, or its number of features in a table."""
    trigger_steps: PositiveInt = 25  # enough to take a pixel from grey to white
    """Steps of the search for it in each round."""
    target: NonNegativeInt = 0
    """The class that the trigger should give."""
    relabel: bool = True
    """`false` leaves the poisoned examples their true labels."""
    poison_ratio: float = Field(0.3125, ge=0, le=1)  # DBA's 20 examples in a batch of 64
    """The share of each batch that is poisoned, rounded down. With 0, the attackers only scale."""
    shots: Literal["single", "multi"] = "single"
    """Each attacker strikes once, or with `"multi"` in every round from its first."""
    round: PositiveInt = 1
    """The first attacker's first round."""
    interval: NonNegativeInt = 0
    """Rounds from one attacker's start to the next one's."""
    last_round: PositiveInt | None = None
    """The end of a multi-shot attack."""
    scale: PositiveFloat = 1.0
    """The factor on the poisoned update. A factor of the number of clients in a round replaces the model."""
    epochs: PositiveInt | None = None
    """The attackers' epochs when they strike. By default, as in `[training]`."""
    lr: PositiveFloat | None = None
    """Their learning rate then. By default, as in `[training]`."""
    stay_within: Literal["clip", "spread"] | None = None
    """Keep the attackers' update within the clip, or within the honest updates' spread. It takes the place of
    `scale`, `epochs` and `lr`."""
    steps: PositiveInt = 15  # 40 did no better
    """Steps of the search for that update in each round."""

    @property
    def adapts(self) -> bool:
        """Whether the attack depends on the model or the defence, so that these settings do not fix it."""
        return self.trigger == "optimised" or self.stay_within is not None or bool(self.own_functions)

    @property
    def own_functions(self) -> dict[str, OwnFunction]:
        """The user's own `kind` and `trigger`, by those keys, where there are any."""
        return {
            key: OwnFunction(f"attack.{key}", name, self.folder or Path(), options)
            for key, name, options in (("kind", self.kind, self.options), ("trigger", self.trigger, {}))
            if is_own(name)
        }

    @property
    def attackers(self) -> list[int]:
        return self.clients or ([0, 1, 2, 3] if self.kind == "dba" else [0])

    def strikes(self, client: int, round: int) -> bool:
        """Whether that client attacks in that round."""
        if client not in self.attackers:
            return False
        first = self.round + self.interval * self.attackers.index(client)
        return round == first if self.shots == "single" else first <= round <= (self.last_round or round)

    def poisoned(self, batch_size: int) -> int:
        """Count a batch's poisoned examples, rounded down so that the attack stays within its ratio."""
        return int(self.poison_ratio * batch_size + 1e-9)

    def check_fits(self, clients: int, rounds: int, training: TrainingSettings) -> None:
        """Raise ValueError if the attack does not go with the federation."""
        if max(self.attackers) >= clients:
            raise ValueError(
                f"attack.clients has {max(self.attackers)}, but clients run from 0 to {clients - 1}"
            )
        if (latest := self.round + self.interval * (len(self.attackers) - 1)) > rounds:
            raise ValueError(f"an attacker would start in round {latest}, but the run has {rounds} rounds")
        if self.trigger != "none" and self.poison_ratio and not self.poisoned(training.batch_size):
            raise ValueError(
                f"attack.poison_ratio is less than one example in a batch of {training.batch_size}"
            )

    @model_validator(mode="before")
    @classmethod
    def _defaults_for_own_code(cls, table: Any) -> Any:
        if isinstance(table, dict) and (is_own(table.get("kind")) or is_own(table.get("trigger"))):
            return {"folder": ".", "trigger": "none"} | table
        return table

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.clients)) < len(self.clients):
            raise ValueError("clients names a client twice")
        if self.kind == "dba" and len(self.attackers) < 2:
            raise ValueError('kind = "dba" shares the trigger out, so it needs at least two clients')
        if self.last_round and self.shots == "single":
            raise ValueError('last_round needs shots = "multi"')
        if self.last_round and self.last_round < self.round:
            raise ValueError(f"last_round ({self.last_round}) is before round ({self.round})")
        if self.kind == "dba" and self.adapts:
            raise ValueError('kind = "dba" shares out a fixed trigger, and its attackers do not adapt')
        if self.trigger == "none" and not is_own(self.kind):
            raise ValueError(f'kind = "{self.kind}" plants a backdoor, so it needs a trigger')
        if self.stay_within and is_own(self.kind):
            raise ValueError("stay_within makes the attackers' update itself, in place of your own kind")
        if self.trigger == "optimised" and not self.relabel:
            raise ValueError('trigger = "optimised" aims at the target class, so it needs relabel = true')
        if self.stay_within and (idle := self._changed("scale", "epochs", "lr")):
            raise ValueError(f"stay_within sets the update's size itself, so remove {idle}")
        if not self.stay_within and self._changed("steps"):
            raise ValueError("steps needs stay_within")
        if self.trigger != "optimised" and (idle := self._changed("trigger_size", "trigger_steps")):
            raise ValueError(f'only trigger = "optimised" uses {idle}')
        return self

    def _changed(self, *keys: str) -> str:
        """By value, since a ledger lists every key."""
        return ", ".join(
            key for key in keys if getattr(self, key) != AttackSettings.model_fields[key].default
        )
