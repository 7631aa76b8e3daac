"""From a copy's plain score to one with an error bound, given what others could have learnt of its code."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache

from torch import Tensor

from fedwitness.errors import EvidenceError
from fedwitness.evidence import paths
from fedwitness.evidence.entries import Copy
from fedwitness.evidence.reading import Evidence
from fedwitness.theorem.accounts import UNBOUNDED, Account, Accounts
from fedwitness.verification.references import References, Regions, overlap
from fedwitness.verification.statistics.allowance import Allowance
from fedwitness.verification.statistics.echo import BEYOND_MU, FILTER_MARGIN, Echo
from fedwitness.verification.statistics.scoring import (
    ALL_LAYERS,
    Assumption,
    Basis,
    Codes,
    Reading,
    Score,
    view_scores,
)


class Exposure:
    """Scores a run's copies, less what others could have learnt of their codes.

    `codes` are the run's own unless they are given. `others` are further runs of the same clients.
    """

    def __init__(
        self,
        evidence: Evidence,
        references: References | None = None,
        codes: Codes | None = None,
        others: Sequence[Evidence] = (),
    ) -> None:
        self._evidence, self.accounts = evidence, Accounts(evidence, others)
        self._references, self._codes = references or References(evidence), codes or evidence.keys
        self._echo = Echo(evidence, self._references, self._codes)
        self._allowance = Allowance(evidence, self._references, self._codes, self._echo)
        self._whole = lru_cache(None)(self.accounts.whole)

    def score(
        self,
        copies: Sequence[Copy],
        reading: Reading,
        nearest: int | None,
        exact: Collection[int] = (),
        whole: bool = False,
    ) -> list[Score]:
        """The best view of each of `copies`, which are all of one model, less what others could have learnt.

        `nearest` is the model most like the suspect. The suspect is, bit for bit, the copies at the ledger
        indices in `exact`. With `whole`, the only view is that of all layers together.
        """
        scores, shapes = [], self._evidence.carrier_shapes
        for group, regions in self.groups(copies, nearest, exact):
            part = (
                {n: each.cropped(regions[n], shapes[n]) for n, each in reading.items()}
                if regions
                else reading
            )
            z, views = view_scores(self._codes, group, part), [*part, ALL_LAYERS]
            if whole:
                z[:, :-1] = -math.inf
            measured = [at for at, copy in enumerate(group) if self._is_measured(copy)]
            scores += self._measured([group[at] for at in measured], part, z[measured], nearest, exact)
            for copy, row in zip(group, z, strict=True):
                if not self._is_measured(copy):
                    best = Score(
                        copy, float(row.max()), views[int(row.argmax())], "proved", 0.0, float(row.max())
                    )
                    scores.append(self._by_theorem(best, part, nearest, copy.index in exact))
        return scores

    def groups(
        self, copies: Sequence[Copy], nearest: int | None, exact: Collection[int]
    ) -> list[tuple[list[Copy], Regions | None]]:
        """One model's copies, by where they may be scored: a measured one only where its echo can be read."""
        own, later = (
            self._references.regions(copies[0].model),
            self._allowance.later_models(copies[0].model, nearest),
        )
        guarded = overlap(own, *map(self._references.regions, later))
        if guarded == own:
            return [(list(copies), own)]
        exposed = [copy for copy in copies if self._is_measured(copy) and copy.index not in exact]
        others = [copy for copy in copies if not self._is_measured(copy) or copy.index in exact]
        return [(group, regions) for group, regions in [(exposed, guarded), (others, own)] if group]

    def models_needed(self, copy: Copy, exact: Collection[int]) -> list[int]:
        """The later models in which the copy's echo would be measured, for a suspect like none of them."""
        if copy.index in exact:
            return []
        if self._is_measured(copy):
            return self._allowance.later_models(copy.model, None)
        is_conditional = self._own_round(copy) != self._whole(copy)
        return [self._evidence.latest.model] * (is_conditional and copy.model < self._evidence.latest.model)

    def is_unseen(self, copy: Copy) -> bool:
        """Whether nothing that the holder sent after getting the copy could reach another client."""
        return self._whole(copy) == Account()

    def is_open(self, copy: Copy) -> bool:
        """Whether the copy's round may have ended after this evidence was taken from its run."""
        is_export = not (self._evidence.folder / paths.SIGNING_KEY).exists()
        return is_export and copy.stage == "train" and copy.model >= self._evidence.latest.model

    def _is_measured(self, copy: Copy) -> bool:
        return not self.accounts.is_covered(copy) and self._whole(copy) == UNBOUNDED

    def _own_round(self, copy: Copy) -> Account:
        """The account of the copy's own round, or the whole one for a release, which has no round."""
        has_round = copy.stage != "release" and self.accounts.is_covered(copy)
        return self.accounts.own_round(copy) if has_round else self._whole(copy)

    def _by_theorem(self, plain: Score, reading: Reading, nearest: int | None, is_exact: bool) -> Score:
        copy = plain.copy
        whole, own = (UNBOUNDED,) * 2 if self.is_open(copy) else (self._whole(copy), self._own_round(copy))
        proved = _net(plain, whole, "proved")
        if is_exact and own.bits < plain.z**2:  # the app relayed too little to have passed the copy on
            return replace(plain, basis="conditional", assumes="exact", proved=proved)
        if own.net(plain.z) <= max(proved.z, 0):
            return proved
        try:
            echo = float(self._echo.scores([copy], reading, self._echo_models(copy, nearest)))
        except EvidenceError:  # the references name the lost model
            return proved
        if echo > own.mu + BEYOND_MU:  # so something did carry the code into later rounds
            return proved
        checked = replace(own, mu=max(own.mu, FILTER_MARGIN * echo))
        conditional = replace(_net(plain, checked, "conditional", "stateless"), proved=proved)
        return conditional if conditional.z > proved.z else proved

    def _echo_models(self, copy: Copy, nearest: int | None) -> list[int]:
        """The last model, and the whole one that is nearest to the suspect."""
        near = [] if nearest is None else [self._references.whole_near(nearest)[0]]
        return [each for each in {*near, self._evidence.latest.model} if each > copy.model]

    def _measured(
        self, copies: Sequence[Copy], reading: Reading, z: Tensor, nearest: int | None, exact: Collection[int]
    ) -> list[Score]:
        """The scores less the measured allowance. An exact copy has none: no update shows every bit."""
        allowances, scores, views = z.new_zeros(z.shape), [], [*reading, ALL_LAYERS]
        if worn := [at for at, copy in enumerate(copies) if copy.index not in exact]:
            allowances[worn] = self._allowance.of([copies[at] for at in worn], reading, z[worn], nearest)
        for copy, row, nets in zip(copies, z, z - allowances, strict=True):
            view = int(nets.argmax())
            if (net := self.accounts.relayed(copy).net(float(nets[view]))) > -math.inf:
                scores.append(
                    Score(copy, net, views[view], "measured", float(row[view]) - net, float(row.max()))
                )
        return scores


def _net(plain: Score, account: Account, basis: Basis, assumes: Assumption | None = None) -> Score:
    net = min(plain.z, max(account.net(plain.z), 0.0))
    return replace(plain, z=net, basis=basis, allowance=plain.z - net, assumes=assumes)
