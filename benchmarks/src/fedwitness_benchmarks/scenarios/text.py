"""Tracing a served language model from its text: how many tokens it takes, and what innocents score."""

import inspect
import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from fedwitness import Verifier
from fedwitness.simulation.sites import client_name
from fedwitness.theorem.threshold import text_tests_of
from fedwitness.verification.references import References
from fedwitness.verification.statistics.scoring import marked_copies, view_scores
from fedwitness.verification.text.passages import Splitter
from fedwitness.verification.text.reader import TextReader, _is_fast
from fedwitness.verification.text.steps import Steps
from fedwitness.verification.text.trace import TextVerdict, trace_text
from fedwitness.verification.text.transcript import as_exchange
from fedwitness.watermark.keys import Keys
from fedwitness_benchmarks import text_prompts, text_servers
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.text_runs import MODELS, REFERENCE, ROUNDS, ROWS, TINY, Federation
from fedwitness_benchmarks.text_servers import Serving, merged, with_wide_products

Figures = dict[str, Any]
Lines = Iterator[dict[str, Any]]

REPLY_TOKENS = 96
FEW, MANY = 3000, 10_000
# Each way of serving, with its budget of reply tokens.
SERVED = {
    "temperature 1": (Serving(1.0), FEW),
    "temperature 0.7": (Serving(0.7), FEW),
    "greedy": (Serving(0.0), FEW),
    "Q4_0, temperature 0.7": (Serving(0.7, text_servers.q4_0), MANY),
    "Q4_0, greedy": (Serving(0.0, text_servers.q4_0), MANY),
    "system prompt, temperature 0.7": (Serving(0.7, system_prompt=True), MANY),
    "tuned further, temperature 0.7": (Serving(0.7, tuned=True), MANY),
    "NF4, greedy": (Serving(0.0, text_servers.nf4), MANY),
    "another 4-bit rounding, greedy": (Serving(0.0, text_servers.groups_of_64), MANY),
    "log-probabilities, temperature 0.7": (Serving(0.7, logprobs=True), FEW),
}
# Leakers for each way of serving. `standard` has what about an hour of one core allows.
TRIALS = {
    "smoke": {TINY: [1, 0, 0, 1]},
    "standard": {"SmolLM2": [8, 8, 10, 5, 5, 4, 4, 1, 1, 1], "distilgpt2": [2, 2, 2, 2, 2, 2, 1]},
    "full": {name: [10] * len(SERVED) for name in MODELS},
}
NULL_TOKENS, LEVELS = 1500, (2, 3, 4)
COSTED_COPIES = 4


def run(bench: Bench) -> None:
    clients = 4 if bench.size == "smoke" else 100
    runs = {name: Federation(name, bench.out / "runs" / name, clients) for name in TRIALS[bench.size]}
    bench.in_parts(*(partial(part, runs) for part in (_traces, _costs, _innocents, _remains)))


def _traces(runs: dict[str, Federation], bench: Bench) -> None:
    counts = {
        (name, way): count
        for name, own in TRIALS[bench.size].items()
        for way, count in zip(SERVED, own, strict=False)
        if count
    }
    keys = {(*case, trial): _key("trace", *case, trial) for case, n in counts.items() for trial in range(n)}
    found = bench.measure_all(
        {key: partial(_leak, runs[name], way, trial) for (name, way, trial), key in keys.items()}
    )
    rows = []
    for (name, way), count in counts.items():
        trials = [found[keys[name, way, trial]] for trial in range(count)]
        tokens = [each["tokens"] for each in trials if each["traced"]]
        missed = [each["score"] for each in trials if not each["traced"]]
        innocents = max(each["best innocent"] for each in trials), sum(each["accused"] for each in trials)
        summary = median(tokens) if tokens else None, min(missed, default=None), trials[0]["threshold"]
        rows.append([name, way, SERVED[way][1], len(tokens), count, *summary, *innocents])
    header = ["model", "served", "budget", "traced", "trials", "median tokens", "lowest missed score"]
    bench.table("traces", [*header, "threshold", "best innocent", "innocents accused"], rows)


def _costs(runs: dict[str, Federation], bench: Bench) -> None:
    measures = {"mark": _cost_of_mark, "scoring": _cost_of_scoring}
    found = bench.measure_all(
        {
            _key(kind, name): partial(measure, run)
            for name, run in runs.items()
            for kind, measure in measures.items()
        }
    )
    rows = [{"model": name} | found[_key("mark", name)] | found[_key("scoring", name)] for name in runs]
    bench.table("costs", list(rows[0]), [list(row.values()) for row in rows])


def _innocents(runs: dict[str, Federation], bench: Bench) -> None:
    """The smallest model's run reads each text once, and fresh keys then stand for further runs."""
    other, *_, own = [*runs.values()] * 2
    writers: dict[str, Callable[[], Lines]] = {
        "the base model": lambda: _served(own, own.base(), Serving(0.7), 0),
        "the unmarked model": lambda: _served(own, merged(own.holding(own.unmarked), None), Serving(0.0), 0),
        "another model": lambda: _served(other, other.base(), Serving(1.0), 0),
        "human text": lambda: ({"prompt": "", "reply": each} for each in REFERENCE.split("\n\n")[::7]),
    }
    count = 5 if bench.size == "smoke" else 250
    found = bench.measure_all(
        {_key("null", kind): partial(_null, own, write, count) for kind, write in writers.items()}
    )
    rows = [{"text": kind} | found[_key("null", kind)] for kind in writers]
    bound = dict.fromkeys(rows[0]) | {"text": "the bound", "highest": rows[0]["threshold"]}
    bound |= {f"above {level}": math.exp(-(level**2) / 2) for level in LEVELS}
    bench.table("innocents", list(bound), [list(row.values()) for row in [*rows, bound]])


def _remains(runs: dict[str, Federation], bench: Bench) -> None:
    first, *_, last = [*runs.values()] * 2
    cases = {"a paraphrase": partial(_paraphrased, first), "a student": partial(_student, last)}
    found = bench.measure_all({_key("remains", kind): measure for kind, measure in cases.items()})
    rows = [{"text": kind} | found[_key("remains", kind)] for kind in cases]
    bench.table("remains", list(rows[0]), [list(row.values()) for row in rows])


def _key(*parts: object) -> str:
    return re.sub(r"[^\w.]+", "-", " ".join(map(str, parts)))


def _served(run: Federation, model: Any, serving: Serving, seed: int, prompts: Iterable[str] = ()) -> Lines:
    torch.default_generator.manual_seed(seed)
    asked = list(prompts) or text_prompts.prompts(bool(run.tokenizer.chat_template), seed)
    return text_servers.exchanges(with_wide_products(model), run.tokenizer, asked, serving, REPLY_TOKENS)


def _of_copy(run: Federation, serving: Serving, client: int) -> Lines:
    model = run.holding(run.released(client))
    if serving.tuned:  # for as many steps as a site took in the whole federation, on text of another kind
        rows = run.rows_of(inspect.getsource(json.decoder))[: ROUNDS * ROWS]
        replace(run.app, train=(rows, rows)).fit(with_wide_products(model), torch.arange(len(rows)), client)
    return _served(run, merged(model.eval(), serving.rounding), serving, client)


def _traced(run: Federation, lines: Iterable[Any], budget: int, client: int) -> Figures:
    """The last reply is read whole, so the trace is given one reply less than the budget."""
    tokens = budget // (5 if run.name == TINY else 1) - REPLY_TOKENS
    verdict: TextVerdict = trace_text(lines, run.verifier, tokenizer=run.tokenizer, tokens=tokens)
    leaker, scores = client_name(client), {each.name: each.score for each in verdict.clients}
    return {
        "traced": leaker in verdict.accused,
        "tokens": verdict.tokens,
        "score": scores.pop(leaker),
        "threshold": round(verdict.threshold, 2),
        "best innocent": max(scores.values()),
        "accused": len(set(verdict.accused) - {leaker}),
        "curve": [[each["tokens"], each["scores"].get(leaker)] for each in verdict.curve],
        "reference": verdict.notes[-1],
    }


def _leak(run: Federation, way: str, client: int) -> Figures:
    serving, budget = SERVED[way]
    return _traced(run, _of_copy(run, serving, client), budget, client)


def _cost_of_mark(run: Federation) -> Figures:
    """On held-out text. A code and its opposite are equally likely, and their mean varies far less."""
    model, plain = run.holding(run.unmarked).float(), run.unmarked
    before, rises = run.app.score(model), []
    for client in range(COSTED_COPIES):
        marked = run.released(client)
        for state in (marked, {name: 2 * plain[name] - marked[name] for name in plain}):
            rises.append(100 * (run.app.score(run.app.holding(state, model)) / before - 1))
    return {"perplexity": before, "mean cost (%)": fmean(rises), "highest cost (%)": max(rises)}


def _cost_of_scoring(run: Federation) -> Figures:
    """Processor time, with the run already open, against a plain pass in the same batches and precision."""
    lines = list(
        islice(_of_copy(run, Serving(0.7), 0), FEW // REPLY_TOKENS // (4 if run.name == TINY else 1))
    )
    seconds = {}
    for label, verifier in {
        "100": run.verifier,
        "1": Verifier(run.folder / "one-release", device="cpu"),
    }.items():
        trace_text(lines[:1], verifier, tokenizer=run.tokenizer)  # builds the model
        started = time.process_time()
        tokens = trace_text(lines, verifier, tokenizer=run.tokenizer).tokens
        seconds[label] = time.process_time() - started
    model, splitter = run.holding(run.unmarked), Splitter(run.tokenizer, len(run.tokenizer), 1024)
    dtype = model.dtype if _is_fast(model) else torch.float32
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(dtype)
        parameter.requires_grad_("lora_B" in name)
    passages = [each for line in lines for each in splitter.passages(as_exchange(line), False, REPLY_TOKENS)]
    started = time.process_time()
    for first in range(0, len(passages), 3):
        rows = pad_sequence([torch.tensor(p.context + p.reply) for p in passages[first : first + 3]], True)
        cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1).float(), rows[:, 1:].flatten()).backward()
    plain = time.process_time() - started
    ratios = {f"scoring {label} (passes)": each / plain for label, each in seconds.items()}
    return {"tokens": tokens, "one pass (s)": plain} | ratios


def _null(run: Federation, write: Callable[[], Lines], count: int) -> Figures:
    """The text's one reading, against the released copies' codes under `count` independent keys."""
    (evidence,) = run.verifier.runs
    reader = TextReader(evidence, References(evidence), run.verifier.language_model(evidence, lambda: None))
    steps = Steps(Splitter(run.tokenizer, len(run.tokenizer), reader.context), reader)
    for passages in steps.of(map(as_exchange, write()), NULL_TOKENS):
        reader.read(passages)
    reading, copies = reader.reading(), marked_copies(evidence, evidence.latest.model)
    keys = (Keys(evidence.keys.stream("another run", steps.prompt_tokens, at).key) for at in range(count))
    scores = torch.stack([view_scores(each, copies, reading)[:, -1] for each in keys])
    threshold = run.verifier.threshold(text_tests_of(evidence), 1)
    figures = {"traces": count, "scores": scores.numel(), "accused": int((scores >= threshold).sum())}
    tails = {f"above {level}": float((scores > level).double().mean()) for level in LEVELS}
    return figures | tails | {"highest": float(scores.max()), "threshold": threshold}


def _paraphrased(run: Federation) -> Figures:
    """The public base model rewrites each of a copy's replies."""
    lines = list(islice(_of_copy(run, Serving(0.7), 0), FEW // REPLY_TOKENS))
    requests = [f"Rewrite this text in other words:\n\n{line['reply']}" for line in lines]
    rewritten = [line["reply"] for line in _served(run, run.base(), Serving(0.7), 0, requests)]
    pairs = [(line["prompt"], reply) for line, reply in zip(lines, rewritten, strict=True)]
    kept = [
        len(_phrases(a["reply"]) & _phrases(b)) / max(1, len(_phrases(b)))
        for a, b in zip(lines, rewritten, strict=True)
    ]
    return _summary(
        run, _traced(run, pairs, FEW, 0), f"{fmean(kept):.0%} of its three-word phrases are the copy's"
    )


def _student(run: Federation) -> Figures:
    """A new adapter on the public base learns from a copy's replies, and is served in its place."""
    lines = islice(_of_copy(run, Serving(0.7), 1), MANY // REPLY_TOKENS // (10 if run.name == TINY else 1))
    rows = run.rows_of("\n\n".join(line["prompt"] + line["reply"] for line in lines))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        app = Federation(run.name, Path(), 0).app
    replace(app, train=(rows, rows), batch_size=8).fit(app.model, torch.arange(len(rows)), 0)
    served = _served(run, merged(app.model.eval(), None), Serving(0.7), 2)
    return _summary(run, _traced(run, served, MANY // 2, 1), f"it learnt from {rows.numel():,} tokens")


def _phrases(text: str) -> set[tuple[str, ...]]:
    words = text.lower().split()
    return set(zip(words, words[1:], words[2:], strict=False))


def _summary(run: Federation, figures: Figures, about: str) -> Figures:
    kept = ("tokens", "score", "best innocent", "threshold", "traced")
    return {"model": run.name, "about": about} | {name: figures[name] for name in kept}
