"""What the server and a site tell each other in a secure round. Either of them may be hostile."""

from typing import Annotated, Literal

from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, TypeAdapter

from fedwitness.settings.aggregation import MOST_DEMANDED

KEY = "fedwitness-secure"  # of the one value, in any config record of a message, that holds its step
MOST_SEATS = 1000  # far more than a server puts in one sum, and few enough to bound a site's work

# A round has two sums. The first tells how long the updates are, which sets the clip of the second.
Sum = Literal["lengths", "updates"]
SUMS: tuple[Sum, ...] = ("lengths", "updates")
Seat = Annotated[int, Field(ge=0, lt=MOST_SEATS)]  # a site's place in one sum
Token = Annotated[bytes, Field(max_length=1024)]  # a key, a share, or two shares under encryption
Number = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Refusal(Exception):
    """The reason why a site does not take a step. It says nothing of the site's data."""


class Wire(BaseModel):
    """The base of values that travel as JSON."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", extra="forbid")

    def as_content(self) -> RecordDict:
        return RecordDict({KEY: ConfigRecord({KEY: self.model_dump_json()})})


class Keys(Wire):
    """A site's two public keys for one sum: to agree on masks, and to encrypt shares."""

    masking: Token
    sealing: Token


class Roll(Wire):
    """The sites of one sum by seat, and how many of their shares rebuild a secret."""

    keys: list[Keys] = Field(max_length=MOST_SEATS)
    threshold: PositiveInt


class Greet(Wire):
    """Asks whether a node masks its updates, before it is given anything to train."""

    step: Literal["greet"] = "greet"


class Train(Wire):
    """Goes with a copy. It asks the site to train and keep its update, and names the tensors that count."""

    step: Literal["train"] = "train"
    parameters: list[str]  # by their keys in the message, as are the next
    frozen: list[str]
    statistics: dict[str, str]  # each one's name in the model, and its key
    head: tuple[str, int] | None  # while the kind of outputs is unknown: its key, and its axis of outputs
    wants_count: bool


class Offer(Wire):
    """A site's answer to `Train`."""

    keys: dict[Sum, Keys] = Field(min_length=len(SUMS))
    min_sites: int = Field(ge=2, le=MOST_DEMANDED)
    examples: float | None = None


class Share(Wire):
    """Asks a site to share its secrets among the others."""

    step: Literal["share"] = "share"
    rolls: dict[Sum, Roll] = Field(min_length=len(SUMS))


class Shared(Wire):
    """A site's answer to `Share`: what each other seat is to get."""

    sealed: dict[Sum, dict[Seat, Token]] = Field(min_length=len(SUMS))


class Mask(Wire):
    """Gives a site the others' shares, and asks for its masked term of one sum."""

    step: Literal["mask"] = "mask"
    sum: Sum
    sealed: dict[Seat, Token]
    clips: dict[str, Number] = {}  # the largest norm of each block
    scales: dict[str, Number] = {}  # the whole numbers to one unit of each block, with the site's weight
    share: Number = 0.0  # of the sum's weight


class Unmask(Wire):
    """Names the seats whose terms arrived, and asks for the shares that take the masks off their sum."""

    step: Literal["unmask"] = "unmask"
    sum: Sum
    summed: set[Seat]


class Revealed(Wire):
    """A site's answer to `Unmask`: one share for each seat."""

    shares: dict[NonNegativeInt, Token] = Field(max_length=MOST_SEATS)


Step = Greet | Train | Share | Mask | Unmask
STEP: TypeAdapter[Step] = TypeAdapter(Annotated[Step, Field(discriminator="step")])


def text_in(content: RecordDict) -> str | None:
    """Find the JSON of a step, or of its answer, in a message."""
    texts = (record.get(KEY) for record in content.config_records.values())
    return next((text for text in texts if isinstance(text, str)), None)
