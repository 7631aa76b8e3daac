"""Who leaked the model behind these predictions?"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy.typing as npt
import torch
from torch import Tensor, nn

from fedwitness.data.labels import spread
from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.verification.blackbox.answers import Predict, Questioner, are_labels, likeness
from fedwitness.verification.blackbox.endpoint import Endpoint
from fedwitness.verification.blackbox.local import predictor_of
from fedwitness.verification.blackbox.ownership import ownership_log10_p
from fedwitness.verification.blackbox.queries import given_inputs, most_doubtful, opening_queries
from fedwitness.verification.blackbox.reader import AnswerReader, tests_for, unmarked_scores
from fedwitness.verification.blackbox.students import TAUGHT, released_copies, students_source
from fedwitness.verification.loading import load_suspect
from fedwitness.verification.references import References
from fedwitness.verification.search import Search
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.trace import Verifier
from fedwitness.verification.verdict import Findings, SuspectInfo, Verdict
from fedwitness.watermark.triggers.common_mark import common_triggers

FEWEST_QUERIES, MOST_QUERIES = 32, 100_000
MOST_QUERY_VALUES = 1 << 30  # all queries are kept, as float32
RELATED = 0.3
MATCHING_INPUTS = 200  # of those given, to tell which of the run's models the suspect is nearest to


@dataclass(frozen=True)
class BlackBoxVerdict(Verdict):
    """A verdict that was reached from answers, with what was asked."""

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
    inputs: npt.ArrayLike | Tensor | None = None,
) -> BlackBoxVerdict:
    """Trace a model through its predictions.

    The `Verdict` also has `queries`, `answers` and `ownership_log10_p`.

    Args:
        target: A URL, an `Endpoint`, the `Path` of a checkpoint to run here, or a function from a uint8 array
            (N, channels, height, width) to N class numbers or N rows of probabilities or logits. A string is
            always a URL.
        run: The run folder, or a `Verifier` for its further options.
        queries: The most inputs to send.
        batch_size: Inputs in one request.
        all_rounds: As for `Verifier.trace`.
        suspects: As for `Verifier.trace`.
        inputs: Ordinary inputs to ask about, in place of made-up images. Only they can show a student. A
            function gets those that are no images as float32.
    """
    _keep_freed_memory()
    verifier = run if isinstance(run, Verifier) else Verifier(run)
    runs, model = verifier.runs, _queryable_model(verifier)
    owners = [evidence for evidence in runs if evidence.settings.watermark.common_mark]
    _check_budget(queries, batch_size, sum(each.recipe.common.triggers for each in owners), runs[0])
    pool = None if inputs is None else _pool(inputs, target, runs[0].start.input_shape)
    references = {evidence: References(evidence) for evidence in runs}
    exposures = {evidence: Exposure(evidence, references[evidence], others=runs) for evidence in runs}
    predict, about = _open(target, verifier, references[runs[0]])
    asking = Questioner(predict, runs[0].scheme.layout.classes, batch_size)

    ownership, notes = _ownership(asking, owners, suspects, verifier.error_bound)
    if pool is None:
        images = opening_queries(
            runs[0].keys, queries - asking.asked, runs[0].start.input_shape, runs[0].recipe.anchors
        )
    else:
        _, latest = references[runs[0]].whole_near(runs[0].latest.model)
        images = most_doubtful(pool, queries - asking.asked, partial(unmarked_scores, runs[0], model, latest))
    answers = asking(images, as_given=pool is not None and pool.ndim != 4)
    few = slice(None) if pool is None else spread(len(images), MATCHING_INPUTS)
    fits = {each: _fits(each, references[each], model, images[few], answers[few]) for each in runs}
    evidence = max(runs, key=lambda each: max(fits[each].values()))

    tests = {each: tests_of(each, given_inputs=pool is not None) for each in runs}
    needed = verifier.threshold(sum(tests.values()), suspects)
    searches = {each: Search(exposures[each], tests[each], needed, all_rounds) for each in runs}
    for each in runs if pool is not None else ():
        source, more = students_source(each, references[each], exposures[each], model, images, answers)
        searches[each].scan(source)
        notes += more
    named = any(search.passing for search in searches.values())
    if not evidence.settings.watermark.has_code:
        notes.append("this run's copies carry no code, and only a code can be read through queries")
    elif named and not all_rounds:
        notes.append("only the code against distillation was read; --all-rounds reads the other too")
    else:
        ranked = _ranked(fits[evidence], evidence)
        reader = AnswerReader(evidence, references[evidence], model, ranked[0], images, answers)
        reader.question(asking, queries - asking.asked if pool is None else 0)
        notes += reader.feed(searches[evidence], ranked, given_inputs=pool is not None)
    if named:
        notes.append(TAUGHT)
    if pool is None and any(map(released_copies, runs)):
        notes.append(
            "released copies also carry a code against distillation, which is read only with --inputs"
        )

    owned = ownership is not None and ownership <= math.log10(verifier.error_bound)
    related = owned or max(fits[evidence].values()) > RELATED
    kind: Literal["scores", "labels"] = "labels" if are_labels(answers) else "scores"
    findings = [
        Findings(each, search.scores, tests[each], related, notes=references[each].notes())
        for each, search in searches.items()
    ]
    notes.insert(0, f"the suspect answered {asking.asked:,} queries with {kind}")
    verdict = verifier.conclude(findings, about, suspects, notes)
    return BlackBoxVerdict(**vars(verdict), queries=asking.asked, answers=kind, ownership_log10_p=ownership)


def tests_of(evidence: Evidence, given_inputs: bool) -> int:
    """The most tests that tracing one suspect's answers could make in this run."""
    each = tests_for(len(evidence.scheme.layout.carriers))
    return len(evidence.copies) * each + (len(released_copies(evidence)) if given_inputs else 0)


def _keep_freed_memory() -> None:
    """Free one large block, untouched. glibc then keeps twice that much for reuse, as mallopt(3) says.

    Otherwise it gives back each batch's activations, and a quarter of a trace goes on fresh pages.
    """
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")


def _queryable_model(verifier: Verifier) -> nn.Module:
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
    return model


def _pool(inputs: npt.ArrayLike | Tensor, target: object, shape: tuple[int, ...]) -> Tensor:
    pool = given_inputs(inputs, shape)
    if len(pool) < FEWEST_QUERIES:
        raise InputError(f"Tracing takes at least {FEWEST_QUERIES} inputs, and {len(pool)} were given.")
    if pool.ndim != 4 and isinstance(target, str | Endpoint):
        raise InputError(
            "An endpoint is sent images only. For other inputs, trace a function that sends them."
        )
    return pool


def _fits(
    evidence: Evidence, references: References, model: nn.Module, images: Tensor, answers: Tensor
) -> dict[int, float]:
    """How well each model that is still whole explains the answers."""
    references.note_missing()
    references.whole_near(evidence.latest.model)  # refuses a run that has none
    return {
        number: likeness(answers, unmarked_scores(evidence, model, state, images))
        for number in range(evidence.latest.model + 1)
        if (state := references.whole(number))
    }


def _ranked(fits: dict[int, float], evidence: Evidence) -> list[int]:
    """All of the run's models, the likeliest first. Those without a fit follow, by their distance."""
    whole = sorted(fits, key=lambda number: (fits[number], number), reverse=True)
    others = set(range(evidence.latest.model + 1)) - set(fits)
    return whole + sorted(others, key=lambda number: abs(number - whole[0]))


def _check_budget(queries: int, batch_size: int, common: int, evidence: Evidence) -> None:
    fewest = FEWEST_QUERIES + common
    most = min(MOST_QUERIES, MOST_QUERY_VALUES // math.prod(evidence.start.input_shape))
    if not fewest <= queries <= most:
        raise InputError(f"For this run, the number of queries must be from {fewest} to {most:,}.")
    if batch_size < 1:
        raise InputError("The batch size must be at least 1.")


def _open(
    target: str | Endpoint | Predict | Path, verifier: Verifier, references: References
) -> tuple[Predict, SuspectInfo]:
    evidence = verifier.runs[0]
    scheme = evidence.scheme
    if isinstance(target, Path):
        assert verifier.model is not None
        suspect = load_suspect(target, references.whole_near(evidence.latest.model)[1])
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
    tallies = [
        (int(torch.eq(asking(images).argmax(1), labels).sum()), len(labels))
        for images, labels in (common_triggers(evidence.scheme) for evidence in runs)
    ]
    classes, tests = runs[0].scheme.layout.classes, len(runs) * suspects
    chance, hits, asked = min((ownership_log10_p(*tally, classes, tests), *tally) for tally in tallies)
    claim = "descends from this run" if chance <= math.log10(error_bound) else "may be unrelated to this run"
    return chance, [
        f"by the common mark, the suspect {claim}: it gave {hits} of {asked} secret labels "
        f"(log10 p = {chance:.1f})"
    ]
