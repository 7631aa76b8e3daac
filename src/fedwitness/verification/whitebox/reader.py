"""Reading a suspect's weights or adapters against one run's unmarked models."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from torch import Tensor, nn

from fedwitness.evidence.entries import Copy
from fedwitness.evidence.patches import Region
from fedwitness.evidence.reading import Evidence
from fedwitness.models.running import runnable
from fedwitness.models.watching import input_of
from fedwitness.tensors import State
from fedwitness.theorem.threshold import is_blended, tests_of
from fedwitness.verification.loading import LowRank
from fedwitness.verification.references import LayerReader, References, Regions, overlap
from fedwitness.verification.search import Routine, Search, Source
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.statistics.residual import read_layer, read_layer_span
from fedwitness.verification.statistics.scoring import Reading, marked_copies
from fedwitness.verification.verdict import Findings
from fedwitness.verification.whitebox.adapters import AdapterReader
from fedwitness.verification.whitebox.alignment import CERTAIN, LayerAlignment, aligned, balanced
from fedwitness.verification.whitebox.blending import Blend
from fedwitness.verification.whitebox.identity import identical_copies
from fedwitness.verification.whitebox.matrices import Matrices, plain_state
from fedwitness.verification.whitebox.nearness import rank_models
from fedwitness.verification.whitebox.templates import own_adapters
from fedwitness.watermark.triggers.decoder import pooled, success_rate

# Models to read before a scan may stop short: the second number is for a suspect that is a copy bit for bit.
ROUTINE_MODELS, MODELS_IF_EXACT = 12, 3
COPIES_PER_READING = 200  # filtering a round's residual costs about as much as this many codes
RELATED = 0.3  # of the way from a chance match to equal weights; unrelated layers stay under 0.2
TELLING_ROW = 64  # shorter rows look alike in any two networks trained on like data
CLIENTS_WITH_WSR = 10  # each costs a forward pass, and a verdict shows no more

logger = logging.getLogger(__name__)

Alignment = dict[str, LayerAlignment]
READERS = (read_layer, read_layer_span)


@dataclass(frozen=True)
class Located:
    """The parts of a suspect that are read, in the run's order, each as (rows, columns, weights of each)."""

    alignment: Alignment
    direct: dict[str, Tensor]
    adapted: dict[str, dict[int, Tensor]]  # an adapter's reading depends on the model that it is held against
    ranked: Sequence[int] = ()  # the run's models, from the nearest to the farthest
    related: bool = False

    def blocks(self, number: int) -> dict[str, Tensor]:
        """Each layer's blocks, as they are read against that model."""
        return self.direct | {layer: each[number] for layer, each in self.adapted.items()}


class WeightReader:
    """Finds a run's marked layers in suspects' weights, and gives them to the search as vectors."""

    def __init__(self, evidence: Evidence, model: nn.Module | None, others: Sequence[Evidence] = ()) -> None:
        """`others` are the further runs that are searched, in which the same clients may have trained on."""
        self.evidence, self._scheme, self._model = evidence, evidence.scheme, model
        self._layout, self._base = self._scheme.layout, evidence.base()
        self.references = References(evidence)
        self.references.note_missing()
        # What suspects are searched for: the latest model's weights and adapters.
        self.template = self._plain(evidence.latest.model)
        self.adapters = own_adapters(self._layout, self._whole(evidence.latest.model))
        self.exposure = Exposure(evidence, self.references, others=others)
        self._copies_of = lru_cache(None)(partial(marked_copies, evidence))
        self._shapes = evidence.carrier_shapes
        self._windows = {layer: nested[0] for layer, nested in evidence.patchwork.regions.items()}
        self._coded = {number for number, amplitudes in evidence.amplitudes.items() if amplitudes}
        self.tests = tests_of(evidence)

    def search(
        self, state: Mapping[str, Tensor], changes: Mapping[str, LowRank], threshold: float, all_rounds: bool
    ) -> Findings:
        """Search the rounds nearest to the suspect first. A large run's far ones may be left, with a note."""
        exact, notes = identical_copies(self.evidence, state, changes)
        located = self.locate(state, changes, exact)
        search = Search(self.exposure, self.tests, threshold, all_rounds)
        first = search.scan(self._source(located, exact, read_layer, until_found=located.related))
        # A young adapter is mostly code, and so need not resemble the run's.
        if (located.related or located.adapted) and not first.is_clear:
            search.scan(self._source(located, exact, read_layer_span, until_found=False))
        if located.related and not search.passing and (blended := self._blended_source(located, exact)):
            search.scan(blended)
        scores, notes = search.scores, notes + first.notes
        if (read := len(located.direct) + len(located.adapted)) < len(self._layout.carriers):
            notes.append(f"{read} of the {len(self._layout.carriers)} marked layers could be read")
        if not self._coded and any(copy.marked for copy in self.evidence.copies):
            notes.append("this run's copies carry triggers but no code, and triggers alone accuse nobody")
        likeliest = {*located.ranked[:1], *(score.copy.model for score in search.passing)}
        if located.related and any(self.references.regions(n + k) for n in likeliest for k in (0, 1)):
            notes.append(
                "the rounds most like the suspect were pruned, so less of it was read and scores are lower"
            )
        if any(self.exposure.is_open(score.copy) and score.unguarded >= threshold for score in scores):
            notes.append(
                "this export ends before the round of a copy in the suspect does; ask for a newer one"
            )
        strongest = dict.fromkeys(score.copy.client for score in sorted(scores, key=lambda score: -score.z))
        names = list(strongest)[:CLIENTS_WITH_WSR] if scores else list(self.evidence.clients)
        rates = self.wsr(state, names, located.alignment)
        notes += self.references.notes()
        return Findings(self.evidence, scores, self.tests, located.related, rates, notes)

    def locate(
        self, state: Mapping[str, Tensor], changes: Mapping[str, LowRank], exact: Sequence[int] = ()
    ) -> Located:
        """Align the suspect, and rank the run's models. `exact` has the copies that it is, bit for bit."""
        last, layout = self.evidence.latest.model, self._layout
        known = [each.model for at in exact[:1] if isinstance(each := self.evidence.entries[at], Copy)]
        suspect = Matrices(layout, state, changes, self._plain(0) if changes else None, despike=True)
        tried: dict[int, tuple[Alignment, dict[str, Tensor]]] = {}
        for wanted in [last] if layout.adapters else known or [last, last // 2, last // 8, 0]:
            if (probe := self.references.whole_near(wanted)[0]) not in tried:
                tried[probe] = self._align(suspect, probe)
            if self._likeness(tried[probe][0]) > CERTAIN:
                break
        probe = max(tried, key=lambda number: self._likeness(tried[number][0]))
        alignment, direct = tried[probe]
        adapted = self._adapters.read(changes, suspect, Matrices(layout, self.template), alignment)
        if known and self.references.has(known[0]):
            ranked, nearness = sorted(range(last + 1), key=lambda number: abs(number - known[0])), 1.0
        else:
            ranked, nearness = rank_models(range(last + 1), self._nearness(Located({}, direct, adapted)))
        if not layout.adapters and not all(each.is_plain for each in alignment.values()):
            nearest = self.references.whole_near(ranked[0])[0]
            alignment, direct = tried.get(nearest) or self._align(suspect, nearest)
        # An adapter's rows are so short that chance alone brings them a good part of the way.
        related = self._is_related(alignment) or bool(adapted and nearness > CERTAIN)
        return Located(alignment, direct, adapted, ranked, related or self._adapters.may_descend(changes))

    def read(
        self, located: Located, number: int, reader: LayerReader = read_layer, regions: Regions | None = None
    ) -> Reading:
        """The suspect against the unmarked model `number`, within `regions` if not all of it is there."""
        reading = {}
        for layer, blocks in located.blocks(number).items():
            region = (regions or self._windows)[layer]
            theirs = self._within(blocks, layer, region)
            reading[layer], _ = self.references.compare(theirs, number, layer, region, reader)
        return reading

    def wsr(
        self, state: Mapping[str, Tensor], names: list[str], alignment: Alignment | None = None
    ) -> dict[str, float]:
        """The paper's measure for each of `names`. Empty where the suspect cannot be run."""
        scheme, model, layer = self._scheme, self._model, self._layout.feature_layer
        lacking = (name for name in self.template if name not in state)
        # The model would run with its own weights in place of any that the suspect lacks.
        if model is None or layer is None or any(n.rpartition(".")[0] != self._layout.head for n in lacking):
            return {}
        alignment = self.locate(state, {}).alignment if alignment is None else alignment
        if layer not in alignment:
            return {}
        weights, dtype = runnable(model, state)
        units, rows = alignment[layer].rows, scheme.decoder(len(self.evidence.clients))
        rates = {}
        for name in names:
            try:
                triggers = scheme.as_inputs(scheme.triggers(name), model).to(dtype)
                fed = input_of(self._layout.head, model, weights, triggers)
                features = units.take(pooled(fed, units.width).cpu(), 1)
            except (RuntimeError, ValueError) as error:
                # Other widths may not fit together in this architecture. Any other failure is news.
                if all(tensor.shape == self.template[key].shape for key, tensor in weights.items()):
                    logger.warning("WSR was not measured, because the model failed: %s", error)
                return {}
            rates[name] = success_rate(features, rows, self.evidence.clients[name].row)
        return rates

    def _source(self, located: Located, exact: list[int], reader: LayerReader, until_found: bool) -> Source:
        """The suspect against each model alone, the nearest first."""
        values = sum(each.numel() for each in located.blocks(self.references.last).values())
        return Source(
            models=[number for number in located.ranked if number in self._coded] if values else [],
            copies=self._readable_copies,
            read=lambda number, regions: [self.read(located, number, reader, regions)],
            nearest=next(iter(located.ranked), None),
            exact=exact,
            routine=Routine(
                work=lambda copies: (copies + COPIES_PER_READING) * values,
                models=MODELS_IF_EXACT if exact else ROUTINE_MODELS,
                until_found=until_found,
            ),
        )

    def _blended_source(self, located: Located, exact: list[int]) -> Source | None:
        """The suspect against a sum of models, for the newest that have a part in it. None if none fits."""
        if not is_blended(self.evidence):
            return None
        if not (blend := Blend.fit(self.evidence, self.references, located.direct, located.ranked[0])):
            return None
        models = [number for number in blend.newest if number in self._coded]
        return Source(models, self._copies_of, lambda n, _: blend.readings(n), located.ranked[0], exact)

    def _readable_copies(self, number: int) -> list[Copy]:
        copies = self._copies_of(number)
        return copies if copies and self.references.has(number) else []

    def _nearness(self, located: Located) -> Callable[[int], float | None]:
        """How like each model the suspect is, judged by the part that all of them still have."""
        regions = overlap(self._windows, *map(self.references.regions, self.evidence.prunings)) or {}

        def seen(layer: str, blocks: Tensor) -> Tensor:
            return balanced(self._within(blocks, layer, regions[layer]))

        direct = {layer: seen(layer, blocks) for layer, blocks in located.direct.items()}

        def nearness(number: int) -> float | None:
            if not self.references.has(number):
                return None
            total, theirs = 0.0, direct | {n: seen(n, each[number]) for n, each in located.adapted.items()}
            for layer, blocks in theirs.items():
                ours = self.references.part(number, layer, regions[layer]).reshape(blocks.shape)
                products = blocks * balanced(ours * (blocks != 0))
                total += float(products.sum((1, 2)).abs().sum()) / blocks.shape[1] * blocks.numel()
            return total / max(1, sum(blocks.numel() for blocks in theirs.values()))

        return nearness

    @cached_property
    def _adapters(self) -> AdapterReader:
        models = range(self.evidence.latest.model + 1)
        return AdapterReader(self.evidence, self.references, models, self._layout.carriers)

    def _whole(self, number: int) -> State:
        """The whole model that is nearest to that one."""
        return self.evidence.interface.whole(self.references.whole_near(number)[1], self._base)

    def _plain(self, number: int) -> State:
        return plain_state(self._layout, self._whole(number))

    def _align(self, suspect: Matrices, number: int) -> tuple[Alignment, dict[str, Tensor]]:
        """The suspect's alignment to that model, and the blocks of it that fill the layers' windows."""
        layout, alignment, direct = self._layout, Alignment(), dict[str, Tensor]()
        reference = Matrices(layout, self._plain(number))
        for layer, found, weight in aligned(
            suspect, reference, layout.layers, layout.tables, suspect.vectors_after
        ):
            alignment[layer] = found
            if (
                layer in self._windows
                and layout.kind(layer).has_units
                and (rows := self._windows[layer].rows)
            ):
                direct[layer] = found.apply(weight, slice(rows.start, rows.stop)).nan_to_num(0, 0, 0)
        return alignment, {layer: direct[layer] for layer in self._windows if layer in direct}

    def _within(self, blocks: Tensor, layer: str, region: Region) -> Tensor:
        """The region's part of the suspect's `blocks`, which fill the layer's window."""
        window = self._windows[layer]
        if region == window:
            return blocks
        return region.of(blocks.reshape(len(window.rows), len(window.columns), -1), window)

    def _likeness(self, alignment: Alignment) -> float:
        sizes = {layer: math.sqrt(math.prod(shape)) for layer, shape in self._shapes.items()}
        return sum(size * alignment[n].likeness for n, size in sizes.items() if n in alignment) / sum(
            sizes.values()
        )

    def _is_related(self, alignment: Alignment) -> bool:
        telling = [each.likeness for each in alignment.values() if each.row_length >= TELLING_ROW]
        return max([self._likeness(alignment), *telling]) > RELATED
