"""Who leaked the model behind these predictions?"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.verification.blackbox.answers import Predict, Questioner, are_labels, likeness
from fedwitness.verification.blackbox.endpoint import Endpoint
from fedwitness.verification.blackbox.local import predictor_of
from fedwitness.verification.blackbox.ownership import ownership_log10_p
from fedwitness.verification.blackbox.queries import opening_queries
from fedwitness.verification.blackbox.search import BlackBoxSearch, tests_in, unmarked_scores
from fedwitness.verification.loading import load_suspect
from fedwitness.verification.statistics.scoring import Score, threshold
from fedwitness.verification.trace import Verifier
from fedwitness.verification.verdict import Findings, SuspectInfo, Verdict
from fedwitness.watermark.triggers.common_mark import TRIGGERS, common_triggers

FEWEST_QUERIES, MOST_QUERIES = 32, 100_000
MOST_QUERY_VALUES = 1 << 30  # all queries are kept, as float32
RELATED = 0.3


@dataclass(frozen=True)
class BlackBoxVerdict(Verdict):
    queries: int
    answers: Literal["scores", "labels"]
    ownership_log10_p: float | None  # of the common mark; None if the run has none


def trace_endpoint(
    target: str | Endpoint | Predict | Path,
    run: str | Path | Verifier,
    *,
    queries: int = 1000,
    batch_size: int = 32,
    all_rounds: bool = False,
    suspects: int = 1,
) -> BlackBoxVerdict:
    """Trace a model from its answers to at most `queries` images, sent `batch_size` at a time.

    `target` is a URL, an `Endpoint`, the `Path` of a checkpoint to run here, or a function. A function gets
    a uint8 array (N, channels, height, width), and returns N class numbers or N rows of probabilities or
    logits. `run` is a run folder, or a `Verifier` for its further options.
    """
    verifier = run if isinstance(run, Verifier) else Verifier(run)
    runs, model = verifier.runs, verifier.model
    if any(not each.interface.classes or each.interface.tensors for each in runs):
        raise InputError(
            "Tracing by queries is for classifiers whose weights are all shared. Trace the file."
        )
    if len({(each.start.input_shape, *each.start.tensors) for each in runs}) > 1:
        raise InputError(
            "Tracing by queries takes runs of one architecture. Trace each in a call of its own."
        )
    if model is None:
        raise InputError(
            "Tracing by queries needs the run's model to run here. Give --model, or --trust-model-code for "
            "the code that came with an export."
        )
    owners = [evidence for evidence in runs if evidence.settings.watermark.common_mark]
    _check_budget(queries, batch_size, len(owners), runs[0])
    predict, about = _open(target, verifier)
    asking = Questioner(predict, runs[0].scheme.layout.classes, batch_size)

    ownership, notes = _ownership(asking, owners, suspects, verifier.error_bound)
    images = opening_queries(runs[0].keys, queries - asking.asked, runs[0].start.input_shape)
    answers = asking(images)
    fits = {
        evidence: [
            likeness(answers, unmarked_scores(evidence, model, number, images))
            for number in range(evidence.latest.model + 1)
        ]
        for evidence in runs
    }
    evidence = max(runs, key=lambda each: max(fits[each]))
    ranked = sorted(range(len(fits[evidence])), key=lambda number: (fits[evidence][number], number))[::-1]

    scores: list[Score] = []
    if evidence.settings.watermark.has_code:
        search = BlackBoxSearch(evidence, model, ranked[0])
        search.question(asking, images, answers, queries - asking.asked)
        tests = max(1, sum(map(tests_in, runs))) * suspects
        scores, search_notes = search.search(ranked, threshold(tests, verifier.error_bound), all_rounds)
        notes += search_notes
    else:
        notes.append("this run's copies carry no code, and only a code can be read through queries")

    owned = ownership is not None and ownership <= math.log10(verifier.error_bound)
    related = owned or max(fits[evidence]) > RELATED
    kind: Literal["scores", "labels"] = "labels" if are_labels(answers) else "scores"
    findings = [Findings(each, scores if each is evidence else [], tests_in(each), related) for each in runs]
    notes.insert(0, f"the suspect answered {asking.asked:,} queries with {kind}")
    verdict = verifier.conclude(findings, about, suspects, notes)
    return BlackBoxVerdict(**vars(verdict), queries=asking.asked, answers=kind, ownership_log10_p=ownership)


def _check_budget(queries: int, batch_size: int, common_marks: int, evidence: Evidence) -> None:
    fewest = FEWEST_QUERIES + TRIGGERS * common_marks
    most = min(MOST_QUERIES, MOST_QUERY_VALUES // math.prod(evidence.start.input_shape))
    if not fewest <= queries <= most:
        raise InputError(f"For this run, the number of queries must be from {fewest} to {most:,}.")
    if batch_size < 1:
        raise InputError("The batch size must be at least 1.")


def _open(target: str | Endpoint | Predict | Path, verifier: Verifier) -> tuple[Predict, SuspectInfo]:
    evidence = verifier.runs[0]
    scheme = evidence.scheme
    if isinstance(target, Path):
        assert verifier.model is not None
        suspect = load_suspect(target, evidence.weights(evidence.latest.model))
        predict = predictor_of(verifier.model, suspect.whole_model("Querying a file"), scheme)
        return predict, SuspectInfo(str(target), suspect.sha256, f"{suspect.form}, read through its answers")
    if isinstance(target, str | Endpoint):
        endpoint = Endpoint(target) if isinstance(target, str) else target
        predict = endpoint.connect(evidence.start.input_shape, scheme.layout.classes, scheme.input_range)
        return predict, SuspectInfo(endpoint.url, form="prediction endpoint")
    return target, SuspectInfo("a Python function", form="prediction function")


def _ownership(
    asking: Questioner, runs: list[Evidence], suspects: int, error_bound: float
) -> tuple[float | None, list[str]]:
    """The strongest claim that any of `runs` has on the suspect, and a note on it."""
    if not runs:
        return None, []
    hits = max(
        int(torch.eq(asking(images).argmax(1), labels).sum())
        for images, labels in (common_triggers(evidence.scheme) for evidence in runs)
    )
    chance = ownership_log10_p(hits, TRIGGERS, runs[0].scheme.layout.classes, len(runs) * suspects)
    claim = "descends from this run" if chance <= math.log10(error_bound) else "may be unrelated to this run"
    return chance, [
        f"by the common mark, the suspect {claim}: it gave {hits} of {TRIGGERS} secret labels "
        f"(log10 p = {chance:.1f})"
    ]
