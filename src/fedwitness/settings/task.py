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
    """A built-in model. Without it or `factory`, `"small-cnn"`."""
    factory: str | None = Field(None, pattern=r"^[\w.]+:\w+$")
    """`"MODULE:FUNCTION"`, in place of `name`. It takes no arguments and returns a `torch.nn.Module`."""
    folder: LocalPath = Field(Path(), validate_default=True)
    """Where that module is looked for first. Installed modules are found too."""
    weights: LocalPath | None = None
    """Starting weights: safetensors, or a `state_dict` from `torch.save`, bare or inside a checkpoint.
    Pickled objects are never loaded."""
    freeze_backbone: bool = False
    """Train only the last Linear layer. BatchNorm statistics are frozen too."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.name and self.factory:
            raise ValueError("give name or factory, not both")
        return self


class DataSettings(Section):
    """The [data] table: where the examples are, how to read them and how to share them out."""

    name: str | None = None
    """A known data set. Case and punctuation are ignored. Give one of `name`, `path` and `domains`."""
    path: LocalPath | None = None
    """An `.npz`, `.csv` or `.tsv` file, a folder of IDX files or a folder of images."""
    domains: list[LocalPath] = Field(default_factory=list)
    """Several such paths, with the same classes. Grey images become colour if any are colour."""
    label: str | None = Field(None, pattern=r"\S")
    """For a table: the column to predict."""
    columns: dict[str, ColumnSetting] = Field(default_factory=dict)
    """Each column's kind, or its list of categories. By default, by what it holds. `init` writes it."""
    ignore: list[str] = Field(default_factory=list)
    """Columns to leave out, as with `"ignore"` in `columns`."""
    text_columns: list[str] = Field(default_factory=list)
    """Columns of categories that look like numbers, as with `"category"` in `columns`."""
    encode_from: Literal["all", "test"] = "all"
    """The rows that give a table's scales and categories. Under `[privacy]` the default is `"test"`."""
    signals: bool | None = None
    """Whether an array of three axes holds signals, and not grey images. By default, by its shape."""
    bits: Depth | None = None
    """The bits that files of 16-bit grey use. By default, by the brightest pixel."""
    download_to: LocalPath | None = None
    """torchvision's root for a named set. By default `~/.cache/fedwitness`, following `XDG_CACHE_HOME`."""
    size: int | None = Field(None, ge=4, le=1024)
    """Resize images to this width and height. By default, as stored."""
    channels: Literal[1, 3] | None = None
    """Make images grey or colour. By default, as stored."""
    train_limit: PositiveInt | None = None
    """Use this many training examples of each source, keeping the class shares. By default, all."""
    test_limit: PositiveInt | None = None
    """The same for test examples."""
    partition: Literal["iid", "dirichlet", "classes", "domains"] = "iid"
    """How training examples are dealt to simulated clients."""
    alpha: PositiveFloat = 0.5
    """For `"dirichlet"`: the smaller, the more the clients differ."""
    classes_per_client: PositiveInt = 3
    """For `"classes"`: how many classes each client has."""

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
    """The number of clients."""
    per_round: PositiveInt | None = None
    """How many train in each round: a number, not a fraction. By default, all."""
    evaluate: bool = False
    """After each round, send the clients marked copies to score. In a simulation each has an even share of
    the test split. The server always scores the global model itself."""
    groups: int = Field(1, ge=1, le=MAX_GROUPS)
    """Disjoint groups, each with its own model, whose vote is certified. Client i joins group i mod `groups`.
    `simulate` trains each in turn, as an ordinary run in `RUN/groups/`."""
    group: int | None = Field(None, ge=0)
    """Train this group alone, as an ordinary run in `RUN`, so that groups can run on different machines."""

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
    """Passes over a client's data in a round."""
    steps: PositiveInt | None = None
    """Replaces `epochs` by exactly this many full batches. For a table, if none of `epochs`, `steps`, `lr`
    and `optimizer` is given, the defaults are 50 steps, `lr` 0.03 and `weight_decay` 0.005."""
    batch_size: PositiveInt = 32
    """Examples in a step. A lone last example joins the batch before it, so BatchNorm never sees one."""
    optimizer: Literal["sgd", "adam"] = "sgd"
    """The optimiser, whose state starts afresh in each round."""
    lr: PositiveFloat = 0.01
    """The learning rate. For a table, see `steps`."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's momentum."""
    weight_decay: NonNegativeFloat = 0.0
    """The L2 penalty. For a table, see `steps`."""
    proximal_mu: NonNegativeFloat = 0.0
    """FedProx: adds mu/2 times the squared distance from the copy received."""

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
    """`"inline"` runs the clients in this process, one at a time: no start-up, and debuggers work."""
    workers: PositiveInt | None = None
    """Ray workers, on which the clients take turns. By default one for each core, but no more than there are
    clients or gigabytes of free memory. On GPUs, as many as fit in 70% of each card's free memory."""
    ray_address: str | None = None
    """`HOST:PORT` of a running cluster, or `"auto"`. The variable `RAY_ADDRESS` is read only for `"auto"`. A
    cluster's token is found where Ray looks for it."""
    round_timeout: PositiveFloat = 3600.0
    """Seconds for one client's work. Past that, its reply is dropped and its Ray worker is replaced."""
