"""What is learnt, from what, by whom. A client may see all of this."""

from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from fedwitness.encoding import Depth, folded
from fedwitness.settings.section import LocalPath, Section

MAX_GROUPS = 1000
# An epoch of a few dozen rows is one step, and ten such rounds learn nothing. Tuned on public tables.
TABLE_TRAINING = {"steps": 50, "lr": 0.03, "weight_decay": 0.005}

ColumnKind = Literal["number", "date", "category", "ignore"]
COLUMN_KINDS = get_args(ColumnKind)
ColumnSetting = ColumnKind | list[str]  # a list names the categories


class ModelSettings(Section):
    """The [model] table: a built-in model or a factory, and its first weights."""

    name: Literal["small-cnn", "digits-cnn", "preresnet-18", "preresnet-50", "softmax", "mlp"] | None = None
    factory: str | None = Field(None, pattern=r"^[\w.]+:\w+$")
    folder: LocalPath = Field(Path(), validate_default=True)  # where the factory's module is looked for
    weights: LocalPath | None = None
    freeze_backbone: bool = False

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.name and self.factory:
            raise ValueError("give name or factory, not both")
        return self


class DataSettings(Section):
    """The [data] table: where the examples are, how to read them and how to share them out."""

    name: str | None = None
    path: LocalPath | None = None
    domains: list[LocalPath] = Field(default_factory=list)
    label: str | None = Field(None, pattern=r"\S")  # of a table: the column to predict
    columns: dict[str, ColumnSetting] = Field(default_factory=dict)  # by default, by what each holds
    ignore: list[str] = Field(default_factory=list)
    text_columns: list[str] = Field(default_factory=list)  # categories that look like numbers
    encode_from: Literal["all", "test"] = "all"  # the rows that give a table's scales and categories
    signals: bool | None = None  # whether arrays of three axes are signals; by default, by their shape
    bits: Depth | None = None  # that 16-bit image files use; by default, by their highest value
    download_to: LocalPath | None = None
    size: int | None = Field(None, ge=4, le=1024)
    channels: Literal[1, 3] | None = None
    train_limit: PositiveInt | None = None
    test_limit: PositiveInt | None = None
    partition: Literal["iid", "dirichlet", "classes", "domains"] = "iid"
    alpha: PositiveFloat = 0.5
    classes_per_client: PositiveInt = 3

    @property
    def paths(self) -> list[Path]:
        return [self.path] if self.path else self.domains

    @property
    def given_columns(self) -> dict[str, ColumnSetting]:
        """All that the settings say of a table's columns, by folded name. `ignore` prevails."""
        lists: dict[ColumnKind, list[str]] = {"category": self.text_columns, "ignore": self.ignore}
        given = {folded(name): setting for name, setting in self.columns.items()}
        return given | {folded(name): kind for kind, names in lists.items() for name in names}

    @field_validator("columns", mode="before")
    @classmethod
    def _kinds_or_values(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        if len({folded(str(name)) for name in table}) < len(table):
            raise ValueError("names a column twice, in another letter case or spacing")
        for name, setting in table.items():
            if not (setting in COLUMN_KINDS or (setting and isinstance(setting, list))):
                raise ValueError(
                    f"{name!r} must be one of {', '.join(COLUMN_KINDS)}, or a list of categories (found "
                    f"{setting!r:.60}). A name with a full stop needs quotation marks"
                )
        return {name: [*map(str, each)] if isinstance(each, list) else each for name, each in table.items()}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.name, self.path, self.domains))) != 1:
            raise ValueError("give exactly one of name, path and domains")
        if self.label and self.name:
            raise ValueError("label names a column of the table in path, and has no effect with name")
        if self.given_columns and not self.label:
            raise ValueError("columns, ignore and text_columns are for a table, which needs label too")
        if self.given_columns.get(folded(self.label or "")) in ("number", "date", "ignore"):
            raise ValueError(f'the label {self.label!r} holds classes: it can be "category" or their list')
        if self.partition == "domains" and not self.domains:
            raise ValueError('partition = "domains" needs the list domains')
        for key, partition in (("alpha", "dirichlet"), ("classes_per_client", "classes")):
            if key in self.model_fields_set and "partition" not in self.model_fields_set:
                raise ValueError(f'{key} has no effect without partition = "{partition}"')
        return self


class ClientSettings(Section):
    """The [clients] table: how many there are, and how they are drawn and grouped."""

    count: int = Field(10, ge=1, le=100_000)
    per_round: PositiveInt | None = None
    evaluate: bool = False
    groups: int = Field(1, ge=1, le=MAX_GROUPS)  # each trains a model of its own
    group: int | None = Field(None, ge=0)  # the one to train; by default, all

    @property
    def members(self) -> range:
        return range(self.count) if self.group is None else range(self.group, self.count, self.groups)

    @field_validator("per_round", mode="before")
    @classmethod
    def _is_no_fraction(cls, value: object) -> object:
        if isinstance(value, float) and value <= 1:  # Flower's 1.0 means everyone, and would be read as one
            raise ValueError(f"is a number of clients, not a fraction (found {value})")
        return value

    @model_validator(mode="after")
    def _sample_fits(self) -> Self:
        if self.per_round and self.per_round > self.count:
            raise ValueError(f"per_round ({self.per_round}) is more than count ({self.count})")
        if self.groups > self.count:
            raise ValueError(f"groups ({self.groups}) is more than count ({self.count})")
        if self.group is not None and self.group >= self.groups:
            raise ValueError(f"group is {self.group}, but the groups run from 0 to {self.groups - 1}")
        return self


class TrainingSettings(Section):
    """The [training] table: how a built-in client trains in one round."""

    epochs: PositiveInt = 1
    steps: PositiveInt | None = None  # replaces epochs: exactly this many full batches a round
    batch_size: PositiveInt = 32
    optimizer: Literal["sgd", "adam"] = "sgd"
    lr: PositiveFloat = 0.01
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.0
    proximal_mu: NonNegativeFloat = 0.0

    @property
    def sets_the_pace(self) -> bool:
        """Whether the configuration itself says how long a client trains, or by what steps."""
        return bool(self.model_fields_set & {"epochs", "steps", "lr", "optimizer"})

    def for_data(self, data: DataSettings | None) -> Self:
        """These settings, with the defaults for a table if `data` is one and they do not set the pace."""
        if self.sets_the_pace or not (data and data.label):
            return self
        added = TABLE_TRAINING.keys() - self.model_fields_set
        suited = self.model_copy(update={key: TABLE_TRAINING[key] for key in added})
        suited.model_fields_set.difference_update(added)  # they are defaults, and no one's choice
        return suited


class SimulationSettings(Section):
    """The [simulation] table: where simulated clients run."""

    backend: Literal["ray", "inline"] = "ray"
    workers: PositiveInt | None = None
    ray_address: str | None = None
    round_timeout: PositiveFloat = 3600.0  # seconds for one client's work, as in a deployment
