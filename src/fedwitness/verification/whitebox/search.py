"""Searching one run for the copies that a suspect's weights came from."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

from torch import Tensor, nn

from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State, digest, size_in_bytes
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.statistics.residual import read_layer, read_layer_span, without_spike
from fedwitness.verification.statistics.scoring import LayerReading, Reading, Score, marked_copies, views_of
from fedwitness.verification.verdict import Findings
from fedwitness.verification.whitebox.alignment import CERTAIN, LayerAlignment, align, balanced
from fedwitness.watermark.layout import input_of, weight_name
from fedwitness.watermark.triggers.decoder import pooled, success_rate

ROWS_READ = 192  # of each layer, from a secret place
CACHED_BYTES = 256 << 20
# Code values to compare before a search may stop short of the farther rounds: a few seconds' work.
ROUTINE_WORK = 2_000_000_000
COPIES_PER_READING = 200  # filtering a round's residual costs about as much as this many codes
CLEAR_CASE = 3  # times the threshold: above it, a second reading adds nothing
RELATED = 0.3
TELLING_ROW = 64  # shorter rows look alike in any two networks trained on like data
CLIENTS_WITH_WSR = 10

Alignment = dict[str, LayerAlignment]
Reader = Callable[[Tensor, Tensor, float], tuple[Tensor, float]]
READERS = (read_layer, read_layer_span)


class WhiteBoxSearch:
    def __init__(self, evidence: Evidence, model: nn.Module | None) -> None:
        self.evidence, self._scheme, self._model = evidence, evidence.scheme, model
        self._layout = self._scheme.layout
        self.template = evidence.weights(evidence.latest.model)
        self._weights = lru_cache(max(4, CACHED_BYTES // size_in_bytes(self.template)))(evidence.weights)
        self.exposure = Exposure(evidence, self._weights)
        self._copies_of = lru_cache(None)(partial(marked_copies, evidence))
        self._rows = {layer: self._window(layer) for layer in self._layout.carriers}
        self._coded = [number for number, amplitudes in evidence.amplitudes.items() if amplitudes]
        self.tests = len(evidence.copies) * views_of(len(self._layout.carriers)) * len(READERS)

    def search(self, suspect: State, threshold: float, all_rounds: bool = False) -> Findings:
        """Tries the rounds nearest to the suspect first. A large run's far ones may be left, with a note."""
        alignment, ranked = self.locate(suspect)
        blocks, related = self.blocks(suspect, alignment), self._is_related(alignment)
        exact, notes = self._identical(suspect)
        scan = partial(self._scan, blocks, ranked, exact, threshold, all_rounds)
        scores, left = scan(read_layer, until_found=related)
        if related and not any(score.z >= CLEAR_CASE * threshold for score in scores):
            scores += scan(read_layer_span, until_found=False)[0]
        if left:
            notes.append(
                f"the {left} rounds least like the suspect were not searched; --all-rounds does that"
            )
        if not self._coded:
            notes.append("this run's copies carry triggers but no code, and triggers alone accuse nobody")
        strongest = dict.fromkeys(score.copy.client for score in sorted(scores, key=lambda score: -score.z))
        names = list(strongest)[:CLIENTS_WITH_WSR] if scores else list(self.evidence.clients)
        rates = self.wsr(suspect, names, alignment)
        return Findings(self.evidence, scores, self.tests, related, rates, notes)

    def locate(self, suspect: State) -> tuple[Alignment, list[int]]:
        """The suspect's units in the run's order, and the run's models from the nearest to the farthest."""
        last, suspect = self.evidence.latest.model, self._despiked(suspect)
        tried: list[tuple[float, int, Alignment]] = []
        for probe in dict.fromkeys([last, last // 2, last // 8, 0]):
            alignment = align(suspect, self._weights(probe), self._layout.layers)
            tried.append((self._likeness(alignment), probe, alignment))
            if tried[-1][0] > CERTAIN:
                break
        _, probe, alignment = max(tried, key=lambda each: each[0])
        theirs = {layer: balanced(blocks) for layer, blocks in self.blocks(suspect, alignment).items()}

        def nearness(number: int) -> float:
            total = 0.0
            for layer, blocks in theirs.items():
                ours = balanced(self._like(self._weights(number), layer, blocks) * (blocks != 0))
                total += float((blocks * ours).sum((1, 2)).abs().sum()) / blocks.shape[1] * blocks.numel()
            return total

        ranked = sorted(range(last + 1), key=nearness, reverse=True)
        if ranked[0] != probe:
            alignment = align(suspect, self._weights(ranked[0]), self._layout.layers)
        return alignment, ranked

    def blocks(self, suspect: State, alignment: Alignment) -> dict[str, Tensor]:
        """The part of each carrier that is read, in the run's order."""
        suspect = self._despiked(suspect)
        return {
            layer: alignment[layer].apply(suspect[weight_name(layer)].float(), rows).nan_to_num(0, 0, 0)
            for layer, rows in self._rows.items()
            if layer in alignment
        }

    def read(self, blocks: dict[str, Tensor], number: int, reader: Reader = read_layer) -> Reading:
        """The suspect against the unmarked model `number`."""
        reading = {}
        for layer, theirs in blocks.items():
            ours, first = self._like(self._weights(number), layer, theirs), self._rows[layer].start
            vector, _ = reader(theirs, ours, self.evidence.amplitudes[number][layer])
            reading[layer] = LayerReading(range(first, first + len(theirs)), vector)
        return reading

    def wsr(self, suspect: State, names: list[str], alignment: Alignment | None = None) -> dict[str, float]:
        """The paper's measure for each of `names`. Empty where the suspect cannot be run."""
        scheme, model, layer = self._scheme, self._model, self._layout.feature_layer
        alignment = self.locate(suspect)[0] if alignment is None else alignment
        if model is None or layer is None or layer not in alignment:
            return {}
        if any(
            name.rpartition(".")[0] != self._layout.head for name in self.template.keys() - suspect.keys()
        ):
            return {}  # the model would run with its own weights in place of the missing ones
        like = next(model.parameters())
        weights = {name: t.to(like) if t.is_floating_point() else t for name, t in suspect.items()}
        units, rows = alignment[layer].rows, scheme.decoder(len(self.evidence.clients))
        rates = {}
        for name in names:
            try:
                fed = input_of(
                    self._layout.head, model, weights, scheme.as_inputs(scheme.triggers(name), model)
                )
                features = units.take(pooled(fed, units.width).float().cpu(), 1)
            except (RuntimeError, ValueError):  # its widths do not fit together in this architecture
                return {}
            rates[name] = success_rate(features, rows, self.evidence.clients[name].row)
        return rates

    def _scan(
        self,
        blocks: dict[str, Tensor],
        ranked: list[int],
        exact: list[int],
        threshold: float,
        all_rounds: bool,
        reader: Reader,
        until_found: bool,
    ) -> tuple[list[Score], int]:
        """The scores, and how many rounds were left unsearched."""
        waiting = [number for number in ranked if number in self._coded] if blocks else []
        values = sum(each.numel() for each in blocks.values())
        scores: list[Score] = []
        found: set[str] = set()
        work, go_on = 0, True
        while waiting and (go_on or all_rounds or work < ROUTINE_WORK):
            number = waiting.pop(0)
            if not (marked := self._copies_of(number)):
                continue
            new = self.exposure.score(marked, self.read(blocks, number, reader), ranked[0], exact)
            named = {score.copy.client for score in new if score.z >= threshold}
            go_on = bool(named - found) or (until_found and not found)
            scores, found = scores + new, found | named
            work += (len(marked) + COPIES_PER_READING) * values
        return scores, len(waiting)

    def _despiked(self, suspect: State) -> State:
        if self._layout.feature_layer is None or weight_name(self._layout.feature_layer) not in suspect:
            return suspect
        name = weight_name(self._layout.feature_layer)
        return suspect | {name: without_spike(suspect[name])}

    def _window(self, layer: str) -> slice:
        spare = max(0, len(self.template[weight_name(layer)]) - ROWS_READ)
        (first,) = self.evidence.keys.stream("rows read", layer).below(spare + 1, 1)
        return slice(first, first + ROWS_READ)

    def _like(self, state: State, layer: str, blocks: Tensor) -> Tensor:
        return state[weight_name(layer)][self._rows[layer]].float().reshape(blocks.shape)

    def _likeness(self, alignment: Alignment) -> float:
        sizes = {layer: math.sqrt(self.template[weight_name(layer)].numel()) for layer in self._layout.layers}
        return sum(sizes[layer] * each.likeness for layer, each in alignment.items()) / sum(sizes.values())

    def _is_related(self, alignment: Alignment) -> bool:
        telling = [
            each.likeness
            for layer, each in alignment.items()
            if self.template[weight_name(layer)][0].numel() >= TELLING_ROW
        ]
        return max([self._likeness(alignment), *telling]) > RELATED

    def _identical(self, suspect: State) -> tuple[list[int], list[str]]:
        """The ledger indices of the copies that the suspect is, bit for bit, and a note on it."""
        if self.template.keys() - suspect.keys():
            return [], []
        found = digest({name: suspect[name].to(like.dtype) for name, like in self.template.items()})
        if models := self.evidence.checkpoints.where(digest=found):
            return [], [f"the suspect is, bit for bit, the unmarked model of round {models[0].round}"]
        exact = [copy.index for copy in self.evidence.copies.where(digest=found)]
        return exact, [
            f"the suspect is, bit for bit, the copy in line {at + 1} of the ledger" for at in exact[:1]
        ]
