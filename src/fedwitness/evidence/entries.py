"""What the ledger records. An entry's meaning is permanent: new behaviour gets a new field or kind."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    TypeAdapter,
)

FORMAT = 3
NO_BOUND = 1e12  # the mu that stands for any: JSON has no infinity, and no score comes near it

Stage = Literal["train", "evaluate", "release"]
Shapes = dict[str, tuple[str, tuple[NonNegativeInt, ...]]]  # each tensor's dtype and shape


class Record(BaseModel):
    """The base of all values in the ledger."""

    model_config = ConfigDict(frozen=True)


class Linked(Record):
    """The base of entries, with the fields that the ledger fills in."""

    index: int = -1
    previous: str = ""
    time: str = ""


class RecordedBounds(Record):
    """The values of `clipping.Bounds`. Format 1 has only those without a default."""

    update_clip: float | None
    model_clip: float | None
    model_clip_slope: float
    model_clip_max: float | None
    noise: float
    update_clip_multiple: float | None = None
    model_clip_follows: bool = False
    noise_multiple: float | None = None
    liars: int = 0
    parameters: int = 0
    believed: int = 0  # this and the rest are new in format 3
    covers: bool = False
    noise_calibrated: bool = False
    narrows: bool = False


class Start(Linked):
    """The first entry. It commits to the keys before any copy exists."""

    kind: Literal["start"] = "start"
    format: int = FORMAT
    public_key: str
    key_commitment: str
    settings: dict[str, Any]
    input_shape: tuple[int, ...]
    classes: int  # 0 if the model is no classifier
    tensors: list[str]  # those that messages hold, in their order, which safetensors does not keep
    trainable: list[str]
    bounds: RecordedBounds
    layout: dict[str, Any] | None  # the values of a `Layout`
    interface: dict[str, Any] | None = None  # those of an `Interface`; format 1 has only classifiers
    files: dict[str, str]  # SHA-256 of the run folder's other fixed files
    # Digest of the examples dealt to simulated clients. A private run keeps it out of the ledger, so read
    # `Evidence.training_digest` and `Evidence.simulated`.
    training_data: str | None = None
    shapes: Shapes = Field(default_factory=dict)  # shared or not; format 1 has none
    frozen: dict[str, str] = Field(default_factory=dict)  # the digest of each adapted layer's own weight
    recipe: dict[str, Any] | None = None  # the values of a `Recipe`; formats 1 and 2 have none


class Upgrade(Linked):
    """Records that a run of an earlier format goes on under the rules of this one."""

    kind: Literal["upgrade"] = "upgrade"
    format: int = FORMAT
    bounds: RecordedBounds
    wrapped: bool  # which format 1 does not say


class Enrolment(Linked):
    """A client's joining, with its key if it is a site."""

    kind: Literal["enrolment"] = "enrolment"
    client: str
    row: NonNegativeInt  # of the decoder
    public_key: str | None = None  # in a deployment, the site's identity: hex of its DER form
    key_made_by: Literal["operator", "site"] | None = None  # by the operator's own account, if it kept one


class Contribution(Record):
    """One client's part in a round."""

    client: str
    examples: int | None  # as claimed; a private run keeps nothing here but the client's name
    norm: float | None  # before clipping
    weight: float | None  # its true share of the aggregate, where the rule has one
    own_mark: float | None = None  # in format 2: how many times its copy's code the server took out of it
    counted: int | None = None  # the examples that it counted for; this and the rest are new in format 3
    clip: float | None = None  # its own, where the clip follows the updates
    score: float | None = None  # about what the model that it sent back would score in a trace
    epsilon: float | None = None  # that its site says it trains under


class Checkpoint(Linked):
    """An unmarked model. Writing this entry is what finishes a round."""

    kind: Literal["checkpoint"] = "checkpoint"
    model: NonNegativeInt
    round: NonNegativeInt
    digest: str
    rule: str  # or "initial", or "external" for weights that the caller changed between rounds
    contributions: list[Contribution] = Field(default_factory=list)
    # The bounds applied in this round. `Bounds` has their rules. Format 1 lacks the first: see
    # `Evidence.update_clip`.
    update_clip: float | None = None
    model_clip: float | None = None
    noise: float = 0.0
    model_norm: float | None = None  # before the model clip
    typical_norm: float | None = None  # M_t, where any bound follows it
    facts: dict[str, JsonValue] = Field(default_factory=dict)  # whatever else the rule has to declare
    accuracy: float | None = None
    seconds: float = 0.0
    patches: str | None = None  # stands for the digests of all its patches; None in format 1, or if unmarked
    covered: bool = (
        False  # whether `Disclosure` entries account for all that this round took from its clients
    )

    @property
    def finishes_round(self) -> bool:
        return self.rule not in ("initial", "external")


class Disclosure(Linked):
    """What a round shows of each client's reply. Written before its result leaves the engine."""

    kind: Literal["disclosure"] = "disclosure"
    round: NonNegativeInt
    noise: NonNegativeFloat  # the deviation on each parameter; 0 where the noise is that of [privacy]
    mu: dict[str, NonNegativeFloat]  # the client's influence on the result, in deviations of the noise
    bits: dict[str, NonNegativeInt]  # enough to write down all else of its reply that shaped the round


class Relay(Linked):
    """What a wrapped app was told by clients, or passed on to them, in bits. None is any amount."""

    kind: Literal["relay"] = "relay"
    round: NonNegativeInt
    heard: dict[str, NonNegativeInt | None] = Field(default_factory=dict)  # with no noise, by client
    passed: NonNegativeInt | None = 0  # None where the app made the next model in a way of its own


class Strength(Linked):
    """The amplitude of the code in each layer, for the copies of one model."""

    kind: Literal["strength"] = "strength"
    model: NonNegativeInt
    amplitudes: dict[str, float]
    release_gain: float | None = (
        None  # for a language model's releases; in a second entry, at the first of them
    )


class Digests(Record):
    """What a client is asked to run. See programs.py."""

    code: str | None  # None where a wrapper cannot see its app's code
    settings: str  # of [training], or of an own app's run config
    message: str  # of the config records in an own app's message


class Program(Linked):
    """What goes with the later copies of one stage. It is written before the first, and at each change."""

    kind: Literal["program"] = "program"
    round: NonNegativeInt
    stage: Stage
    digests: Digests
    fedwitness: str  # the server's version
    # The numbers and flags among the settings. A bundle shows the ledger to outsiders, so text is left out.
    numbers: dict[str, bool | int | FiniteFloat]


class Choice(Linked):
    """The pick of a round to release, by figures that clients had reported before the index `until`."""

    kind: Literal["choice"] = "choice"
    round: NonNegativeInt
    metric: str
    bits: NonNegativeInt  # enough to name any of the rounds that it was picked from
    until: NonNegativeInt


class Copy(Linked):
    """A copy for one client. It is written before the copy leaves."""

    kind: Literal["copy"] = "copy"
    client: str
    round: NonNegativeInt
    stage: Stage
    model: NonNegativeInt
    digest: str
    marked: bool
    mark_norm: float
    origin: str | None = None  # see origins.py; this and the next are None in format 1, or if unmarked
    key_commitment: str | None = None  # to the copy's own key


class Drop(Linked):
    """A reply that was refused or never came, with the reason."""

    kind: Literal["drop"] = "drop"
    client: str
    round: NonNegativeInt
    stage: Stage
    reason: str


class Receipt(Linked):
    """A site's signature that it got the copy recorded at index `entry`."""

    kind: Literal["receipt"] = "receipt"
    client: str
    entry: NonNegativeInt
    site_signature: str
    covers_ledger: bool = False  # whether it also signs the hash of that line, and so of all before


class Withheld(Linked):
    """Records that a site answered the copy at index `entry`, but gave no valid receipt for it."""

    kind: Literal["withheld"] = "withheld"
    client: str
    entry: NonNegativeInt


class Revocation(Linked):
    """The end of a site's membership."""

    kind: Literal["revocation"] = "revocation"
    client: str


class Spend(Linked):
    """One noisy sum, written before its noise is drawn. The epsilons are the run's totals with it."""

    kind: Literal["spend"] = "spend"
    round: NonNegativeInt
    noise_multiplier: float
    sampling_rate: float
    delta: float
    epsilon: float
    epsilon_if_sampling_known: float


class Pruning(Linked):
    """Models that are about to be deleted. Of each, one patch of each marked layer is kept."""

    kind: Literal["pruning"] = "pruning"
    models: list[NonNegativeInt]
    digests: list[str]  # of what is kept of each
    levels: dict[str, NonNegativeInt]  # of each layer's patch


Entry = (
    Start
    | Upgrade
    | Enrolment
    | Checkpoint
    | Disclosure
    | Relay
    | Strength
    | Program
    | Choice
    | Copy
    | Drop
    | Spend
    | Receipt
    | Withheld
    | Revocation
    | Pruning
)
ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="kind")])
