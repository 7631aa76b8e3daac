"""A bundle's score, and the threshold that pays for every choice which its maker had.

The maker knows the code, so whatever it may choose afterwards could make an innocent code score. Each input
of the score is therefore one of three things:

- fixed before the code existed, because the code is made from its digest: the unmarked weights, their place,
  the layout and the amplitudes (`evidence/origins.py`);
- worked out here, from those and the suspect: where a layer lies, its columns' order, the filter, and the
  layers' weights;
- the maker's choice, and paid for as so many further tests: the patches, the rows' order and the reading.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence.bundle import Bundle, Placement
from fedwitness.evidence.entries import Copy
from fedwitness.evidence.patches import Excerpt, Patch
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State
from fedwitness.theorem.threshold import tests_of
from fedwitness.verification.loading import LowRank, Suspect, open_suspect
from fedwitness.verification.references import References, Regions
from fedwitness.verification.search import Search, Source
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.statistics.residual import as_blocks, read_layer, read_layer_span
from fedwitness.verification.statistics.scoring import Score
from fedwitness.verification.whitebox.adapters import AdapterReader
from fedwitness.verification.whitebox.alignment import Match, align, matched_columns
from fedwitness.verification.whitebox.identity import identical_copies
from fedwitness.verification.whitebox.matrices import Matrices, plain_state
from fedwitness.verification.whitebox.templates import as_shown, own_adapters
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


class Examination:
    """One suspect, as a checker reads it."""

    def __init__(self, evidence: Evidence, path: Path) -> None:
        self._evidence, self._layout = evidence, evidence.marked_layout
        self.file = open_suspect(path, plain_state(self._layout, as_shown(evidence, {}, {})))
        self._last: tuple[object, Suspect | None] = (
            None,
            None,
        )  # a maker tries each reading on the same patches
        self.exact: list[int] = []
        if by_names := self._find({}, {}):
            for label, state in by_names.states.items():
                self.exact += identical_copies(evidence, state, by_names.adapters[label])[0]

    def find(self, bundle: Bundle, copy: Copy) -> Suspect | None:
        """The suspect's models, with the bundle's layers found by the few values that it shows of them."""
        patches, placements = bundle.excerpts[copy.model].patches, bundle.claim.placements
        # Where the maker places the rows, they are counted in the tensor as the file has it.
        unplaced = {layer: patch for layer, patch in patches.items() if placements[layer].rows is None}
        if (
            known := ([patch.digest(layer) for layer, patch in unplaced.items()], set(bundle.frozen))
        ) != self._last[0]:
            self._last = known, self._find(unplaced, bundle.frozen)
        return self._last[1]

    def _find(self, patches: Mapping[str, Patch], frozen: State) -> Suspect | None:
        whole = as_shown(self._evidence, patches, frozen)
        with suppress(InputError):
            return self.file.find(plain_state(self._layout, whole), own_adapters(self._layout, whole))
        return None

    def score(self, bundle: Bundle, copy: Copy, error_bound: float) -> Scored | None:
        """Score the copy on the bundle's patches. None if a layer, or a model that is needed, is missing."""
        evidence, claim, own = self._evidence, bundle.claim, bundle.excerpts[copy.model]
        if not (suspect := self.find(bundle, copy)) or claim.state >= len(suspect.states):
            return None
        label = list(suspect.states)[claim.state]
        start = plain_state(self._layout, as_shown(evidence, {}, {}))
        changes = suspect.adapters[label]
        matrices = Matrices(self._layout, suspect.states[label], changes, start, despike=True)
        shown = _Shown(evidence, bundle.excerpts, own)
        reader = read_layer_span if claim.within_span else read_layer
        reading, choices = {}, 0.0  # the logarithm of their number
        for layer, patch in own.patches.items():
            placement = claim.placements[layer]
            if self._layout.kind(layer).has_units:
                weight = matrices.get(layer)
                theirs = None if weight is None else _placed(weight, patch, placement)
                if weight is not None and placement.rows is not None:
                    choices += len(placement.rows) * math.log(2 * len(weight) + 1)
            else:
                theirs = self._adapter(changes, matrices, layer, patch, copy.model, shown, bundle.frozen)
            if theirs is None:
                return None
            choices += math.log(FLAGS * len(own.digests))
            reading[layer], _ = shown.compare(theirs, copy.model, layer, patch.region, reader)
        exposure = Exposure(evidence, shown, CopyKey(bytes.fromhex(claim.copy_key)))
        tests = max(claim.tests, tests_of(evidence) * len(suspect.states))
        threshold = math.sqrt(2 * (math.log(tests * TRIES) + choices - math.log(error_bound)))
        search = Search(exposure, tests, threshold)
        search.scan(Source([copy.model], lambda _: [copy], lambda *_: [reading], exact=self.exact))
        return Scored(search.scores[0].firmest(threshold), threshold, tests) if search.scores else None

    def _adapter(
        self,
        changes: Mapping[str, LowRank],
        matrices: Matrices,
        layer: str,
        patch: Patch,
        model: int,
        shown: References,
        frozen: State,
    ) -> Tensor | None:
        base = {layer: self._layout.upright(layer, frozen[layer]).float()} if layer in frozen else {}
        reader = AdapterReader(self._evidence, shown, [model], [layer])
        found = reader.read(changes, matrices, base, align(matrices, base, list(base)))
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
