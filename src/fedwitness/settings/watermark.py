"""How copies are marked."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from fedwitness.settings.section import LocalPath, Section


class WatermarkSettings(Section):
    """The [watermark] table: how copies are marked."""

    enabled: bool = True
    start_round: PositiveInt = 1
    budget: float = Field(0.03, gt=0, le=1)
    solver: Literal["closed-form", "paper"] = "closed-form"
    code: bool | None = None
    encoder: Literal["pattern", "learned"] = "pattern"
    ood: Literal["jigsaw", "noise"] | LocalPath = Field("jigsaw", union_mode="left_to_right")
    triggers: int = Field(100, ge=8, le=2000)
    anchors: LocalPath | None = None
    common_mark: bool = False
    stateless_clients: bool = False  # the operator's word that an app's clients keep nothing between messages
    against_distillation: bool = False
    distillation_strength: float = Field(0.005, gt=0, le=1)  # in nats
    head: str | None = None
    feature_layer: str | None = None
    layers: list[str] = Field(default_factory=list)
    input_range: tuple[float, float] = (0.0, 1.0)
    steps: PositiveInt = 10
    lr: PositiveFloat = 0.01
    beta: NonNegativeFloat = 0.1

    @property
    def has_code(self) -> bool:
        return self.solver == "closed-form" if self.code is None else self.code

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
