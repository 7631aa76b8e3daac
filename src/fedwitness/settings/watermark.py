"""How copies are marked."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from fedwitness.settings.section import LocalPath, Section

USUAL_BUDGET = 0.03


class WatermarkSettings(Section):
    """The [watermark] table: how copies are marked."""

    enabled: bool = True
    """`false` sends the plain global model, as a baseline."""
    start_round: PositiveInt = 1
    """Copies of earlier rounds carry no mark and cannot be traced, so a later start gives a warning. Released
    copies are marked all the same."""
    budget: float = Field(USUAL_BUDGET, gt=0, le=1)
    """The code's effect on the outputs, relative to their spread. The automatic noise grows with it."""
    release_budget: float | None = Field(None, gt=0, le=1)
    """The same for released copies, which nobody trains on. By default it is `budget`. But if that is left as
    it is too, a Hugging Face language model's releases are marked at 0.008 nats a token, measured on the
    model's own text, so that text can be traced. That costs 0.8 to 1% of perplexity."""
    solver: Literal["closed-form", "paper"] = "closed-form"
    """How triggers are taught: in closed form, or by the DUW paper's gradient steps."""
    code: bool | None = None
    """Whether copies carry the code. By default they do, except with the `paper` solver. Without it, `trace`
    ranks clients by WSR and accuses nobody."""
    encoder: Literal["pattern", "learned"] = "pattern"
    """A keyed pattern, or a small StegaStamp that is trained when the run starts. The pattern needs no
    training, and costs a copy less accuracy."""
    ood: Literal["jigsaw", "noise"] | LocalPath = Field("jigsaw", union_mode="left_to_right")
    """The images under the triggers. A path is a file or folder of your own."""
    triggers: int = Field(100, ge=8, le=2000)
    """Triggers for each client."""
    anchors: LocalPath | None = None
    """Inputs that resemble the clients' data, such as synthetic images, or an `.npz` file of other inputs. Up
    to 512 are used. `against_distillation` needs at least 200, uses up to 2,560 without their labels, and by
    default takes the server's test set."""
    common_mark: bool = False
    """Also teach every model 32 triggers with secret labels, which show ownership from labels alone."""
    stateless_clients: bool = False
    """Your word that an app's clients keep nothing from one message to the next, not even an optimiser's
    state. Verdicts then count only a copy's own round. If that is untrue, they can be wrong."""
    against_distillation: bool = False
    """Give released copies a code that their students inherit. It is fixed when the run starts."""
    distillation_strength: float = Field(0.005, gt=0, le=1)
    """How far that code moves a copy's probabilities: the mean Kullback-Leibler divergence, in nats."""
    head: str | None = None
    """The name of the head's module, in place of the one that is found."""
    feature_layer: str | None = None
    """The name of the feature layer's module, in place of the one that is found."""
    layers: list[str] = Field(default_factory=list)
    """The modules that carry the code. By default, all."""
    input_range: tuple[float, float] = (0.0, 1.0)
    """What black and white are to the model, for a wrapped app. Setting it, even to `[0, 1]`, confirms the
    range for triggers."""
    steps: PositiveInt = 10
    """The `paper` solver's steps."""
    lr: PositiveFloat = 0.01
    """The `paper` solver's learning rate."""
    beta: NonNegativeFloat = 0.1
    """The `paper` solver's pull towards the global model."""

    @property
    def has_code(self) -> bool:
        return self.solver == "closed-form" if self.code is None else self.code

    @property
    def suits_itself_to_text(self) -> bool:
        """Whether the strength of a language model's releases is left to be measured."""
        return self.has_code and self.release_budget is None and self.budget == USUAL_BUDGET

    @model_validator(mode="after")
    def _range_is_ordered(self) -> Self:
        if self.input_range[0] >= self.input_range[1]:
            raise ValueError("input_range must be [black, white], with black the lower")
        return self

    @model_validator(mode="after")
    def _distillation_has_a_code(self) -> Self:
        if self.against_distillation and not self.has_code:
            raise ValueError("against_distillation needs the code, which the solver or `code` turns off")
        return self
