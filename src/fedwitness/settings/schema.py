"""The whole configuration, and reading it with every mistake reported at once."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import ErrorDetails

from fedwitness.errors import InputError
from fedwitness.files import reading
from fedwitness.settings.aggregation import AggregationSettings, check_secure
from fedwitness.settings.app import NOT_FOR_APPS, AppSettings, MetricsSettings, is_given
from fedwitness.settings.attack import AttackSettings
from fedwitness.settings.deployment import DeploymentSettings
from fedwitness.settings.evidence import EvidenceSettings
from fedwitness.settings.privacy import (
    PrivacySettings,
    SitePrivacySettings,
    TopAggSettings,
    check_privacy,
    check_site_privacy,
    with_private_defaults,
)
from fedwitness.settings.section import OwnFunction, Section
from fedwitness.settings.task import (
    ClientSettings,
    DataSettings,
    ModelSettings,
    SimulationSettings,
    TrainingSettings,
)
from fedwitness.settings.watermark import WatermarkSettings

MAX_FILE_BYTES = 1 << 20  # far above any real configuration, so that a wrong file is refused early
# tomllib's time and memory grow with the square of a key's parts. Ours have three at most.
MAX_KEY_PARTS = 32
TOO_DEEP = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_KEY_PARTS}}}"""
)


class Settings(Section):
    """A whole configuration."""

    version: int = Field(1, ge=1, le=1)
    """The file's format."""
    rounds: int = Field(10, ge=1, le=100_000)
    """Rounds of training."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Fixes data splits, the draw of `clients.per_round`, and a simulation's starting weights and training
    order. It never fixes keys, codes, noise or a deployment's starting weights."""
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`. `"auto"` takes CUDA if there is one."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    data: DataSettings | None = None  # a server that only coordinates has none
    clients: ClientSettings = ClientSettings()
    training: TrainingSettings = Field(TrainingSettings(), validate_default=True)
    watermark: WatermarkSettings = WatermarkSettings()
    aggregation: AggregationSettings = AggregationSettings()
    privacy: PrivacySettings | None = None
    site_privacy: SitePrivacySettings | None = None
    topagg: TopAggSettings = TopAggSettings()
    simulation: SimulationSettings = SimulationSettings()
    attack: AttackSettings | None = None
    deployment: DeploymentSettings = DeploymentSettings()
    app: AppSettings | None = None
    metrics: MetricsSettings = MetricsSettings()
    evidence: EvidenceSettings = EvidenceSettings()

    @property
    def planned_rounds(self) -> int | None:
        """The number of rounds, if the configuration fixes it. A user's own app has its own count."""
        return None if self.app else self.rounds

    @property
    def own_functions(self) -> list[OwnFunction]:
        """The user's own rule, attack and trigger, where there are any."""
        attack = self.attack.own_functions.values() if self.attack else ()
        return [*filter(None, [self.aggregation.own_rule]), *attack]

    _private_defaults = model_validator(mode="before")(staticmethod(with_private_defaults))

    @field_validator("training")
    @classmethod
    def _suits_the_data(cls, training: TrainingSettings, info: ValidationInfo) -> TrainingSettings:
        return training.for_data(info.data.get("data"))

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        if self.app and (idle := [key for key in NOT_FOR_APPS if is_given(self, key)]):
            raise ValueError(f"with [app], the app itself decides this, so remove it: {', '.join(idle)}")
        if self.privacy:
            check_privacy(self.aggregation, self.clients, self.data)
            if self.attack and self.attack.own_functions:
                raise ValueError(
                    "[privacy] cannot keep its promise beside an attack of your own, which runs in the "
                    "server's process and could pass on any client's update or data"
                )
        if self.aggregation.secure:
            check_secure(
                self.aggregation,
                self.clients,
                {name for name in ("privacy", "attack") if getattr(self, name)},
            )
        if self.site_privacy:
            check_site_privacy(self.clients, self.data)
        if self.attack:
            self.attack.check_fits(self.clients.count, self.rounds, self.training)
        if not self.aggregation.rebase and self.watermark.enabled and self.watermark.has_code:
            raise ValueError(
                "aggregation.rebase = false leaves every client's code in the global model, where it would "
                'accuse innocent clients; it is allowed only with watermark.solver = "paper" and no code'
            )
        return self


def load_settings(path: str | Path, changes: Mapping[str, Any] | None = None) -> Settings:
    """Read the TOML configuration at `path`, for `simulate` or a wrapper.

    Paths in it are relative to its folder. The result is validated and frozen. Otherwise one InputError
    lists the mistakes, unknown keys included.

    `changes` gives values by dotted key, such as `{"training.lr": 0.1}`, as if the file had them. A table is
    merged into the file's, and None leaves the key out.
    """
    path = Path(path)
    table = read_toml(path)
    for key, value in (changes or {}).items():
        table = _merged(table, _nested(key, value))
    source = f"{path}, as changed," if changes else str(path)
    return parse_settings(table, folder=path.resolve().parent, source=source)


def _nested(key: str, value: Any) -> dict[str, Any]:
    """The tables that TOML makes of `key = value`."""
    try:
        if TOO_DEEP.search(key) or not key.isprintable():
            raise ValueError
        tables = innermost = tomllib.loads(f"{key} = 0")
        while (inner := next(iter(innermost.values()))) != 0:
            innermost = inner
    except (ValueError, StopIteration, AttributeError):
        raise InputError(f"{key!r:.60} is no key. Write one as TABLE.KEY, such as training.lr.") from None
    innermost[next(iter(innermost))] = value
    return tables


def _merged(table: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(table)
    for key, value in changes.items():
        if isinstance(value, Mapping):
            before = merged.get(key)
            inner = _merged(before if isinstance(before, Mapping) else {}, value)
            # Leaving out a key of [attack] must not create that table, and with it an attack.
            value = inner if inner or before is not None or not value else None
        merged[key] = value
    return {key: value for key, value in merged.items() if value is not None}


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file that a user wrote, or raise InputError."""
    try:
        with reading(path), path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES} bytes, the limit for a configuration.")
        text = content.decode("utf-8-sig")
        if TOO_DEEP.search(text):
            raise InputError(f"{path} has a key of over {MAX_KEY_PARTS} dotted parts, the limit.")
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        hint = ". In a path, write / in place of a backslash." if b"\\" in content else ""
        raise InputError(f"{path} is not valid TOML: {error}{hint}") from error


def parse_settings(
    table: Mapping[str, Any], folder: Path = Path(), source: str = "The configuration"
) -> Settings:
    """Validate a configuration's tables, and raise an InputError that lists every mistake."""
    try:
        return Settings.model_validate(table, context={"folder": folder})
    except ValidationError as error:
        mistakes = dict(map(_describe, reversed(error.errors())))
        lines = "".join(f"\n  {key}: {problem}" for key, problem in reversed(mistakes.items()))
        raise InputError(f"{source} cannot be used:{lines}") from None


def _describe(error: ErrorDetails) -> tuple[str, str]:
    section, keys = _locate(error["loc"])
    key = ".".join(keys) or "settings"
    if error["type"] == "extra_forbidden":
        return key, f"unknown key; {_hint(keys[-1], section)}"
    if error["type"] == "model_type":
        return key, f"must be a table, written [{key}] (found {error['input']!r:.60})"
    if error["type"] == "missing":
        return key, "is required"
    if error["type"] == "value_error":
        return key, error["msg"].removeprefix("Value error, ")
    return key, f"{error['msg'][0].lower()}{error['msg'][1:]} (found {error['input']!r:.60})"


def _hint(key: str, section: type[BaseModel]) -> str:
    key = key.lower().replace("-", "_")
    homes = [
        f"in [{name}]"
        for name in Settings.model_fields
        if (table := _table(Settings, name)) and key in table.model_fields
    ]
    if key in Settings.model_fields:
        homes = ["at the top, above the first table"]
    if homes and key not in section.model_fields:
        return f"it belongs {' or '.join(homes)}"
    close = difflib.get_close_matches(key, section.model_fields, n=1)
    return f"did you mean {close[0]}?" if close else f"known keys: {', '.join(section.model_fields)}"


def _table(section: type[BaseModel], key: str) -> type[BaseModel] | None:
    field = section.model_fields.get(key)
    kinds = (field.annotation, *get_args(field.annotation)) if field else ()
    return next((k for k in kinds if isinstance(k, type) and issubclass(k, Section)), None)


def _locate(location: tuple[int | str, ...]) -> tuple[type[BaseModel], list[str]]:
    """The innermost table on the way to an error, and the keys that lead to it."""
    section: type[BaseModel] = Settings
    keys: list[str] = []
    for part in map(str, location):
        keys.append(part)
        inner = _table(section, part)
        if inner is None:
            break
        section = inner
    return section, keys
