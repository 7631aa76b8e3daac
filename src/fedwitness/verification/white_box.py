"""Searching one run for the copies that a suspect's weights came from."""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn

from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State, digest, size_in_bytes
from fedwitness.verification.alignment import CERTAIN, LayerAlignment, align, balanced
from fedwitness.verification.residual import Filter, unscaled
from fedwitness.verification.scoring import LayerReading, Score, score_copies, views_of
from fedwitness.verification.verdict import Findings
from fedwitness.watermark.decoder import pooled, success_rate
from fedwitness.watermark.layout import input_of, weight_name

ROWS_READ = 192  # of each layer, from a secret place
CACHED_BYTES = 256 << 20
# Code values to compare before a search may stop short of the farther rounds: a few seconds' work.
ROUTINE_WORK = 600_000_000
RELATED = 0.3
TELLING_ROW = 64  # shorter rows look alike in any two networks trained on like data
CLIENTS_WITH_WSR = 10

Alignment = dict[str, LayerAlignment]


class WhiteBoxSearch:
    def __init__(self, evidence: Evidence, model: nn.Module | None) -> None:
        self.evidence, self._scheme, self._model = evidence, evidence.scheme, model
        self._layout = self._scheme.layout
        self.template = evidence.weights(evidence.latest.model)
        self._weights = lru_cache(max(4, CACHED_BYTES // size_in_bytes(self.template)))(evidence.weights)
        self._copies_of = lru_cache(None)(lambda number: evidence.copies.where(model=number))
        self._rows = {layer: self._window(layer) for layer in self._layout.carriers}
        self._coded = [number for number, amplitudes in evidence.amplitudes.items() if amplitudes]
        self.tests = len(evidence.copies) * views_of(len(self._layout.carriers))

    def search(self, suspect: State, threshold: float, all_rounds: bool = False) -> Findings:
        """Tries the rounds nearest to the suspect first. A long run's far ones may be left, with a note."""
        alignment, ranked = self.locate(suspect)
        related = self._is_related(alignment)
        scores: list[Score] = []
        notes = self._identical(suspect)
        values = sum(self.template[weight_name(layer)][rows].numel() for layer, rows in self._rows.items())
        waiting, fresh = [number for number in ranked if number in self._coded], True
        while waiting:
            found = {score.copy.client for score in scores if score.z >= threshold}
            if len(scores) * values > ROUTINE_WORK and not (all_rounds or fresh) and (found or not related):
                notes.append(f"{len(waiting)} farther rounds were not searched; --all-rounds searches them")
                break
            new = self._score(suspect, alignment, waiting.pop(0), ranked[0])
            fresh = any(score.z >= threshold and score.copy.client not in found for score in new)
            scores += new
        if not self._coded:
            notes.append("this run's copies carry triggers but no code, and triggers alone accuse nobody")
        strongest = dict.fromkeys(score.copy.client for score in sorted(scores, key=lambda score: -score.z))
        names = list(strongest)[:CLIENTS_WITH_WSR] if scores else list(self.evidence.clients)
        return Findings(
            self.evidence, scores, self.tests, related, self.wsr(suspect, names, alignment), notes
        )

    def locate(self, suspect: State) -> tuple[Alignment, list[int]]:
        """The suspect's units in the run's order, and the run's models from the nearest to the farthest."""
        last = self.evidence.latest.model
        tried: list[tuple[float, int, Alignment]] = []
        for probe in dict.fromkeys([last, last // 2, last // 8, 0]):
            alignment = align(suspect, self._weights(probe), self._layout.layers)
            tried.append((self._likeness(alignment), probe, alignment))
            if tried[-1][0] > CERTAIN:
                break
        _, probe, alignment = max(tried, key=lambda each: each[0])
        theirs = {layer: balanced(blocks) for layer, blocks in self._blocks(suspect, alignment).items()}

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

    def read(
        self, suspect: State, alignment: Alignment, number: int, nearest: int
    ) -> dict[str, LayerReading]:
        """The suspect against the unmarked model `number`."""
        last = self.evidence.latest.model
        later = [self._weights(each) for each in sorted({number + 1, nearest, last}) if number < each <= last]
        reading = {}
        for layer, blocks in self._blocks(suspect, alignment).items():
            ours = self._like(self._weights(number), layer, blocks)
            present = (blocks != 0).flatten(1)
            residual = (unscaled(blocks, ours) - ours).flatten(1) * present
            weigh = Filter.fit(residual, present, self.evidence.amplitudes[number][layer])
            drifts = [(self._like(state, layer, blocks) - ours).flatten(1) for state in later]
            vectors = torch.stack([weigh(each).flatten() for each in (residual, *drifts)])
            reading[layer] = LayerReading(
                self._rows[layer].start * present.shape[1], vectors, weigh.mark_energy
            )
        return reading

    def wsr(self, suspect: State, names: list[str], alignment: Alignment | None = None) -> dict[str, float]:
        """The paper's measure for each of `names`. Empty where the suspect cannot be run."""
        scheme, model, layer = self._scheme, self._model, self._layout.feature_layer
        alignment = self.locate(suspect)[0] if alignment is None else alignment
        if model is None or layer is None or layer not in alignment:
            return {}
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

    def _score(self, suspect: State, alignment: Alignment, number: int, nearest: int) -> list[Score]:
        copies = self._copies_of(number)
        marked = list({(c.client, c.round, c.stage): c for c in reversed(copies) if c.marked}.values())
        reading = self.read(suspect, alignment, number, nearest)
        if not marked or not reading:
            return []
        return score_copies(self.evidence.keys, marked, reading, len(self.evidence.copies) - len(copies))

    def _window(self, layer: str) -> slice:
        spare = max(0, len(self.template[weight_name(layer)]) - ROWS_READ)
        (first,) = self.evidence.keys.stream("rows read", layer).below(spare + 1, 1)
        return slice(first, first + ROWS_READ)

    def _blocks(self, suspect: State, alignment: Alignment) -> dict[str, Tensor]:
        return {
            layer: alignment[layer].apply(suspect[weight_name(layer)].float(), rows).nan_to_num(0, 0, 0)
            for layer, rows in self._rows.items()
            if layer in alignment
        }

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

    def _identical(self, suspect: State) -> list[str]:
        found = digest({name: suspect[name].to(like.dtype) for name, like in self.template.items()})
        if models := self.evidence.checkpoints.where(digest=found):
            return [f"the suspect is, bit for bit, the unmarked model of round {models[0].round}"]
        copies = self.evidence.copies.where(digest=found)
        return [f"the suspect is, bit for bit, the copy in ledger entry {copy.index}" for copy in copies[:1]]
