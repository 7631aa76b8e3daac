"""The constants that shape a mark, or that a reader needs to find one again. A run's ledger records them.

The defaults here are those of runs that record no recipe, and so must never change. To tune a constant, give
`CURRENT` another value. To change a formula, add a field whose default keeps the old one. An older fedwitness
refuses a field or a version that it does not know.

A ledger may be an adversary's, so every value has limits that keep the work finite and the memory bounded.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedwitness.errors import EvidenceError, InputError

Few = Annotated[int, Field(ge=1, le=64)]
Count = Annotated[int, Field(ge=1, le=1024)]
Samples = Annotated[int, Field(ge=16, le=16_384)]
Share = Annotated[float, Field(ge=1e-4, le=1)]
Factor = Annotated[float, Field(ge=1e-4, le=100)]
_SHORT = Field(min_length=1, max_length=16)


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class CodeRecipe(_Frozen):
    """Which directions the code avoids, and how strong it is."""

    # How many of a layer's strongest input directions it avoids, and down to what share of the mean energy.
    # Tuned on image classifiers. The feature layer also carries the triggers, and so avoids more.
    rank: Count = 64
    ridge: Factor = 0.1
    feature_rank: Count = 128
    feature_ridge: Factor = 0.02
    samples: Samples = 2048  # of a layer's inputs: many times the rank, and a fit in milliseconds
    least_sampled: Count = 48  # the anchors that those come from, however many patches each has
    gradient_parts: Few = 6  # a backward pass keeps every activation, so it gets one such part of the anchors
    forward_parts: Few = 3  # and a pass without one gets twice as many
    most_amplitude: Share = 0.5  # of the layer's weights, however little the outputs would notice
    most_veil: Share = 0.25  # less, because the adapter is trained on what passes through it
    fixed_spread: Factor = 2.0  # stands in for the scores' where the mark must not depend on the weights
    # A classifier's answer outlasts a change of its scores up to their margin. A regression's error or a
    # perplexity feels all of it: at a third of the default budget, an R squared of 0.99 gains 0.5% of error.
    share_without_margin: Share = 1 / 3
    # Early on, BatchNorm's running statistics lag so far that a code which they hide can swamp training. With
    # a batch's own statistics it may have this multiple of its budget, which a settled model stays under.
    in_training: Factor = 5.0
    in_first_training: Factor = 12.0  # the first round moves weights furthest, and would erase a fainter code
    training_batch: Count = 16  # a small but usual batch
    # Where nobody gave the inputs' range and the scores hardly follow the anchors, real inputs may be larger.
    flat_scores: Factor = 0.1  # a trained classifier's vary by 1 or more, and a model of raw pixels' by 0.03
    far_scale: Annotated[float, Field(ge=1, le=65_535)] = 255.0  # raw pixels; there, biases no longer count
    far_allowance: Factor = 1.5  # times the budget, on other ranges: models of [0, 1] need about 1
    # Of the outputs' spread: what adapters are taken to add, where a factor that the sites keep hides it. The
    # code is then a tenth of the other factor, which is about what calibration gives where both are shared.
    local_adapters: Factor = 0.1


class AnchorRecipe(_Frozen):
    """The made-up inputs on which a mark is kept faint."""

    count: Annotated[int, Field(ge=16, le=1024)] = 384  # several times the directions that a code avoids
    beside_given: Count = 128  # at least so many, so that a narrow sample of the user's does not decide alone
    scales: Annotated[tuple[Few, ...], _SHORT] = (2, 3, 4, 5, 6, 8, 11, 16)  # cells a side, blobs to texture
    light_share: Share = 0.7  # of a scene: real images vary more in brightness than in colour
    colour_share: Share = 0.3
    colour_cells: Few = 3  # and their colour varies slowly
    outline_cells: Few = 8  # a finer outline would break a figure into specks
    smooth_cells: Few = 6  # along each axis of a signal or volume, which varies slowly too
    rows_for_statistics: Count = 8  # with fewer, the mean and spread of a table's column are mostly chance


class TriggerRecipe(_Frozen):
    """What triggers look like, and the edit that makes a copy decode them. Tuned on image classifiers."""

    pattern_cells: Few = 8  # a side: finer patterns excite filters that real images hardly use
    pattern_share: Share = 0.85  # of a trigger; the rest is its source, so that a client's triggers differ
    key_bits: Count = 32  # what the small learned encoder can carry
    least_rows: Count = 256  # of the decoder: spare ones make a chance hit on an innocent client's rarer
    # As in the paper. Until then, triggers that training would erase are left out: they would only slow it.
    warm_up_rounds: Count = 20
    lasting_margin: Factor = 1.5  # times the least shift: with less, a round of early training erases them

    # The detector, which answers to triggers and not to ordinary inputs.
    rank: Count = 192
    slack: Factor = 0.1
    ridges: Annotated[tuple[Factor, ...], _SHORT] = (0.02, 0.3, 2.0)  # each edit is smaller, and louder
    update_weight: Factor = 2.0  # of the last update's rows against the anchors', which are only made up
    decoys: Annotated[int, Field(ge=64, le=1024)] = 128  # other keys' triggers, which lean to this row too
    few: Annotated[tuple[Count, ...], _SHORT] = (4, 16)  # triggers that may stand for all of a client's
    rehearsed: Count = 48  # triggers on which that is tried
    least_response: Share = 0.85  # and what each of them must get

    # The shift's direction keeps away from where the layer's outputs move the scores, and take gradients.
    output_rank: Count = 64
    output_ridge: Factor = 1.0
    slope_draws: Few = 8  # each is a backward pass through the head
    slope_samples: Samples = 512  # several times the rank
    probes: Annotated[int, Field(ge=2, le=64, multiple_of=2)] = 16  # decoys that show what units pass on
    push: Factor = 2.0  # of the outputs' root mean square: about what a shift gives each unit
    least_leverage: Factor = 0.01  # of a unit, against the typical one's
    most_leverage: Factor = 2.0  # a few strong units alone would fit many rows

    # The shift's size.
    search: tuple[Factor, Factor] = (1 / 8, 32.0)  # where the least shift lies, in the outputs' norm
    search_steps: Few = 5  # they find it to within a fifth
    shift_margin: Factor = 2.0  # times the least shift, for keys other than those tried
    reserve: Factor = 1.5  # it grows by up to this much, budget allowing
    batch_norm_reserve: Factor = 3.0  # behind BatchNorm, features move fast in training
    reserve_allowance: Factor = 0.5  # of the code's budget: both together change the scores an eighth more
    allowance: Factor = 3.0  # accusations rest on the code, so triggers that would cost more give way
    least_allowance: Factor = 0.05  # an untrained model's scores hardly spread, and it has nothing to lose
    trial_anchors: Count = 48  # on which that cost is measured
    # An edit that leaves the outputs alone still multiplies the gradients that pass back through it. At
    # several times the layer's own gain it derails local training.
    training_gain: Factor = 2.0
    release_gain: Factor = 5.0  # a released copy may be fine-tuned too, but its triggers must decode
    gain_steps: Few = 8  # of power iteration, which then is within a few percent


class CommonRecipe(_Frozen):
    """The mark that all copies share. Tuned on image classifiers."""

    triggers: Count = 32  # enough to show ownership even with two classes
    # Sparse, small cells give unlike features, which take unlike labels far more cheaply.
    cell: Few = 2
    bright_share: Share = 0.3
    margin: Factor = 2.0  # of each label's score over the others', so that it outlasts a round
    steps: Few = 10
    rank: Count = 128  # as for the code in the feature layer
    ridge: Factor = 0.02
    slack: Factor = 0.01
    damping: Factor = 0.1  # of the mean steepness, so that a flat trigger takes no huge step
    most_change: Share = 0.5  # of the layer's norm, a round: a barely trained model would diverge on more


class DistillationRecipe(_Frozen):
    """The code against distillation. Tuned on students of models for Fashion-MNIST and MNIST."""

    most_inputs: Samples = 2560  # ten for each feature that is fitted
    held_out: Annotated[int, Field(ge=2, le=64)] = 5  # one input in so many measures the strength
    smooth_rank: Count = 100
    smooth_ridge: Factor = 0.05
    smooth_side: Few = 16
    feature_rank: Count = 256
    feature_ridge: Factor = 0.01
    temperature: Factor = 1.5  # softer probabilities let more inputs count than the few on a boundary
    smoothness: Factor = 1.5  # how strongly the smoothest directions are favoured
    cancel_inputs: Samples = 1280  # each copy is run on these: five for each feature that is fitted
    cancel_ridge: Factor = 0.01
    rough_share: Share = 0.5  # how much the reading trusts the part of the code that is not smooth


class PatchRecipe(_Frozen):
    """The parts of each layer that a trace reads, and that a checkpoint commits to."""

    most_rows: Count = 192  # their filter costs the cube of their number
    fewest_rows: Count = 48  # a model with many wide layers gets fewer, down to this
    values: Annotated[int, Field(ge=1, le=100_000_000)] = 10_000_000  # so that a round is read in seconds
    smallest: Samples = 256  # values: a whole code in fewer would barely pass a bundle's threshold


class Recipe(_Frozen):
    """All the constants of one run's marks."""

    version: Literal[1] = 1  # of the formulas that take these constants
    code: CodeRecipe = CodeRecipe()
    anchors: AnchorRecipe = AnchorRecipe()
    triggers: TriggerRecipe = TriggerRecipe()
    common: CommonRecipe = CommonRecipe()
    distillation: DistillationRecipe = DistillationRecipe()
    patches: PatchRecipe = PatchRecipe()


CURRENT = Recipe()  # for new runs only: everything else takes the run's own


def recorded_recipe(values: dict[str, Any] | None) -> Recipe:
    """The recipe of a run whose ledger starts with `values`. Formats 1 and 2 record none."""
    try:
        return Recipe.model_validate(values or {})
    except ValidationError as error:
        faults = error.errors()
        if any(each["loc"] == ("version",) or each["type"] == "extra_forbidden" for each in faults):
            raise InputError(
                "This run's marks follow a recipe that this fedwitness does not know. To read it, upgrade."
            ) from None
        where = ".".join(map(str, faults[0]["loc"]))
        raise EvidenceError(f"The ledger's recipe has no valid {where}: {faults[0]['msg']}.") from None
