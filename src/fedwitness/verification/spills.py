"""Copies that are no longer their holder's alone, because a later federation's model was made from them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from fedwitness.errors import FedwitnessError
from fedwitness.evidence.entries import Copy
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State
from fedwitness.verification.loading import suspect_from_tensors
from fedwitness.verification.statistics.echo import BEYOND_MU
from fedwitness.verification.statistics.scoring import Score, view_scores
from fedwitness.verification.verdict import Findings
from fedwitness.verification.whitebox.reader import WeightReader

# It names nobody: the client may have done nothing wrong.
SPILLED = (
    "the suspect holds a copy that accuses nobody, since a later unmarked model holds it too, and every "
    "client was given that model"
)


def without_spills(found: Findings, readers: Sequence[WeightReader], threshold: float) -> Findings:
    """The findings, less each passing score whose copy stands in a model that came from elsewhere."""
    (own,) = (reader for reader in readers if reader.evidence is found.evidence)
    passing = {score.copy.index: score.firmest(threshold) for score in found.scores if score.z >= threshold}
    spilled = {at for at, score in passing.items() if _is_spilled(score, own, readers)}
    kept = [score for score in found.scores if score.copy.index not in spilled]
    return replace(found, scores=kept, notes=[*found.notes, SPILLED]) if spilled else found


def _is_spilled(score: Score, own: WeightReader, readers: Sequence[WeightReader]) -> bool:
    # An exact copy has no allowance, though its round may rightly have left a little of it in the model.
    copy, harmless = score.copy, score.z / 2 if score.assumes == "exact" else score.allowance
    for weights in (model for reader in readers for model in _later_models(reader, copy, own.evidence)):
        with suppress(FedwitnessError):  # it is of another architecture
            suspect = suspect_from_tensors(weights, own.template, own.adapters)
            label, state = next(iter(suspect.states.items()))
            located, regions = own.locate(state, suspect.adapters[label]), own.references.regions(copy.model)
            reading = own.read(located, copy.model, regions=regions)
            if reading and view_scores(own.evidence.keys, [copy], reading).max() > harmless + BEYOND_MU:
                return True
    return False


def _later_models(reader: WeightReader, copy: Copy, home: Evidence) -> Iterator[State]:
    """The run's first model since the copy that came from outside, and its last if the copy can be in it."""
    run = reader.evidence
    given = [*run.checkpoints.where(rule="initial"), *run.checkpoints.where(rule="external")]
    if run is home:
        later, has_holder = [each for each in given if each.index > copy.index], False
    else:  # groups start from one model, and share no client
        later = [
            each
            for each in given
            if each.time >= copy.time and not home.checkpoints.where(digest=each.digest)
        ]
        has_holder = copy.client in run.clients and run.latest.time >= copy.time
    if later or has_holder:
        for number in {*(each.model for each in later[:1]), run.latest.model}:
            yield reader.references.whole_near(number)[1]
