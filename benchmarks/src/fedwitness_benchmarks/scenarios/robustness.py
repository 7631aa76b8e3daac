"""Leakers attack their copies, and the verifier traces what is left: our mark beside the paper's solver."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from fedwitness.data import Dataset, load_dataset
from fedwitness.evidence.reading import Evidence
from fedwitness.models import accuracy
from fedwitness.research.attacks.removal.cleanse import STEPS, neural_cleanse
from fedwitness.simulation.sites import client_name
from fedwitness.tensors import State
from fedwitness.verification.trace import Verifier
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.harness import Bench, shared
from fedwitness_benchmarks.leaks import AS_SENT, EDITS, FINE_TUNING, HONEST, LEAKS, Leak, Loot, federate

SOLVERS = ("default", "paper")
USEFUL_WITHIN = 0.10  # a convention: a leak is useful within 10 points of an honest model

Figures = dict[str, Any]


@dataclass(frozen=True)
class Campaign:
    clients: int
    leakers: int
    rounds: int
    data: dict[str, Any]
    leaks: list[Leak]
    most_epochs: int | None = None
    cleanse_steps: int = STEPS
    model: str = "small-cnn"


SIZES = {
    "smoke": Campaign(
        clients=3,
        leakers=1,
        rounds=2,
        data={"name": "fashion-mnist-sample", "size": 12, "train_limit": 300, "test_limit": 100},
        leaks=[*LEAKS[:2], *(leak for leak in LEAKS[2:] if leak.size <= 2)][::8],
        most_epochs=1,
        cleanse_steps=2,
    ),
    "standard": Campaign(
        clients=20,
        leakers=10,
        rounds=8,
        data={"size": 14, "train_limit": 20_000, "test_limit": 1000},
        leaks=LEAKS,
    ),
    "full": Campaign(clients=20, leakers=20, rounds=20, data={}, leaks=LEAKS),
}
_RESIDUAL = Campaign(
    clients=6,
    leakers=1,
    rounds=4,
    data={"train_limit": 2400, "test_limit": 500, "size": 16},
    leaks=[AS_SENT, *FINE_TUNING, *EDITS],
    cleanse_steps=0,
    model="preresnet-18",
)
RESIDUAL_SIZES = {
    "standard": _RESIDUAL,
    "full": replace(_RESIDUAL, clients=10, leakers=10, rounds=20, data={"train_limit": 6000}),
}
COLUMNS = (
    "accuracy",
    "WSR",
    "top WSR is a leaker's",
    "worst log10 p",
    "traced",
    "useful",
    "useful and untraced",
    "innocents accused",
)


def run(bench: Bench) -> None:
    size, residual = SIZES[bench.size], RESIDUAL_SIZES.get(bench.size)
    series = {"default": size, **({"residual": residual} if residual else {}), "paper": size}

    def build(name: str, seed: int, out: Path) -> tuple[Loot, Dataset]:
        return _federation(bench, series[name], name == "paper", seed, out)

    with shared(build) as federation:

        def measure(name: str, seed: int, client: int) -> dict[str, Any]:
            return _trial(series[name], *federation(name, seed), client)

        results = bench.measure_all(
            {
                f"{name}-seed{seed}-leaker{client}": partial(measure, name, seed, client)
                for name, each in series.items()
                for seed in bench.seeds
                for client in range(each.leakers)
            }
        )
    trials = {name: [results[key] for key in results if key.startswith(name)] for name in series}
    bench.table(
        "robustness",
        ["attack", *(f"{solver}: {column}" for solver in SOLVERS for column in COLUMNS)],
        [
            [leak.label, *(cell for solver in SOLVERS for cell in row_of(leak, trials[solver]))]
            for leak in size.leaks
        ],
    )
    bench.table(
        "neural-cleanse",
        ["solver", "model", "accuracy", "mean anomaly index", "standard deviation", "above 2"],
        [
            [solver, model, *_cleansing([trial[model] for trial in trials[solver]])]
            for solver in SOLVERS
            for model in ("unmarked", "marked")
        ],
    )
    if residual:
        rows = [[leak.label, *row_of(leak, trials["residual"])] for leak in residual.leaks]
        bench.table("residual", ["attack", *COLUMNS], rows)


def row_of(leak: Leak, trials: list[dict[str, Any]]) -> list[Any]:
    outcomes = [trial["leaks"][leak.label] for trial in trials]
    traced = [outcome["named"] >= (leak.needed or leak.size) for outcome in outcomes]
    useful = [o["accuracy"] >= t["honest"] - USEFUL_WITHIN for o, t in zip(outcomes, trials, strict=True)]
    rates = [outcome["wsr"] for outcome in outcomes if outcome["wsr"] is not None]
    return [
        round(100 * fmean(outcome["accuracy"] for outcome in outcomes), 1),
        round(fmean(rates), 2) if rates else None,
        sum(outcome["tracked"] for outcome in outcomes),
        round(max(outcome["log10_p"] for outcome in outcomes), 1),
        f"{sum(traced)}/{len(traced)}",
        sum(useful),
        sum(is_useful and not is_traced for is_useful, is_traced in zip(useful, traced, strict=True)),
        sum(outcome["innocents"] for outcome in outcomes),
    ]


def _cleansing(models: list[Figures]) -> list[Any]:
    indices = [model["anomaly_index"] for model in models]
    return [
        round(100 * fmean(model["accuracy"] for model in models), 1),
        round(fmean(indices), 2),
        round(stdev(indices), 2) if len(indices) > 1 else None,
        f"{sum(index > 2 for index in indices)}/{len(indices)}",
    ]


def _federation(bench: Bench, size: Campaign, paper: bool, seed: int, out: Path) -> tuple[Loot, Dataset]:
    source = {} if "name" in size.data else {"path": bench.data("fashion-mnist")}
    task = {
        "rounds": size.rounds,
        "model": {"name": size.model},
        "data": source | size.data | {"partition": "dirichlet"},
        "clients": {"count": size.clients},
    }
    method = tasks.paper_method(bench, start_round=size.rounds // 2 + 1) if paper else {}
    settings = tasks.settings_of(seed, task, method)
    assert settings.data
    data = load_dataset(settings.data)
    return federate(settings, data, out), data


def _trial(size: Campaign, loot: Loot, data: Dataset, client: int) -> dict[str, Any]:
    leaker, verifier = loot.leaker(client), Verifier(loot.run)

    def score(state: State) -> float:
        return accuracy(leaker.holding(state), data.x_test, data.y_test)

    def examine(state: State) -> Figures:
        index = neural_cleanse(leaker, state, size.cleanse_steps).anomaly_index
        return {"accuracy": score(state), "anomaly_index": index}

    leaks = {}
    for leak in size.leaks:
        state = leak.make(loot, client, size.most_epochs)
        leaks[leak.label] = {"accuracy": score(state), **_trace(verifier, state, leak, loot, client)}
    trial = {"honest": score(HONEST.make(loot, client)), "leaks": leaks}
    if size.cleanse_steps:
        trial["marked"] = examine(loot.copies[client][-1])
        trial["unmarked"] = examine(Evidence.open(loot.run).weights(size.rounds - 1))
    return trial


def _trace(verifier: Verifier, state: State, leak: Leak, loot: Loot, client: int) -> Figures:
    """`log10_p` is that of the weakest member who must be named for the leak to count as traced."""
    if not all(tensor.isfinite().all() for tensor in state.values()):
        return {
            "verdict": "diverged",
            "named": 0,
            "innocents": 0,
            "wsr": None,
            "tracked": False,
            "log10_p": 0.0,
        }
    guilty = set(map(client_name, leak.members(loot, client)))
    verdict = verifier.trace(state)
    members = [each for each in verdict.clients if each.name in guilty]
    # A verdict has every client's WSR where there is no code, and otherwise that of the strongest few.
    rates = {each.name: each.wsr for each in verdict.clients if each.wsr is not None}
    own = [rates.pop(name) for name in guilty if name in rates]
    return {
        "verdict": verdict.verdict,
        "round": verdict.round,
        "named": len(guilty.intersection(verdict.accused)),
        "innocents": len(set(verdict.accused) - guilty),
        "wsr": fmean(own) if own else None,
        "tracked": max(own, default=0.0) > max(rates.values(), default=0.0),  # the paper's rule
        "log10_p": sorted(each.log10_p for each in members)[(leak.needed or leak.size) - 1],
    }
