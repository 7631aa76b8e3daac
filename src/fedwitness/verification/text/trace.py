"""Whose copy wrote this text?"""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from fedwitness.errors import InputError
from fedwitness.evidence.entries import Copy
from fedwitness.evidence.reading import Evidence
from fedwitness.theorem.threshold import MOST_TOKENS, TEXT_MARKS, text_tests_of
from fedwitness.verification.references import References
from fedwitness.verification.search import Routine, Search, Source
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.statistics.scoring import Reading, marked_copies, view_scores
from fedwitness.verification.text.passages import Passage, Splitter, config_beside, load_tokenizer
from fedwitness.verification.text.reader import TextReader
from fedwitness.verification.text.server import Interview
from fedwitness.verification.text.steps import Steps
from fedwitness.verification.text.transcript import Exchange, as_exchange, read_transcript, sha256_of
from fedwitness.verification.trace import Verifier
from fedwitness.verification.verdict import ClientResult, Findings, SuspectInfo, Verdict

USUAL_TOKENS = 20_000  # for a server: twice what a model at 4 bits needs
SPARE = 0.3  # above the threshold before querying stops, so that the verdict repeats on other hardware
MODELS_IN_A_LOOK = 3  # before the last look, which reads as many as the search usually does
ON_THE_CURVE = 3  # clients: the strongest, and enough others to show what chance does
CURVE_VALUES = 1 << 29  # that are kept of earlier readings, in half precision

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextVerdict(Verdict):
    """A verdict that was reached from text, with how much was read."""

    tokens: int  # of replies
    prompt_tokens: int
    exchanges: int
    # The strongest clients' scores as the text was read, each as {"tokens": N, "scores": {name: score}}.
    curve: list[dict[str, Any]]
    is_of_text: ClassVar[bool] = True


def trace_text(
    pairs: Iterable[Any] | str | Path,
    run: str | Path | Verifier,
    *,
    tokenizer: Any = None,
    tokens: int | None = None,
    all_rounds: bool = False,
    suspects: int = 1,
    say: Callable[[str], None] = logger.info,
) -> TextVerdict:
    """Tell whose copy of a language model wrote some text.

    For prompts and replies that were made without a client's copy, and chosen without a look at any score,
    the chance of naming any such client is at most the verifier's error bound. A verdict shows which copy the
    text came from, and not who holds that copy: text can be replayed. It is never `"no-match"`. The `Verdict`
    also has `tokens`, `prompt_tokens`, `exchanges`, and the `curve` of scores against tokens.

    Args:
        pairs: (prompt, reply) strings, where a prompt may be a list of chat messages. Or a transcript's path,
            or what `TextEndpoint.ask` returns.
        run: The run folder, or a `Verifier` for its further options.
        tokenizer: The base model's Hugging Face tokenizer, or its folder or name. By default, that of the
            name which the run recorded, if it is on this machine.
        tokens: A budget of reply tokens. With one, pairs are drawn only until the verdict is safe, so they
            may come from a generator that queries. A server's default is 20,000. Otherwise all is read.
        all_rounds: As for `Verifier.trace`.
        suspects: As for `Verifier.trace`.
        say: Is told of progress.
    """
    if tokens is None and isinstance(pairs, Interview):
        tokens = USUAL_TOKENS
    if tokens is not None and not 1 <= tokens <= MOST_TOKENS:
        raise InputError(f"The budget must be from 1 to {MOST_TOKENS:,} tokens.")
    exchanges = read_transcript(Path(pairs)) if isinstance(pairs, str | Path) else _checked(pairs)
    verifier = run if isinstance(run, Verifier) else Verifier(run)
    _check_runs(verifier.runs)
    tokenizer = load_tokenizer(tokenizer, verifier.runs[0])
    needed = verifier.threshold(sum(map(text_tests_of, verifier.runs)), suspects)
    traces = [_RunTrace(verifier, evidence, tokenizer, needed) for evidence in verifier.runs]
    text = Steps(
        Splitter(tokenizer, _vocabulary(verifier.runs[0]), traces[0].reader.context), traces[0].reader
    )

    looks, is_safe, budget = 0, False, tokens or MOST_TOKENS
    for passages in text.of(exchanges, budget):
        for each in traces:
            each.read(passages)
        if (passed := bisect_right(TEXT_MARKS, text.tokens)) > looks:
            looks = passed
            say(f"Read {text.tokens:,} tokens in {text.exchanges:,} replies, of {budget:,} at most")
            for each in traces:
                each.remember(text.tokens)
            if is_safe := bool(tokens) and any(each.is_safe() for each in traces):
                break
    if not text.tokens:
        raise InputError("There is no text to trace: no reply holds any.")

    findings = [each.findings(all_rounds) for each in traces]
    notes = [*text.notes(), *_ending(pairs, text.tokens, tokens, is_safe)]
    verdict = verifier.conclude(findings, _about(pairs), suspects, notes)
    home = next((each for each in traces if str(each.evidence.folder) == verdict.clients[0].run), traces[0])
    return TextVerdict(
        **vars(replace(verdict, notes=[*verdict.notes, home.note()])),
        tokens=text.tokens,
        prompt_tokens=text.prompt_tokens,
        exchanges=text.exchanges,
        curve=home.curve(verdict.clients[:ON_THE_CURVE], text.tokens),
    )


class _RunTrace:
    """One run's part in a trace: its reader, its searches, and earlier readings for the curve."""

    def __init__(self, verifier: Verifier, evidence: Evidence, tokenizer: Any, threshold: float) -> None:
        self.evidence, self._references, self._threshold = evidence, References(evidence), threshold
        model = verifier.language_model(evidence, partial(config_beside, tokenizer))
        self.reader = TextReader(evidence, self._references, model)
        self._exposure = Exposure(evidence, self._references, others=verifier.runs)
        self._values = sum(shape.numel() for shape in evidence.carrier_shapes.values())
        self._earlier: list[tuple[int, Reading]] = []

    def read(self, passages: list[Passage]) -> None:
        """Read one step of the text."""
        self.reader.read(passages)
        # A look may test each copy once. Looks are taken only at the marks and at the end.
        self._search = Search(self._exposure, len(self.evidence.copies), self._threshold)
        self._searched = set[int]()

    def remember(self, tokens: int) -> None:
        """Keep the present reading for the curve, if there is room."""
        if (len(self._earlier) + 1) * self._values <= CURVE_VALUES:
            reading = self.reader.reading()
            self._earlier.append(
                (tokens, {n: replace(r, vector=r.vector.bfloat16()) for n, r in reading.items()})
            )

    def is_safe(self) -> bool:
        """Take an early look, at the likeliest copies. Whether one passes, with some to spare."""
        self._scan(MODELS_IN_A_LOOK, all_rounds=False)
        return any(score.z >= self._threshold + SPARE for score in self._search.scores)

    def findings(self, all_rounds: bool) -> Findings:
        """The last look. Text cannot show that a model is unrelated to the run's."""
        notes = self._scan(None, all_rounds) + self._references.notes()
        return Findings(self.evidence, self._search.scores, text_tests_of(self.evidence), True, notes=notes)

    def note(self) -> str:
        """What the text was read against."""
        after, rounding = self.evidence.checkpoints[self.reader.ranked[0]].round, self.reader.rounding
        return f"the text was read against the unmarked model of round {after}, {rounding or 'not rounded'}"

    def curve(self, clients: Sequence[ClientResult], tokens: int) -> list[dict[str, Any]]:
        """Those clients' scores at earlier lengths, with the copies and allowances that they ended on."""
        own = [each for each in clients if each.run == str(self.evidence.folder) and each.entry is not None]
        copies = [copy for each in own if isinstance(copy := self.evidence.entries[each.entry or 0], Copy)]
        allowances, curve = torch.tensor([each.allowance for each in own]), []
        for count, reading in self._earlier if own else ():
            if count < tokens:
                scores = (view_scores(self.evidence.keys, copies, reading)[:, -1] - allowances).clamp(min=0)
                curve.append((count, [round(score, 3) for score in scores.tolist()]))
        return [
            {"tokens": count, "scores": dict(zip((each.name for each in own), scores, strict=True))}
            for count, scores in [*curve, (tokens, [each.score for each in own])]
        ]

    def _scan(self, most: int | None, all_rounds: bool) -> list[str]:
        """Score the present reading against the copies of the first `most` models that it has not met yet."""
        evidence, reading = self.evidence, self.reader.reading()
        coded = [number for number in self.reader.ranked if evidence.amplitudes.get(number)]
        # Text scores so little that it rarely overcomes a training copy's allowance.
        released = {copy.model for copy in evidence.copies.where(stage="release")}
        models = sorted(coded, key=lambda number: number not in released and number != coded[0])
        routine = Routine(work=lambda copies: copies * self._values, until_found=False)
        source = Source(
            models=[number for number in models[:most] if number not in self._searched],
            copies=partial(marked_copies, evidence),
            read=lambda *_: [reading],
            nearest=self.reader.ranked[0],
            routine=None if all_rounds or most else routine,
            whole=True,
        )
        self._searched.update(source.models)
        return self._search.scan(source).notes


def _checked(pairs: Iterable[Any]) -> Iterator[Exchange]:
    for number, pair in enumerate(pairs, 1):
        try:
            exchange = as_exchange(pair)
        except ValueError as error:
            raise InputError(f"Pair {number} cannot be read: {error}.") from None
        yield exchange


def _vocabulary(evidence: Evidence) -> int:
    return next((each.vocabulary for each in evidence.interface.inputs if each.vocabulary), 0)


def _check_runs(runs: Sequence[Evidence]) -> None:
    for evidence in runs:
        if evidence.interface.classes or not _vocabulary(evidence):
            raise InputError(f"Tracing text is for language models, and that of {evidence.folder} is none.")
        if not any(evidence.amplitudes.values()):
            raise InputError(f"No copy of {evidence.folder} carries a code, so there is nothing to find.")
    if len({(_vocabulary(each), *each.start.tensors) for each in runs}) > 1:
        raise InputError("Tracing text takes runs of one architecture. Trace each in a call of its own.")


def _about(pairs: object) -> SuspectInfo:
    if isinstance(pairs, Interview):
        form = f"the model {pairs.endpoint.model}, whose text is in {pairs.transcript}"
        return SuspectInfo(pairs.endpoint.url, sha256_of(pairs.transcript), form)
    if isinstance(pairs, str | Path):
        return SuspectInfo(str(pairs), sha256_of(Path(pairs)), "transcript")
    return SuspectInfo("prompts and replies", form="text")


def _ending(pairs: object, read: int, budget: int | None, is_safe: bool) -> Iterator[str]:
    """Notes on why the reading ended, and on where its text is."""
    if is_safe:
        yield "the reading stopped early, once the verdict was safe"
    elif read >= (budget or MOST_TOKENS):
        yield (
            "the budget of tokens was spent" if budget else f"no trace reads more than {MOST_TOKENS:,} tokens"
        )
    elif isinstance(pairs, Interview):
        yield "the prompts ran out before the budget did; add more, and run again to go on"
    if isinstance(pairs, Interview):
        yield f"to repeat this offline, trace {pairs.transcript} with --text --tokens {budget}"
