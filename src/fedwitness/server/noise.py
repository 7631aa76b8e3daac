"""The noise that hides what an update tells of its client's code, and the account of how much still shows.

A client's *influence* is the distance from a released value to a stand-in that was computed without its
update. Over the noise's deviation, that is its mu. docs/explanation/threat-model.md has the theorem.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor

from fedwitness.defences.buffer_units import LEAST_VARIANCE, is_variance, logarithm, unit
from fedwitness.defences.clipping import AUTO_NOISE
from fedwitness.defences.recorded_rules import bounds_of
from fedwitness.evidence.entries import NO_BOUND, Disclosure
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder
from fedwitness.randomness import rounded_noise
from fedwitness.tensors import State, in_float64, norm

# One round's noise moves the outputs by this many times what a copy's code may. `bench escape` measures
# what that costs. Training repairs most of it, which a released copy's code never gets.
NOISE_OVER_CODE = 3.0
# A regression's error and a perplexity feel all of the noise, and every round's adds up.
NOISE_OVER_CODE_WITHOUT_MARGIN = 0.5
# Of the starting weights' root mean square. A share of the present weights would make them grow without end.
MOST_RELATIVE_NOISE = 0.4
# Below this mu, the threshold decides a verdict, and more noise would outgrow the updates that repair it.
AMPLE_MU = 4.0
# Where mu would take over this share of what a trained model scores, as in small models, the noise may be a
# few times larger. Its sites' checkpoints then trace, for a few per cent more of a regression's error.
MOST_OF_SCORE, MOST_RAISED, MOST_RAISED_WITHOUT_MARGIN = 0.6, 2, 3
MOST_HALVINGS, LEVEL_BITS = 13, 4  # so the noise has one of 16 levels, which tells of the round before
STATISTICS_SHARE = 0.5  # of the parameters' effect on the outputs: that of the noise on all buffers together
GRID = 2**20  # steps to one deviation
FLOAT_ERROR = 1e-5  # relative: the most that float32 sums hold of an update beside its influence

Influence = Callable[[str], float]
BufferInfluence = Iterable[tuple[Sequence[str], State]]  # some clients, and what they add to each buffer


def calibrated_noise(run: Evidence, sensitivity: float, is_classifier: bool, gain: float) -> float:
    """The next round's deviation, for a model of that `Calibration.sensitivity` and a rule of that gain.

    It is the largest that leaves the outputs nearly alone, unless the last round needed less, or more.
    """
    cap = MOST_RELATIVE_NOISE * bounds_of(run).noise / AUTO_NOISE
    share = NOISE_OVER_CODE if is_classifier else NOISE_OVER_CODE_WITHOUT_MARGIN
    allowed = share * run.settings.watermark.budget
    harmless = min(cap, allowed / sensitivity if sensitivity > 0 else math.inf) / gain
    last = next((each for each in reversed(run.of_kind(Disclosure)) if any(each.mu.values())), None)
    if last is None or not last.noise or max(last.mu.values()) >= NO_BOUND:  # no more noise would help
        return harmless
    mus = {client: mu * last.noise / harmless for client, mu in last.mu.items()}
    if (halvings := math.floor(math.log2(AMPLE_MU / max(mus.values())))) > 0:
        return harmless / 2 ** min(halvings, MOST_HALVINGS)
    parts = (part for each in run.checkpoints.where(round=last.round) for part in each.contributions)
    excess = (mus.get(p.client, 0) / max(AMPLE_MU, MOST_OF_SCORE * p.score) for p in parts if p.score)
    times = min(math.ceil(max([1, *excess])), MOST_RAISED if is_classifier else MOST_RAISED_WITHOUT_MARGIN)
    return min(cap / gain, times * harmless)


class Noise:
    """One round's noise, of deviation `sigma`. Its `effect` on the outputs sets the buffers' noise."""

    def __init__(self, run: Recorder, round: int, sigma: float, effect: float) -> None:
        self.sigma, self.effect, self._run, self._round = sigma, effect, run, round
        self._squares, self._bits = defaultdict[str, float](float), defaultdict[str, float](float)
        self.unmoved: set[str] = set()  # parameters that no reply changed, and so got no noise

    def cover(self, step: State, clients: Collection[str], influence: Influence, scale: float = 1.0) -> State:
        """Put `scale` times the noise on the parameters' `step`, in that dict, and charge the clients."""
        moved = self._moved(step, clients)
        self.unmoved |= step.keys() - moved
        return self._covered(step, moved, scale * self.sigma, clients, influence)

    def cover_units(self, step: State, clients: Collection[str], influence: Influence) -> State:
        """Add noise to a `step` of the buffers that is in their units already, as the `influence` is."""
        moved = self._moved(step, clients)
        return self._covered(step, moved, self._buffer_sigma(max(1, len(moved))), clients, influence)

    def _covered(
        self, step: State, moved: list[str], sigma: float, clients: Collection[str], influence: Influence
    ) -> State:
        count = sum(step[name].numel() for name in moved)
        slack = FLOAT_ERROR * norm(step[name] for name in moved) / sigma + math.sqrt(count) / GRID
        for client in clients:
            self._squares[client] += (influence(client) / sigma + slack) ** 2
        for name in moved:  # only now, since an influence may be measured from the step
            step[name] = _noised(step[name], sigma)
        return step

    def _buffer_sigma(self, buffers: int) -> float:
        return STATISTICS_SHARE * (self.effect or self._run.settings.watermark.budget) / math.sqrt(buffers)

    def cover_buffers(
        self, step: State, reference: State, clients: Collection[str], influences: BufferInfluence
    ) -> State:
        """Add noise to the buffers' `step` from `reference`, in their own units. Counters go up by one."""
        counters = {n: torch.ones_like(t) for n, t in step.items() if not reference[n].is_floating_point()}
        moved = self._moved({n: t for n, t in step.items() if n not in counters}, clients)
        if not moved:
            return step | counters
        sigma = self._buffer_sigma(len(moved))
        before = {name: reference[name].double() for name in step}
        values = {name: before[name] + step[name] for name in moved}
        # A mean's unit is the deviation beside it, so the variances come first.
        noised = {
            n: _noised(logarithm(t), sigma).exp() - LEAST_VARIANCE
            for n, t in values.items()
            if is_variance(n)
        }
        units = {name: unit(name, before | noised) for name in values if name not in noised}
        noised |= {name: _noised(values[name] / each, sigma) * each for name, each in units.items()}
        slack = math.sqrt(sum(step[name].numel() for name in moved)) / GRID
        for group, added in influences:
            distance = norm(
                added[n] / units[n] if n in units else logarithm(t) - logarithm(t - added[n])
                for n, t in values.items()
            )
            for client in group:
                self._squares[client] += (distance / sigma + slack) ** 2
        return step | counters | {name: each - before[name] for name, each in noised.items()}

    def expose(self, clients: Iterable[str]) -> None:
        """Note that these clients' updates reached others without noise, so that nothing bounds their mu."""
        self._squares.update(dict.fromkeys(clients, math.inf))

    def charge(self, client: str, bits: float) -> None:
        """Count values of the client's that shape the round and get no noise."""
        self._bits[client] += bits

    def settle(self) -> None:
        """Put the charges so far in the ledger. Call it before anything covered leaves the engine."""
        if clients := [*(self._bits | self._squares)]:
            mu = {client: _rounded_up(math.sqrt(self._squares[client])) for client in clients}
            bits = {client: math.ceil(self._bits[client]) for client in clients}
            self._run.record(Disclosure(round=self._round, noise=self.sigma, mu=mu, bits=bits))
        self._squares.clear()
        self._bits.clear()

    def _moved(self, step: State, clients: Collection[str]) -> list[str]:
        """The tensors that change. The others are frozen or constant: nothing would repair their noise."""
        moved = [name for name, each in step.items() if each.any()]
        for client in clients:
            self.charge(client, bool(step) + len(step) * (len(moved) < len(step)))
        return moved


def _noised(values: Tensor, sigma: float) -> Tensor:
    """The sum is of whole numbers: the last bits of a sum of floats tell which numbers were added."""

    def noised(part: Tensor) -> Tensor:
        steps = part.mul(GRID / sigma).round_()
        return steps.add_(rounded_noise(part.shape, GRID)).mul_(sigma / GRID)

    return in_float64(noised, values)


def _rounded_up(mu: float) -> float:
    """To two decimals."""
    return math.ceil(100 * mu) / 100 if mu < NO_BOUND else NO_BOUND
