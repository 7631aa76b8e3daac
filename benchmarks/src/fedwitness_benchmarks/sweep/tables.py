"""Measures every architecture, and tabulates them one by one and by kind."""

from collections import defaultdict
from functools import partial
from typing import Any

from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.sweep import of_torchvision, of_transformers
from fedwitness_benchmarks.sweep.trial import Figures, try_out

SMOKE = ("FCN", "GPTNeoXForCausalLM")  # the smallest of each library
FIGURES = ("weights", "marked", "score", "kept", "innocents", "failure")


def run(bench: Bench) -> None:
    libraries = {"torchvision": of_torchvision.specimens(), "transformers": of_transformers.specimens()}
    chosen = {
        (library, specimen.kind, name, seed): specimen
        for library, specimens in libraries.items()
        for name, specimen in specimens.items()
        for seed in bench.seeds
        if bench.size != "smoke" or name in SMOKE
    }
    measured = bench.measure_all(
        {
            f"sweep-{library}-{name}-seed{seed}": partial(try_out, specimen, seed, bench.say)
            for (library, _, name, seed), specimen in chosen.items()
        }
    )
    trials = dict(zip(chosen, measured.values(), strict=True))
    rows = [[*key, *map(figures.get, FIGURES)] for key, figures in trials.items()]
    bench.table("architectures", ["library", "kind", "architecture", "seed", *FIGURES], rows)

    by_library, by_kind = defaultdict(list), defaultdict(list)
    for (library, kind, name, _), figures in trials.items():
        by_library[library].append((name, figures))
        by_kind[library, kind].append((name, figures))
    header = ["hold", "least marked", "lowest score", "innocents", "holding", "failing"]
    bench.table("libraries", ["library", *header], [[key, *_summary(of)] for key, of in by_library.items()])
    bench.table("kinds", ["library", "kind", *header], [[*key, *_summary(of)] for key, of in by_kind.items()])


def _summary(trials: list[tuple[str, Figures]]) -> list[Any]:
    """An architecture holds if it does with every seed."""
    names = list(dict.fromkeys(name for name, _ in trials))
    failing = list(dict.fromkeys(name for name, figures in trials if figures["failure"]))
    holding = [name for name in names if name not in failing]
    held = [figures for name, figures in trials if name in holding]
    return [
        f"{len(holding)}/{len(names)}",
        *(min((figures[key] for figures in held), default=None) for key in ("marked", "score")),
        sum(figures.get("innocents", 0) for _, figures in trials),
        ", ".join(holding),
        ", ".join(failing) or None,
    ]
