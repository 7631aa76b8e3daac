"""Searching one run for the copies that a suspect's weights came from."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from torch import Tensor, nn

from fedwitness.evidence.reading import Evidence
from fedwitness.models.watching import input_of
from fedwitness.tensors import State, size_in_bytes
from fedwitness.verification.loading import LowRank
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.statistics.residual import read_layer, read_layer_span
from fedwitness.verification.statistics.scoring import LayerReading, Reading, Score, marked_copies, views_of
from fedwitness.verification.verdict import Findings
from fedwitness.verification.whitebox.adapters import AdapterReader
from fedwitness.verification.whitebox.alignment import CERTAIN, LayerAlignment, align, balanced
from fedwitness.verification.whitebox.identity import identical_copies
from fedwitness.verification.whitebox.matrices import Matrices, plain_state
from fedwitness.watermark.triggers.decoder import pooled, success_rate

# Rows read of each layer, from a secret place. Their filter costs the cube of their number. A model with many
# wide layers gets fewer, down to the second number, so that a round is read in seconds.
ROWS_READ, FEWEST_ROWS, VALUES_READ = 192, 48, 10_000_000
CACHED_BYTES = 256 << 20  # of unmarked models: all of a small run's
# Code values to compare before a search may stop short of the farther rounds: a few seconds' work.
ROUTINE_WORK = 2_000_000_000
COPIES_PER_READING = 200  # filtering a round's residual costs about as much as this many codes
CLEAR_CASE = 3  # times the threshold: above it, a second reading adds nothing
RELATED = 0.3  # of the way from a chance match to equal weights; unrelated layers stay under 0.2
TELLING_ROW = 64  # shorter rows look alike in any two networks trained on like data
CLIENTS_WITH_WSR = 10  # each costs a forward pass, and a verdict shows no more

Alignment = dict[str, LayerAlignment]
Reader = Callable[[Tensor, Tensor, float, bool], tuple[Tensor, float]]
READERS = (read_layer, read_layer_span)


@dataclass(frozen=True)
class Located:
    """The parts of a suspect that are read, in the run's order, each as (rows, columns, weights of each)."""

    alignment: Alignment
    direct: dict[str, Tensor]
    adapted: dict[str, dict[int, Tensor]]  # an adapter's reading depends on the model that it is held against
    ranked: list[int]  # the run's models, from the nearest to the farthest
    related: bool

    def blocks(self, number: int) -> dict[str, Tensor]:
        return self.direct | {layer: each[number] for layer, each in self.adapted.items()}


class WhiteBoxSearch:
    def __init__(self, evidence: Evidence, model: nn.Module | None) -> None:
        self.evidence, self._scheme, self._model = evidence, evidence.scheme, model
        self._layout, self._base = self._scheme.layout, evidence.base()
        latest = evidence.weights(evidence.latest.model)
        self._weights = lru_cache(max(2, CACHED_BYTES // size_in_bytes(latest)))(
            lambda number: latest if number == evidence.latest.model else evidence.weights(number)
        )
        self.template = self._plain(evidence.latest.model)
        self.exposure = Exposure(evidence, self._weights)
        self._copies_of = lru_cache(None)(partial(marked_copies, evidence))
        self._shapes = {layer: self._layout.carrier(layer, latest).shape for layer in self._layout.carriers}
        self._rows = self._windows()
        self._coded = [number for number, amplitudes in evidence.amplitudes.items() if amplitudes]
        self.tests = len(evidence.copies) * views_of(len(self._layout.carriers)) * len(READERS)

    def search(
        self, state: Mapping[str, Tensor], changes: Mapping[str, LowRank], threshold: float, all_rounds: bool
    ) -> Findings:
        """Tries the rounds nearest to the suspect first. A large run's far ones may be left, with a note."""
        located = self.locate(state, changes)
        exact, notes = identical_copies(
            self.evidence, self._weights(self.evidence.latest.model), state, changes
        )
        scan = partial(self._scan, located, exact, threshold, all_rounds)
        scores, left = scan(read_layer, until_found=located.related)
        # A young adapter is mostly code, and so need not resemble the run's.
        may_descend = located.related or located.adapted
        if may_descend and not any(score.z >= CLEAR_CASE * threshold for score in scores):
            scores += scan(read_layer_span, until_found=False)[0]
        if left:
            notes.append(
                f"the {left} rounds least like the suspect were not searched; --all-rounds does that"
            )
        if (read := len(located.direct) + len(located.adapted)) < len(self._layout.carriers):
            notes.append(f"{read} of the {len(self._layout.carriers)} marked layers could be read")
        if not self._coded:
            notes.append("this run's copies carry triggers but no code, and triggers alone accuse nobody")
        strongest = dict.fromkeys(score.copy.client for score in sorted(scores, key=lambda score: -score.z))
        names = list(strongest)[:CLIENTS_WITH_WSR] if scores else list(self.evidence.clients)
        rates = self.wsr(state, names, located.alignment)
        return Findings(self.evidence, scores, self.tests, located.related, rates, notes)

    def locate(self, state: Mapping[str, Tensor], changes: Mapping[str, LowRank]) -> Located:
        last, layout = self.evidence.latest.model, self._layout
        suspect = Matrices(layout, state, changes, self._plain(0) if changes else None, despike=True)
        tried: list[tuple[float, int, Alignment]] = []
        for probe in [last] if layout.adapters else dict.fromkeys([last, last // 2, last // 8, 0]):
            alignment = self._align(suspect, probe)
            tried.append((self._likeness(alignment), probe, alignment))
            if tried[-1][0] > CERTAIN:
                break
        _, probe, alignment = max(tried, key=lambda each: each[0])
        direct = self._blocks(suspect, alignment)
        adapted = self._adapters.read(changes, suspect, Matrices(layout, self.template), alignment)
        theirs = {layer: balanced(blocks) for layer, blocks in direct.items()}
        values = sum(each.numel() for each in Located({}, direct, adapted, [], False).blocks(last).values())

        def nearness(number: int) -> float:
            total, weights = 0.0, self._weights(number)
            for layer, blocks in (
                theirs | {n: balanced(each[number]) for n, each in adapted.items()}
            ).items():
                ours = balanced(self._like(weights, layer, blocks) * (blocks != 0))
                total += float((blocks * ours).sum((1, 2)).abs().sum()) / blocks.shape[1] * blocks.numel()
            return total / max(1, values)

        nearnesses = {number: nearness(number) for number in range(last + 1)}
        ranked = sorted(nearnesses, key=nearnesses.__getitem__, reverse=True)
        if (
            ranked[0] != probe
            and not layout.adapters
            and not all(each.is_plain for each in alignment.values())
        ):
            alignment = self._align(suspect, ranked[0])
            direct = self._blocks(suspect, alignment)
        # An adapter's rows are so short that chance alone brings them a good part of the way.
        related = self._is_related(alignment) or bool(adapted and nearnesses[ranked[0]] > CERTAIN)
        return Located(alignment, direct, adapted, ranked, related)

    def read(self, located: Located, number: int, reader: Reader = read_layer) -> Reading:
        """The suspect against the unmarked model `number`."""
        reading, weights = {}, self._weights(number)
        for layer, theirs in located.blocks(number).items():
            ours, first = self._like(weights, layer, theirs), self._rows[layer].start
            has_units = layer not in self._layout.adapters
            vector, _ = reader(theirs, ours, self.evidence.amplitudes[number][layer], has_units)
            reading[layer] = LayerReading(range(first, first + len(theirs)), vector)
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
        like = next(model.parameters())
        weights = {name: t.to(like) if t.is_floating_point() else t for name, t in state.items()}
        units, rows = alignment[layer].rows, scheme.decoder(len(self.evidence.clients))
        rates = {}
        for name in names:
            try:
                triggers = scheme.as_inputs(scheme.triggers(name), model)
                fed = input_of(self._layout.head, model, weights, triggers)
                features = units.take(pooled(fed, units.width).float().cpu(), 1)
            except (RuntimeError, ValueError):  # its widths do not fit together in this architecture
                return {}
            rates[name] = success_rate(features, rows, self.evidence.clients[name].row)
        return rates

    def _scan(
        self,
        located: Located,
        exact: list[int],
        threshold: float,
        all_rounds: bool,
        reader: Reader,
        until_found: bool,
    ) -> tuple[list[Score], int]:
        """The scores, and how many rounds were left unsearched."""
        values = sum(each.numel() for each in located.blocks(0).values())
        waiting = [number for number in located.ranked if number in self._coded] if values else []
        scores: list[Score] = []
        found: set[str] = set()
        work, go_on = 0, True
        while waiting and (go_on or all_rounds or work < ROUTINE_WORK):
            number = waiting.pop(0)
            if not (marked := self._copies_of(number)):
                continue
            new = self.exposure.score(marked, self.read(located, number, reader), located.ranked[0], exact)
            named = {score.copy.client for score in new if score.z >= threshold}
            go_on = bool(named - found) or (until_found and not found)
            scores, found = scores + new, found | named
            work += (len(marked) + COPIES_PER_READING) * values
        return scores, len(waiting)

    @cached_property
    def _adapters(self) -> AdapterReader:
        return AdapterReader(self._layout, self._weights, range(self.evidence.latest.model + 1))

    def _plain(self, number: int) -> State:
        return plain_state(self._layout, self.evidence.interface.whole(self._weights(number), self._base))

    def _align(self, suspect: Matrices, number: int) -> Alignment:
        reference = Matrices(self._layout, self._plain(number))
        return align(suspect, reference, self._layout.layers, self._layout.tables, suspect.vectors_after)

    def _blocks(self, suspect: Matrices, alignment: Alignment) -> dict[str, Tensor]:
        return {
            layer: alignment[layer].apply(suspect[layer], rows).nan_to_num(0, 0, 0)
            for layer, rows in self._rows.items()
            if layer in alignment and layer not in self._layout.adapters
        }

    def _windows(self) -> dict[str, slice]:
        columns = sum(math.prod(shape[1:]) for shape in self._shapes.values())
        most, windows = max(FEWEST_ROWS, min(ROWS_READ, VALUES_READ // columns)), {}
        for layer, shape in self._shapes.items():
            count = shape[0] if layer in self._layout.adapters else most
            (first,) = self.evidence.keys.stream("rows read", layer).below(max(0, shape[0] - count) + 1, 1)
            windows[layer] = slice(first, first + count)
        return windows

    def _like(self, state: State, layer: str, blocks: Tensor) -> Tensor:
        return self._layout.carrier(layer, state)[self._rows[layer]].float().reshape(blocks.shape)

    def _likeness(self, alignment: Alignment) -> float:
        sizes = {layer: math.sqrt(math.prod(shape)) for layer, shape in self._shapes.items()}
        return sum(size * alignment[n].likeness for n, size in sizes.items() if n in alignment) / sum(
            sizes.values()
        )

    def _is_related(self, alignment: Alignment) -> bool:
        telling = [each.likeness for each in alignment.values() if each.row_length >= TELLING_ROW]
        return max([self._likeness(alignment), *telling]) > RELATED
