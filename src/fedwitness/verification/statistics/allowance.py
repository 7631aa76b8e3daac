"""The measured allowance, for copies that no noise covers: those of formats 1 and 2, or with the noise off.

A client trains on its copy, so its update depends on the code, and the others see that update in later
models. Whoever knows m values of a code can score about sqrt(m). So m is estimated from above, and its root
is taken off the score. For a layer of r rows and c columns, a direction has r + c values, and m adds up:

- the update's norm in the round's step, squared, over the noise and the blur of all later copies' marks. In a
  private run that is 1 / the noise multiplier. An adapter's marks blur all directions alike, so there
  Shannon's limits apply;
- a few faint directions, and every value that has no mark on it;
- all that up to a ceiling, which attacks were measured against, and which is no theorem;
- beyond the ceiling, the echo's square.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from fedwitness.errors import EvidenceError
from fedwitness.evidence.entries import Checkpoint, Contribution, Copy
from fedwitness.evidence.reading import Evidence
from fedwitness.theorem.accounts import hides_relays
from fedwitness.verification.references import References
from fedwitness.verification.statistics.echo import FILTER_MARGIN, Echo
from fedwitness.verification.statistics.scoring import Codes, Reading, by_view, lengths, products

# An echo is measured with an error of 1, in scores. Chance hides this much once in a billion times.
HIDDEN_ECHO = 6.0
# Marks avoid the directions that inputs excite most, so even a tiny update can be read there. The best
# attacks in `bench framing` learn under one direction of a layer from such an update. Two are granted.
FAINT_DIRECTIONS = 2
# The ceiling, however large the update: a share of the layer, and some whole directions. No attack in
# `bench framing` reaches it, and it still lets a copy, or a mean of two, be traced in a large layer.
MOST_SHARE, MOST_DIRECTIONS = 0.25, 10


class Allowance:
    """Estimates what others could score with a copy's code. Nothing here but the echo sees that code."""

    def __init__(self, evidence: Evidence, references: References, codes: Codes, echo: Echo) -> None:
        self._evidence, self._layout = evidence, evidence.marked_layout
        self._references, self._codes, self._echo = references, codes, echo
        self._parts = lru_cache(8)(self._parts_of_round)

    def of(self, copies: Sequence[Copy], reading: Reading, z: Tensor, nearest: int | None) -> Tensor:
        """For each of one model's `copies` and each view, what to take off its score `z`.

        `nearest` is the model most like the suspect. The allowance is infinite where its echo is lost.
        """
        known = self._known_values(copies, reading)
        # The echo costs further readings and only lowers a score, so it waits until one is above zero.
        if notable := (z > known.sqrt()).any(1).nonzero()[:, 0].tolist():
            try:
                known[notable] += self._echoes([copies[at] for at in notable], reading, nearest) ** 2
            except EvidenceError:  # the references name the lost model
                known[notable] = math.inf
        return known.sqrt()

    def later_models(self, model: int, nearest: int | None) -> list[int]:
        """The later models in which the echo of that model's copies is measured."""
        wanted = {model + 1, nearest or 0, self._references.last}
        return sorted(each for each in wanted if model < each <= self._evidence.latest.model)

    def _echoes(self, copies: Sequence[Copy], reading: Reading, nearest: int | None) -> Tensor:
        """The most that each echo could have scored. Without `nearest`, the suspect inherits all of it."""
        model = copies[0].model
        sizes = by_view(torch.tensor([len(layer.vector) for layer in reading.values()]))
        worst = torch.zeros(len(copies), len(sizes), dtype=torch.float64)
        for later in self.later_models(model, nearest):
            drift, energies = self._echo.drift(model, later, reading)
            echoes = products(self._codes, copies, drift)
            # Clients can cancel all else that moved the model, but not the marks on their own copies.
            noise = torch.stack([layer.vector.double().norm() for layer in drift.values()])
            blur = noise.new_tensor(
                [energy / self._clear_views(model, name) for name, energy in energies.items()]
            )
            clear = (echoes.abs() + HIDDEN_ECHO * noise).square() / blur.clamp(min=1e-300)
            by_clients = by_view(1 / (1 / clear + 1 / sizes[: len(reading)])).sqrt()
            # A suspect that descends from an unmarked later model holds the echo with no mark on top.
            shared = torch.stack([drift[n].vector.double() @ reading[n].vector.double() for n in reading])
            cosine = 1 if nearest is None else by_view(shared) / lengths(drift) / lengths(reading)
            inherited = FILTER_MARGIN * (cosine * by_view(echoes) / lengths(drift)).abs()
            worst = torch.maximum(worst, torch.maximum(by_clients, inherited).nan_to_num(0))
        return worst

    def _known_values(self, copies: Sequence[Copy], reading: Reading) -> Tensor:
        """For each copy and view, how many values of the code others are taken to know."""
        faint, most = [], []
        for name, layer in reading.items():
            size = len(layer.vector)
            # An input direction is a value for each row. An output direction is one for each column, and
            # shows only in the update of an earlier layer.
            is_first = name == self._first_trained
            direction = len(layer.rows) + (0 if is_first else layer.columns)
            faint.append(0 if self._layout.kind(name).narrow else FAINT_DIRECTIONS * direction)
            # Every output direction of the head has a gradient of its own, so all of it can be learnt.
            whole = name in (self._layout.head, *self._layout.exposed) and not is_first
            most.append(size if whole else min(size, MOST_SHARE * size + MOST_DIRECTIONS * direction))
        readable = torch.tensor([self._readable(copy) for copy in copies], dtype=torch.float64)
        known = by_view(torch.tensor(faint)) + self._uncoded_values + readable[:, :1]
        sizes = by_view(torch.tensor([len(layer.vector) for layer in reading.values()]))
        known += values_learnt(readable[:, 1:], (sizes - known).clamp(min=0))
        ceilings = by_view(torch.tensor(most, dtype=torch.float64)).repeat(len(copies), 1)
        # Taking a client's own mark out of its update wrote that mark into it, where no echo shows it.
        ceilings[[self._lost_own_mark(copy) for copy in copies]] = sizes.double()
        return torch.minimum(known, ceilings)

    def _lost_own_mark(self, copy: Copy) -> bool:
        part = self._parts(copy.round)[1].get(copy.client) if copy.stage == "train" else None
        return bool(part and part.own_mark)

    def _readable(self, copy: Copy) -> tuple[float, float]:
        """What others would learn if the holder's whole update were its code.

        First the squared score through ordinary layers, then the capacity of the narrow ones.
        """
        if copy.stage != "train":  # an app may have passed on what the holder said of its copy
            return math.inf if copy.stage == "evaluate" and hides_relays(self._evidence, copy) else 0.0, 0.0
        checkpoint, parts = self._parts(copy.round)
        if checkpoint is None:  # the round may have ended after this evidence was taken
            return math.inf, 0.0
        if copy.client not in parts:
            return 0.0, 0.0
        if isinstance(multiplier := checkpoint.facts.get("noise_multiplier"), float):
            return multiplier**-2, 0.0  # a private round's noise is this multiple of the largest update
        part, clip = parts[copy.client], self._evidence.update_clip(checkpoint) or math.inf
        if part.weight is None or part.norm is None:  # the rule gives no shares
            return math.inf, 0.0
        energy = (part.weight * min(part.norm, part.clip or clip)) ** 2
        sizes, blurs, white = self._blurs
        noises = checkpoint.noise**2 + blurs[:, copy.model]
        ordinary = 0.0 if white.all() else float(min(energy / noises[~white].min(), sizes[~white].sum()))
        return ordinary, capacity(energy, sizes[white], noises[white]) if white.any() else 0.0

    def _parts_of_round(self, round: int) -> tuple[Checkpoint | None, dict[str, Contribution]]:
        finished = (each for each in self._evidence.checkpoints.where(round=round) if each.finishes_round)
        checkpoint = next(finished, None)
        return checkpoint, {part.client: part for part in checkpoint.contributions} if checkpoint else {}

    def _clear_views(self, model: int, layer: str) -> float:
        """How many later copies others can average, counted in marks as strong as this model's."""
        return self._evidence.amplitudes[model][layer] ** 2 * self._precision[layer][model]

    @cached_property
    def _blurs(self) -> tuple[Tensor, Tensor, Tensor]:
        """By layer: its size, the blur on the mean of each model's later copies, and if that is white."""
        layout, start = self._layout, self._evidence.blank
        sizes = [start[layout.coded(layer)].numel() for layer in self._precision]
        return (
            torch.tensor(sizes, dtype=torch.float64),
            1 / torch.tensor([*self._precision.values()], dtype=torch.float64),
            torch.tensor([layout.kind(layer).narrow for layer in self._precision]),
        )

    @cached_property
    def _precision(self) -> dict[str, list[float]]:
        """For each layer and model, the sum of 1 / amplitude^2 over all copies of later models."""
        evidence = self._evidence
        # Only releases can be of an earlier model than the copy before them.
        released = {copy.index: copy.model for copy in evidence.copies.where(stage="release")}
        edges = [each.index for each in evidence.checkpoints] + [len(evidence.entries)]
        starts = [bisect_left(evidence.copies, at, key=lambda copy: copy.index) for at in edges]
        counts = [end - start for start, end in pairwise(starts)]
        for index, model in released.items():
            counts[bisect_left(edges, index) - 1] -= 1
            counts[model] += 1
        # The last model may be released after this evidence was taken.
        counts[-1] = max(counts[-1], len(evidence.clients))
        precision = {}
        for layer in self._layout.changed:
            amplitude, each = math.inf, []
            for model, count in enumerate(counts):
                amplitude = evidence.amplitudes.get(model, {}).get(layer, amplitude)
                each.append(count / max(amplitude, 1e-30) ** 2)
            later = torch.tensor([*each[1:], 0.0], dtype=torch.float64).flip(0).cumsum(0).flip(0)
            precision[layer] = later.clamp(min=max(each[-1], 1e-300)).tolist()
        return precision

    @cached_property
    def _uncoded_values(self) -> int:
        """Biases, BatchNorm's statistics and unmarked layers: every client sees how these move, unblurred."""
        first, last = map(self._references.whole, (0, self._evidence.latest.model))
        coded = set(map(self._layout.coded, self._layout.changed))

        def moves(name: str) -> bool:
            return name in self._evidence.start.trainable or not (
                first and last and first[name].equal(last[name])
            )

        return sum(t.numel() for name, t in self._evidence.blank.items() if name not in coded and moves(name))

    @cached_property
    def _first_trained(self) -> str | None:
        """The carrier with nothing trained before it, if there is one."""
        layout, trainable = self._layout, self._evidence.start.trainable
        layer = layout.carriers[0]
        runs_first = all(
            layout.coded(each) not in trainable for each in layout.layers[: layout.layers.index(layer)]
        )
        runs_first &= not any("thawed" in each.facts for each in self._evidence.checkpoints)
        # A recurrent layer comes before itself, and each row of a table is an input direction of its own.
        is_plain = layer not in (*layout.stored_as, *layout.tables)
        return layer if runs_first and is_plain and trainable[0] == layout.coded(layer) else None


def capacity(energy: float, sizes: Tensor, noises: Tensor) -> float:
    """Twice the information, in nats, that an update of squared norm `energy` can carry.

    Tensor i has `sizes[i]` values, each seen with noise of variance `noises[i]`. The update does best by
    filling the quietest tensors up to a common level.
    """
    noises, order = noises.clamp(min=1e-300).sort()
    sizes = sizes[order]
    level = ((energy + (sizes * noises).cumsum(0)) / sizes.cumsum(0)).min()
    return float(sizes @ (level / noises).clamp(min=1).log())


def values_learnt(capacities: Tensor, hidden: Tensor) -> Tensor:
    """The squared score that such information buys on `hidden` Gaussian values (rate-distortion)."""
    return -hidden * torch.expm1(-capacities / hidden.clamp(min=1))
