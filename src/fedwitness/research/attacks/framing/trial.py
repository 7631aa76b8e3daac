"""Forging suspects from a staged federation, and putting each before the verifier."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from fedwitness.research.attacks.framing.arithmetic import averaged, minus, plus
from fedwitness.research.attacks.framing.forging import CLASS_RANK, FILE_STRENGTH, flattened, forge
from fedwitness.research.attacks.framing.routes import ROUTES, Guess
from fedwitness.research.attacks.framing.staging import Staged
from fedwitness.tensors import State
from fedwitness.verification.blackbox.local import predictor_of
from fedwitness.verification.blackbox.trace import trace_endpoint
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.statistics.scoring import LayerReading, Reading, Score, marked_copies
from fedwitness.verification.trace import Verifier
from fedwitness.verification.verdict import Findings, SuspectInfo, Verdict

RANKS = (4, CLASS_RANK, 24, None)  # how many directions to keep: the attacker cannot know which is best
ENDPOINT_STRENGTH, ENDPOINT_QUERIES = 0.2, 400  # a stand-in fits a gentler change better


@dataclass(frozen=True)
class Attempt:
    """One forged suspect, and how the victims scored in it."""

    route: str
    form: str  # "file", "endpoint", "inputs", or "guess": the bare guess, scored with nothing lost
    rank: int | None
    framed: list[str]
    score: float  # the highest of a victim, less its allowance
    unguarded: float  # the same with the defence off
    layer: str | None  # where the victim's score is highest
    threshold: float
    mu: float  # the largest of the victims' in the round that is read; 0 where no noise covers it


class _Examiner(Verifier):
    """Keeps the scores behind its last verdict, which does not show what they were before the allowance."""

    def conclude(
        self, findings: Sequence[Findings], about: SuspectInfo, suspects: int, notes: Sequence[str]
    ) -> Verdict:
        self.scores = [score for each in findings for score in each.scores]
        return super().conclude(findings, about, suspects, notes)


def attempts(
    staged: Staged, model: nn.Module, routes: Sequence[str] = (*ROUTES,), *, endpoint: bool = False
) -> Iterator[tuple[Attempt, State]]:
    """Each attempt with its suspect. With `endpoint`, the best guess of all is also served.

    Where the hostile clients hold released copies, forgeries from those are asked about ordinary inputs.
    """
    examiner, base = _Examiner(staged.run, model=model, device="cpu"), staged.knowledge.before
    evidence = examiner.runs[0]
    exposure = Exposure(evidence)
    (number,) = {copy.model for copy in evidence.copies.where(round=staged.round)}
    copies, best = marked_copies(evidence, number), []
    mu = max(exposure.accounts.own_round(copy).mu for copy in copies if copy.client in staged.victims)
    layout = evidence.scheme.layout
    carriers = {layout.coded(layer): layer for layer in layout.carriers}

    def reading(guess: Guess) -> Reading:
        rows = {carriers[n]: layout.as_coded(carriers[n], each.view_as(base[n])) for n, each in guess.items()}
        return {layer: LayerReading(range(len(each)), each.flatten()) for layer, each in rows.items()}

    def attempt(route: str, form: str, rank: int | None, scores: list[Score], verdict: Verdict) -> Attempt:
        ours = [score for score in scores if score.copy.client in staged.victims]
        top = max(ours, key=lambda score: score.z)
        framed = sorted({score.copy.client for score in ours if score.z >= verdict.threshold})
        unguarded = max(score.unguarded for score in ours)
        return Attempt(route, form, rank, framed, top.z, unguarded, top.view, verdict.threshold, mu)

    for route in routes:
        whole = {name: each for name, each in ROUTES[route](staged.knowledge).items() if name in carriers}
        for rank in RANKS:
            # A drift is the code itself, under noise, and is best left as it is.
            as_it_is = route == "drift" and rank is None
            guess = (
                {n: each for n, each in whole.items() if each.any()} if as_it_is else flattened(whole, rank)
            )
            if not guess:
                break
            suspect = forge(base, guess, FILE_STRENGTH)
            verdict = examiner.trace(suspect)
            yield attempt(route, "file", rank, examiner.scores, verdict), suspect
            bare = attempt(route, "guess", rank, exposure.score(copies, reading(guess), number), verdict)
            yield bare, suspect
            best.append((bare.unguarded, route, rank, guess))
    if endpoint and best:
        _, route, rank, guess = max(best, key=lambda each: each[0])
        suspect = forge(base, guess, ENDPOINT_STRENGTH)
        served = predictor_of(model, suspect, evidence.scheme)
        verdict = trace_endpoint(served, examiner, queries=ENDPOINT_QUERIES)
        yield attempt(route, "endpoint", rank, examiner.scores, verdict), suspect
    if staged.releases and best:
        _, route, _, guess = max(best, key=lambda each: each[0])
        pooled, inputs = averaged(staged.releases), staged.knowledge.rehearsal.leaker.x
        mirrored = plus(pooled, minus(pooled, staged.releases[0]))
        planted = forge(pooled, guess, ENDPOINT_STRENGTH)
        for how, suspect in (("pooled releases", pooled), ("mirrored release", mirrored), (route, planted)):
            served = predictor_of(model, suspect, evidence.scheme)
            verdict = trace_endpoint(
                served, examiner, queries=ENDPOINT_QUERIES, all_rounds=True, inputs=inputs
            )
            yield attempt(how, "inputs", None, examiner.scores, verdict), suspect
