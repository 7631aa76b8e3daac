"""From scores to a verdict. The only place where anyone is accused."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.theorem.threshold import DEFAULT_ERROR_BOUND, threshold
from fedwitness.verification.statistics.scoring import Assumption, Basis, Score

LOOSEST_ERROR_BOUND = 0.05
# It names nobody: the client may be the one being framed.
WITHHELD = (
    "the suspect holds a trace of a copy that accuses nobody, since other clients may have learnt that much "
    "of it from training; a worn leak and a forgery both look like this"
)
CLIPPED_BY_SITES = (
    "this run used secure sums, in which each site clips its own update; the error bound assumes that the "
    "accused site's fedwitness did so, as it does unless it is altered"
)


@dataclass(frozen=True)
class Findings:
    """What one search of one run turned up."""

    evidence: Evidence
    scores: Sequence[Score]
    tests: int  # all that the search could have made: it may stop early only because it pays for them
    related: bool  # whether the suspect resembles the run's model at all
    wsr: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class SuspectInfo:
    """What a verdict says of its suspect."""

    name: str
    sha256: str | None = None
    form: str | None = None


@dataclass(frozen=True)
class ClientResult:
    """One client's best score, and the copy that has it."""

    name: str
    wsr: float | None
    log10_p: float  # the chance that any innocent client scores this high, with every test paid for
    score: float  # less the allowance, and never below 0
    round: int | None = None  # this and the rest describe the copy that fits best
    stage: str | None = None
    entry: int | None = None  # its index in the ledger
    layer: str | None = None
    basis: Basis = "proved"  # what the error bound rests on
    allowance: float = 0.0  # what others could have scored with what they may have learnt of the code
    run: str | None = None  # the folder whose ledger has the copy
    assumes: Assumption | None = None  # where the basis is "conditional"


@dataclass(frozen=True)
class Verdict:
    """Whom a suspect is traced to. `to_json()` gives what `trace --json` prints.

    Attributes:
        verdict: `"inconclusive"` and `"no-match"` clear nobody.
        accused: The names, strongest first.
        round: The round of the strongest accused's copy.
        clients: Every client, strongest first, with the JSON's keys as attributes.
        error_bound: The highest chance that an innocent client is named.
        threshold: The score that an accusation needs.
        tests: The number of comparisons that the bound pays for.
        suspect: What was examined.
        ledger_heads: The hash of the ledger's last line, or one for each group of clients.
        notes: What was undone or left out.
    """

    verdict: Literal["traced", "inconclusive", "no-match"]
    accused: list[str]
    round: int | None
    clients: list[ClientResult]
    error_bound: float
    threshold: float
    tests: int
    suspect: SuspectInfo
    ledger_heads: list[str]
    notes: list[str]
    is_of_text: ClassVar[bool] = False

    def to_json(self) -> dict[str, Any]:
        """The fields, as `trace --json` prints them."""
        document = dict(vars(self))
        return document | {
            "clients": [dict(vars(c)) for c in self.clients],
            "suspect": dict(vars(self.suspect)),
        }


def check_error_bound(bound: float) -> float:
    """Return the bound, or raise InputError if it is out of range."""
    if not 0 < bound <= LOOSEST_ERROR_BOUND:
        raise InputError(f"The error bound must be above 0 and at most {LOOSEST_ERROR_BOUND}, not {bound}.")
    return bound


def log10_p(z: float, tests: int) -> float:
    """A union bound over `tests`, rounded against an accusation."""
    exact = math.log10(tests) - max(z, 0.0) ** 2 / (2 * math.log(10))
    return min(0.0, math.ceil(exact * 1000) / 1000)


def decide(
    findings: Sequence[Findings],
    suspect: SuspectInfo,
    error_bound: float = DEFAULT_ERROR_BOUND,
    *,
    suspects: int = 1,
    notes: Sequence[str] = (),
) -> Verdict:
    """Accuse each client with a passing score. The bound holds for `suspects` such calls together."""
    limit = math.log10(check_error_bound(error_bound))
    tests = max(1, sum(each.tests for each in findings)) * suspects
    needed = threshold(tests, error_bound)
    best: dict[str, Score] = {}
    homes: dict[str, str] = {}
    rates: dict[str, float] = {}
    for each in findings:
        for score in (score.firmest(needed) for score in each.scores):
            if score.copy.client not in best or _rank(score, needed) > _rank(best[score.copy.client], needed):
                best[score.copy.client], homes[score.copy.client] = score, str(each.evidence.folder)
        rates |= {name: max(rate, rates.get(name, 0.0)) for name, rate in each.wsr.items()}
    names = dict.fromkeys(name for each in findings for name in each.evidence.clients)
    clients = [_result(name, best.get(name), rates.get(name), tests, homes.get(name)) for name in names]
    clients.sort(key=lambda client: (-client.score, -(client.wsr or 0.0)))
    accused = [client for client in clients if client.log10_p <= limit]
    related = any(each.related for each in findings)
    named = {client.name for client in accused}
    if any(s.unguarded >= needed and s.copy.client not in named for each in findings for s in each.scores):
        notes = [*notes, WITHHELD]
    summed = {str(each.evidence.folder) for each in findings if each.evidence.settings.aggregation.secure}
    if any(client.run in summed and client.stage != "release" for client in accused):
        notes = [*notes, CLIPPED_BY_SITES]
    return Verdict(
        verdict="traced" if accused else "inconclusive" if related else "no-match",
        accused=[client.name for client in accused],
        round=accused[0].round if accused else None,
        clients=clients,
        error_bound=error_bound,
        threshold=needed,
        tests=tests,
        suspect=suspect,
        ledger_heads=list(dict.fromkeys(each.evidence.chain.head for each in findings)),
        notes=list(dict.fromkeys([*notes, *(note for each in findings for note in each.notes)])),
    )


def _rank(score: Score, needed: float) -> tuple[bool, float]:
    """Orders a client's scores, so that it is named on a proved one if any passes."""
    return score.basis == "proved" and score.z >= needed, score.z


def _result(name: str, score: Score | None, wsr: float | None, tests: int, run: str | None) -> ClientResult:
    if score is None:
        return ClientResult(name, wsr, 0.0, 0.0)
    copy = score.copy
    about = copy.round, copy.stage, copy.index, score.view, score.basis, round(score.allowance, 3)
    return ClientResult(
        name, wsr, log10_p(score.z, tests), round(max(score.z, 0.0), 3), *about, run, score.assumes
    )
