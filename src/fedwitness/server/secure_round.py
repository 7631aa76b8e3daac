"""A training round in which the server sees the updates only in secure sums.

Only its own clip protects a site. So its influence is its share of the clip that it was told before it sent
anything of its update, and never something that the sum shows.
"""

import math
import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import torch
from pydantic import ValidationError

from fedwitness.defences.buffer_units import from_units, is_variance
from fedwitness.defences.clipping import AUTO_UPDATE_MULTIPLE, VOTE_BITS, typical_norm
from fedwitness.defences.standings import RISE, most_widening
from fedwitness.evidence.entries import Contribution
from fedwitness.secure import terms
from fedwitness.secure.masks import Blocks
from fedwitness.secure.messages import KEY, Offer, Train
from fedwitness.secure.protocol import added, is_usable
from fedwitness.secure.terms import BALANCE, CHUNK, PARAMETERS, SPAN, STATISTICS, Metrics
from fedwitness.server.issuer import Issuer
from fedwitness.server.limits import Applied
from fedwitness.server.noise import LEVEL_BITS
from fedwitness.server.output_kind import MOST_SUM
from fedwitness.server.rules.base import Rule, Step
from fedwitness.server.screening import BadReply, screen_examples
from fedwitness.server.secure_sums import Ask, SecureSums
from fedwitness.server.summed_round import NOT_MASKED, SummedRound
from fedwitness.tensors import State, norm
from fedwitness.theorem.outlook import expected_score

# At which of its six steps the site left, if at any, and whether each of the two sums was a possible one.
STEP_BITS = 3 + 2
# A hostile site may guess the others' votes and cancel them. That raises a clip at most this many times.
MOST_RISE = 4.0
ANNOUNCED = (
    "updates arrive only in secure sums of at least {} sites. The server cannot check a single one, so no "
    "certificate will hold for this run alone: only one for the vote of clients.groups."
)
SUDDEN = (
    "most sites' changes to the {} are said to have grown over {:g} times in one round, and are clipped to "
    "that. Either their training has changed, or a site forges its votes."
)
BUFFER_CLIP = "buffer_clip"  # a fact of the checkpoint
MOST_UNITS = 50  # that the logarithm of a variance moves in a round, so that the variance stays finite


class SecureRound(SummedRound):
    """Takes each site's `offer` in place of its update, and then gets their mean with `sum_up`."""

    name = "secure-mean"
    keeps_copies = False  # each site takes its own off its reply

    def __init__(
        self, issuer: Issuer, number: int, rule: Rule, gain: float, may_differ: bool, keys: Mapping[str, str]
    ) -> None:
        super().__init__(issuer, number, rule, gain, may_differ, keys)
        reference, changes = issuer.reference, self.changes
        floats = [name for name in changes.statistics if reference[name].is_floating_point()]
        names = {PARAMETERS: changes.learning, STATISTICS: floats}
        self._blocks = {block: each for block, each in names.items() if each}
        self._asked = Train(
            parameters=[keys[name] for name in changes.learning],
            frozen=[keys[name] for name in changes.frozen],
            statistics={name: keys[name] for name in floats},
            head=self._head(keys),
            wants_count=False,
        )
        self._votes = [*self._blocks, *[BALANCE] * bool(self._asked.head)]
        self._offers: dict[str, Offer] = {}
        self._keys_seen: set[bytes] = set()
        self._clips: dict[str, dict[str, float]] = {}  # by block and client
        self._planned: dict[str, float] = {}  # each client's share, if none drops out
        self._scales: dict[str, float] = {}  # by block: whole numbers to one unit of the mean
        self._scores: dict[str, float] = {}
        self.means: Metrics = {}  # of the sites' metrics

    def announce(self) -> None:
        super().announce()
        self._say(ANNOUNCED.format(self._run.settings.aggregation.min_sites))

    def request_of(self, client: str) -> Mapping[str, int | float | str]:
        """Give the setting that asks the client to keep its update, and to make an offer."""
        return {KEY: self._asked.model_copy(update={"wants_count": self._counts(client)}).model_dump_json()}

    def offer(self, client: str, text: object) -> None:
        """Take a site's answer to its copy, or raise BadReply."""
        self.settle(client)
        if not isinstance(text, str):
            raise BadReply(NOT_MASKED)
        try:
            offer = Offer.model_validate_json(text)
        except ValidationError as error:
            raise BadReply("its keys for the secure sum are malformed") from error
        keys = {key for each in offer.keys.values() for key in (each.masking, each.sealing)} - self._keys_seen
        if len(keys) != 2 * len(offer.keys) or not all(map(is_usable, offer.keys.values())):
            raise BadReply("its keys for the secure sum are unusable, or another's")
        most, counts = self._run.settings.aggregation.max_examples, self._counts(client)
        self._limits.claims[client] = claim = screen_examples(offer.examples, most) if counts else 1
        self._keys_seen |= keys
        self._offers[client] = offer
        self.accepted[client] = Contribution(
            client=client, examples=claim if counts else None, norm=None, weight=None
        )
        if self.noise:
            bits = STEP_BITS + LEVEL_BITS * self._bounds.noise_calibrated + VOTE_BITS * len(self._votes)
            self.noise.charge(client, bits + self._limits.claim_bits(client))

    def drop(self, client: str, reason: str) -> None:
        super().drop(client, reason)
        self.accepted.pop(client, None)

    @property
    def had_offers(self) -> bool:
        return bool(self._offers)

    def sum_up(self, ask: Ask, check: Callable[[], None]) -> None:
        """Run the sums among the sites that have answered, once. If they fail, every site is dropped.

        `check` may raise before any step. It never does after an unmasking that succeeds: a round that was
        then repeated without one site would show that site's update.
        """
        self.drop_unanswered()
        if self.noise:  # the other sites are about to learn who takes part, and the clip
            self.noise.settle()
        least = self._run.settings.aggregation.min_sites
        sums = SecureSums(self._offers, least, ask, self.drop, check)
        sums.share()
        levels = dict.fromkeys(self._votes, terms.LEVELS)
        histograms = [total for _, total in sums.totals("lengths", levels, lambda _: {}, self._is_histogram)]
        if sums.present:
            self._fix_bounds(reduce(added, histograms))
            sizes = {block: sum(self._sizes(block)) for block in self._blocks}
            totals = [total for _, total in sums.totals("updates", sizes, self._order, self._is_in_reach)]
        if sums.present:
            with self.costs.spent("aggregating"):
                self._decide_step(self._step_of(reduce(added, totals)))
        else:
            check()

    def _head(self, keys: Mapping[str, str]) -> tuple[str, int] | None:
        """Where sites are to look for the sign of class scores, if that is still wanted."""
        layout = self._run.layout
        if layout and self._observes_outputs and layout.weight(layout.head) in self.changes.learning:
            return keys[layout.weight(layout.head)], int(layout.head in layout.transposed)
        return None

    def _counts(self, client: str) -> bool:
        """Whether the client's weight is its claim. If not, it is not asked for one."""
        settings = self._run.settings.aggregation
        return settings.weights == "examples" and client not in settings.sizes

    def _is_histogram(self, clients: Collection[str], total: Blocks) -> bool:
        return all(total[b].min() >= 0 and total[b].sum(dtype=np.int64) == len(clients) for b in self._votes)

    def _fix_bounds(self, histograms: Blocks) -> None:
        """Fix the weights, and clips that are as tight as they can be while honest updates stay whole."""
        if self._asked.head:
            self._softmax = [each < MOST_SUM for each in terms.lengths_in(histograms[BALANCE])]
        self._observe_outputs()
        lengths = {
            block: self._within_rise(block, terms.lengths_in(histograms[block])) for block in self._blocks
        }
        limits = self._limits
        limits.claims = {client: limits.claims[client] for client in self.accepted}
        limits.norms = {str(rank): length for rank, length in enumerate(lengths[PARAMETERS])}
        applied, fixed = limits.close(self.issuer.reference), self._bounds.update_clip
        usual = statistics.median_low(applied.weights.values())
        widenings = {c: most_widening(self._bounds, weight / usual) for c, weight in applied.weights.items()}
        usual_clips = {block: _clip_for(each) for block, each in lengths.items()}
        for block, clip in usual_clips.items():
            limit = {c: fixed if fixed and block == PARAMETERS else clip * k for c, k in widenings.items()}
            self._clips[block] = {client: min(each, lengths[block][-1]) for client, each in limit.items()}
        if STATISTICS in usual_clips:
            self._facts[BUFFER_CLIP] = usual_clips[STATISTICS]
        clip = fixed or usual_clips[PARAMETERS]
        self._applied = replace(applied, update_clip=clip, clips=self._clips[PARAMETERS])
        self._planned = self._shares(applied.weights)
        self._scales = {b: SPAN / (self._reach(b, self._planned) or 1) for b in self._blocks}

    def _within_rise(self, block: str, lengths: list[float]) -> list[float]:
        """The lengths, cut to a few times the last round's clip, where the clip follows them."""
        last = next((each for each in reversed(self._run.checkpoints) if each.finishes_round), None)
        if last is None or (block == PARAMETERS and not self._bounds.update_clip_follows):
            return lengths
        clip = last.update_clip if block == PARAMETERS else last.facts.get(BUFFER_CLIP)
        most = MOST_RISE * clip if isinstance(clip, float) and clip else math.inf
        if typical_norm(lengths) > most:
            self._warn_once(("secure clip", ""), SUDDEN.format(block, MOST_RISE))
        return [min(each, most) for each in lengths]

    def _shares(self, clients: Collection[str]) -> dict[str, float]:
        weights = self.flush().weights
        whole = sum(weights[client] for client in clients)
        return {client: weights[client] / whole for client in clients}

    def _reach(self, block: str, clients: Collection[str]) -> float:
        """The largest norm that these clients' honest terms can add up to, before they are scaled."""
        return sum(self._planned[client] * self._clips[block][client] for client in clients)

    def _order(self, client: str) -> dict[str, object]:
        share = self._planned[client]
        return {
            "clips": {block: clips[client] for block, clips in self._clips.items()},
            "scales": {block: share * scale for block, scale in self._scales.items()},
            "share": share,
        }

    def _is_in_reach(self, clients: Collection[str], total: Blocks) -> bool:
        """Whether honest sites could have made the sum.

        A hostile site could otherwise push it to where it wraps around. That would turn the sign of another's
        term into a jump that no noise hides.
        """
        return all(
            norm(part.double() for part in torch.from_numpy(total[block]).split(CHUNK))
            <= scale * self._reach(block, clients)
            for block, scale in self._scales.items()
        )

    def _step_of(self, total: Blocks) -> Step:
        reference, shares = self.issuer.reference, self._shares(self.accepted)
        present = sum(self._planned[client] for client in shares)
        for client in shares:
            self.costs.moved(client, received=sum(each.nbytes for each in total.values()))
        self.means = terms.means_in(total, present)

        def mean(block: str, dtype: torch.dtype) -> State:
            names = self._blocks.get(block, [])
            parts = torch.from_numpy(total[block]).split(self._sizes(block)) if names else []
            return {
                name: part.view(reference[name].shape).double().div_(self._scales[block] * present).to(dtype)
                for name, part in zip(names, parts, strict=True)
            }

        def influence(block: str, client: str) -> float:
            return shares[client] * self._clips[block][client]

        parameters, moves = mean(PARAMETERS, torch.float32), mean(STATISTICS, torch.float64)
        if self.covered:
            self._estimate_scores(parameters)
        if self.noise and moves:
            moves = self.noise.cover_units(moves, shares, partial(influence, STATISTICS))
        moves = {
            name: each.clamp(-MOST_UNITS, MOST_UNITS) if is_variance(name) else each
            for name, each in moves.items()
        }
        buffers = from_units({name: reference[name].double() for name in moves}, moves)
        return Step(parameters, buffers, shares, influence=partial(influence, PARAMETERS))

    def _estimate_scores(self, mean: State) -> None:
        """Estimate what each site's model scores, as if its update were the mean, stretched to its clip."""
        norms = {name: norm([change]) for name, change in mean.items()}
        length, clips = math.hypot(*norms.values()) or 1, self._clips[PARAMETERS]
        for client in self.accepted:
            stretched = {name: each * clips[client] / length for name, each in norms.items()}
            self._scores[client] = expected_score(self._run, stretched)

    def _sizes(self, block: str) -> list[int]:
        return [self.issuer.reference[name].numel() for name in self._blocks[block]]

    def _completed(self, part: Contribution, step: Step, applied: Applied) -> Contribution:
        client = part.client
        known = {"counted": applied.weights[client], "clip": applied.clips[client]}
        return part.model_copy(
            update={"weight": step.shares.get(client), "score": self._scores.get(client), **known}
        )


def _clip_for(lengths: list[float]) -> float:
    """The clip of a site of typical weight. One site cannot raise it much, nor a minority past the usual."""
    return min(RISE * lengths[-2], AUTO_UPDATE_MULTIPLE * typical_norm(lengths), lengths[-1])
