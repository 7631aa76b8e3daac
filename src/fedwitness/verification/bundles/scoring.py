"""A bundle's score, and the threshold that pays for every choice which its maker had.

The maker knows the code, so whatever it may choose afterwards could make an innocent code score. Each input
of the score is therefore one of three things:

- fixed before the code existed, because the code is made from its digest: the unmarked weights, their place,
  the layout and the amplitudes (`evidence/origins.py`);
- worked out here, from those and the suspect: the columns' order, the filter, and the layers' weights;
- the maker's choice, and paid for as so many further tests: the patches, the rows' order and the reading.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedwitness.errors import EvidenceError
from fedwitness.evidence.bundle import Bundle, Placement
from fedwitness.evidence.entries import Copy
from fedwitness.evidence.patches import Excerpt, Patch
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State
from fedwitness.theorem.threshold import tests_of
from fedwitness.verification.loading import LowRank, Suspect
from fedwitness.verification.references import References, Regions
from fedwitness.verification.search import Search, Source
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.statistics.residual import as_blocks, read_layer, read_layer_span
from fedwitness.verification.statistics.scoring import Score
from fedwitness.verification.whitebox.adapters import AdapterReader
from fedwitness.verification.whitebox.alignment import Match, align, matched_columns
from fedwitness.verification.whitebox.identity import identical_copies
from fedwitness.verification.whitebox.matrices import Matrices, plain_state
from fedwitness.watermark.keys import CopyKey

# A maker can try keys and ledgers until a code happens to fit. This many tries are beyond any operator.
TRIES = 2**64
# Of each patch, the maker also says whether it is the last, and whether its rows and its columns have moved.
# Of an adapter's, it says whether it was merged.
FLAGS = 8


@dataclass(frozen=True)
class Scored:
    """A bundle's score, the threshold that it must reach, and the search's tests that are paid for."""

    score: Score
    threshold: float
    tests: int


def template_of(evidence: Evidence) -> State:
    """The names and shapes by which a checker reads a suspect. It has no values, as the checker has none."""
    return plain_state(evidence.marked_layout, evidence.interface.whole(evidence.blank, evidence.blank_base))


class Examination:
    """One model of one suspect, as a checker reads it."""

    def __init__(self, evidence: Evidence, suspect: Suspect, state: int) -> None:
        label = list(suspect.states)[state]
        self._evidence, self._layout, self._states = evidence, evidence.marked_layout, len(suspect.states)
        self._changes: Mapping[str, LowRank] = suspect.adapters[label]
        weights = suspect.states[label]
        self.matrices = Matrices(self._layout, weights, self._changes, template_of(evidence), despike=True)
        self.exact, _ = identical_copies(evidence, weights, self._changes)

    def score(self, bundle: Bundle, copy: Copy, error_bound: float) -> Scored | None:
        """Score the copy on the bundle's patches. None if a layer, or a model that is needed, is missing."""
        evidence, claim, own = self._evidence, bundle.claim, bundle.excerpts[copy.model]
        shown = _Shown(evidence, bundle.excerpts, own)
        reader = read_layer_span if claim.within_span else read_layer
        reading, choices = {}, 0.0  # the logarithm of their number
        for layer, patch in own.patches.items():
            placement = claim.placements[layer]
            if self._layout.kind(layer).has_units:
                weight = self.matrices.get(layer)
                theirs = None if weight is None else _placed(weight, patch, placement)
                if weight is not None and placement.rows is not None:
                    choices += len(placement.rows) * math.log(2 * len(weight) + 1)
            else:
                theirs = self._adapter(layer, patch, copy.model, shown, bundle.frozen)
            if theirs is None:
                return None
            choices += math.log(FLAGS * len(own.digests))
            reading[layer], _ = shown.compare(theirs, copy.model, layer, patch.region, reader)
        exposure = Exposure(evidence, shown, CopyKey(bytes.fromhex(claim.copy_key)))
        tests = max(claim.tests, tests_of(evidence) * self._states)
        threshold = math.sqrt(2 * (math.log(tests * TRIES) + choices - math.log(error_bound)))
        search = Search(exposure, tests, threshold)
        search.scan(Source([copy.model], lambda _: [copy], lambda *_: [reading], exact=self.exact))
        return Scored(search.scores[0].firmest(threshold), threshold, tests) if search.scores else None

    def _adapter(
        self, layer: str, patch: Patch, model: int, shown: References, frozen: State
    ) -> Tensor | None:
        base = {layer: self._layout.upright(layer, frozen[layer]).float()} if layer in frozen else {}
        reader = AdapterReader(self._evidence, shown, [model], [layer])
        found = reader.read(self._changes, self.matrices, base, align(self.matrices, base, list(base)))
        return patch.region.of(found[layer][model]) if layer in found else None


def _placed(weight: Tensor, patch: Patch, placement: Placement) -> Tensor | None:
    """The part of the suspect's layer that stands for the patch."""
    region, ours = patch.region, as_blocks(patch.values.float())
    if weight.ndim < 2 or weight.shape[2:] != patch.values.shape[2:] or not weight.numel():
        return None
    said = placement.rows or [row + 1 if row < len(weight) else 0 for row in region.rows]
    if len(said) != len(ours) or max(map(abs, said)) > len(weight):
        raise EvidenceError("The bundle places its rows where the suspect has none.")
    rows = torch.tensor(said)
    theirs = Match(rows.abs() - 1, len(weight), rows.sign().float()).take(as_blocks(weight), 0)
    in_place = torch.tensor(region.columns)
    columns = Match(in_place.masked_fill(in_place >= theirs.shape[1], -1), theirs.shape[1])
    if placement.columns_moved:
        columns = matched_columns(theirs, ours, columns)
    return columns.take(theirs, 1).nan_to_num(0, 0, 0)


class _Shown(References):
    """The models as a bundle has them: of each, the same patches."""

    def __init__(self, evidence: Evidence, excerpts: Mapping[int, Excerpt], own: Excerpt) -> None:
        super().__init__(evidence)
        self._excerpts, self._regions = excerpts, {layer: each.region for layer, each in own.patches.items()}
        self.last = evidence.latest.model

    def regions(self, number: int) -> Regions:
        return self._regions

    def _read(self, number: int) -> Excerpt | None:
        excerpt = self._excerpts.get(number)
        if excerpt and {layer: patch.region for layer, patch in excerpt.patches.items()} == self._regions:
            return excerpt
        self.lost[number] = f"The bundle lacks the same patches of model {number}."
        return None
