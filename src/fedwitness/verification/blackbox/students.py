"""Reading the code against distillation from answers to ordinary inputs. The architecture plays no part."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fedwitness.evidence.anchors import ordinary_inputs
from fedwitness.evidence.entries import Copy
from fedwitness.evidence.reading import Evidence
from fedwitness.models.evaluation import on_device_of
from fedwitness.verification.blackbox.answers import ROUNDING, are_labels
from fedwitness.verification.references import References, Regions
from fedwitness.verification.search import Source
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.statistics.scoring import LayerReading, Reading, marked_copies
from fedwitness.watermark.code.distillation import DistillationCode, sample_of

LABEL = "against distillation"  # takes a layer's place in a score
SHARPNESSES = 2 ** torch.linspace(-4, 4, 161, dtype=torch.float64)
OUTLIER = 2.0  # an answer counts half at this multiple of the mean distance from the expected one
TAUGHT = (
    "the code against distillation is in a copy's answers, so whoever could query that client's copy could "
    "have taught it to the suspect"
)
REJOINED = (
    "the code against distillation was not read for {} of the released copies, since their clients took "
    "part again afterwards and others may have learnt it"
)


def released_copies(evidence: Evidence) -> list[Copy]:
    """The released copies that carry the code against distillation."""
    if not evidence.settings.watermark.against_distillation:
        return []
    models = sorted({copy.model for copy in evidence.copies.where(stage="release")})
    return [copy for model in models for copy in marked_copies(evidence, model) if copy.stage == "release"]


def students_source(
    evidence: Evidence,
    references: References,
    exposure: Exposure,
    model: nn.Module,
    inputs: Tensor,
    answers: Tensor,
) -> tuple[Source, list[str]]:
    """The source of vectors for the released copies' code against distillation, and notes."""
    released = released_copies(evidence)
    # Training reveals all of this code, so no allowance would leave anything of a score.
    unseen = [copy for copy in released if exposure.is_unseen(copy)]
    anchors, recipe = ordinary_inputs(evidence), evidence.recipe.distillation

    def read(number: int, _: Regions | None) -> Iterator[Reading]:
        if (weights := references.whole(number)) is None:
            return
        weights = on_device_of(model, weights)
        asked = sample_of(evidence.scheme, model, weights, inputs)
        if anchors is None:
            code = DistillationCode(asked.rows(torch.arange(min(len(inputs), recipe.most_inputs))), recipe)
        else:
            code = DistillationCode(sample_of(evidence.scheme, model, weights, anchors), recipe)
        rows = code.read(asked, surprises(answers, asked.scores.double(), recipe.temperature))
        yield {evidence.scheme.layout.head: LayerReading(range(len(rows)), rows.flatten())}

    models = sorted({copy.model for copy in unseen})
    source = Source(models, lambda number: [c for c in unseen if c.model == number], read, label=LABEL)
    left_out = len(released) - len(unseen)
    return source, [REJOINED.format(left_out)] if left_out else []


def surprises(answers: Tensor, scores: Tensor, temperature: float) -> Tensor:
    """The answers less what the unmarked `scores` explain at any temperature. Wild answers count for less."""
    if are_labels(answers):
        sharpness = max(SHARPNESSES, key=lambda each: float((answers * (each * scores).log_softmax(1)).sum()))
        return answers - (sharpness * scores).softmax(1)
    given = _softened(answers, temperature)
    guesses = (_softened((each * scores).softmax(1), temperature) for each in SHARPNESSES)
    expected = min(guesses, key=lambda each: float(_distances(given, each).sum()))
    distances = _distances(given, expected)
    return (given - expected) / (1 + distances / (OUTLIER * distances.mean() + 1e-30))


def _softened(probabilities: Tensor, temperature: float) -> Tensor:
    return (probabilities.clamp(min=ROUNDING).log() / temperature).softmax(1)


def _distances(first: Tensor, second: Tensor) -> Tensor:
    """The squared Hellinger distance between each pair of rows."""
    return (first.sqrt() - second.sqrt()).square().sum(1, keepdim=True)
