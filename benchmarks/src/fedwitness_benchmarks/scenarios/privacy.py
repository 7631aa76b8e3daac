"""Private training: accuracy and tracing at epsilon 1 and 8, and the bytes that TopAgg saves."""

import json
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from fedwitness.data import load_dataset
from fedwitness.evidence import paths
from fedwitness.evidence.recording import Recorder
from fedwitness.server.issuer import Issuer
from fedwitness.settings import Settings
from fedwitness.simulation.simulate import simulate
from fedwitness.verification.trace import Verifier
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.survey import accuracy_of

LEAKERS = 10  # as in `duw`
SAMPLING_RATE = 0.1  # 100 of 1,000 clients a round, as in the runs without privacy
TOPAGG: tasks.Table = {"aggregation": {"rule": "topagg"}}


def run(bench: Bench) -> None:
    cases = _cases(bench)
    results = bench.measure_all(
        {
            _key(case, seed): partial(_measure, tasks.settings_of(seed, cases[case]))
            for seed, case in product(bench.seeds, cases)
        }
    )
    rows = []
    for case in cases:
        measured = [results[_key(case, seed)] for seed in bench.seeds]
        means = [fmean(each[key] for each in measured) for key in ("accuracy", "copy_accuracy")]
        traced, leaks, innocents = (
            sum(each[k] for each in measured) for k in ("traced", "leaks", "innocents")
        )
        first = measured[0]
        rows.append([*case, first["if_known"], *means, f"{traced}/{leaks}", innocents, first["upload_bytes"]])
    header = ["clients", "rule", "epsilon", "if sampling is known", "accuracy", "of copies", "traced"]
    bench.table("privacy", [*header, "innocents accused", "bytes an upload"], rows)


def _key(case: tuple[int, str, float | None], seed: int) -> str:
    return "-".join(map(str, [*case, seed]))


def _cases(bench: Bench) -> dict[tuple[int, str, float | None], tasks.Table]:
    """By clients, rule and epsilon. Few clients all train in every round; of many, a tenth does."""
    few = tasks.merged(tasks.fashion(bench), {"data": {"partition": "iid"}})
    if bench.size == "smoke":
        return {(3, "fedavg", 8): few | {"privacy": {"epsilon": 8}}, (3, "topagg", None): few | TOPAGG}
    if bench.size == "standard":  # a quarter of the time, and a fifth of the weights to mark and to noise
        few = tasks.merged(few, {"data": {"size": 14}})
    few = tasks.merged(few, {"rounds": 10, "clients": {"count": 20}, "training": {"steps": 50}})
    many = tasks.merged(
        few, {"rounds": 20, "clients": {"count": 1000}, "training": {"steps": 3, "batch_size": 20, "lr": 0.1}}
    )
    cases: dict[tuple[int, str, float | None], tasks.Table] = {}
    for rule in ("fedavg", "topagg"):
        chosen = {"aggregation": {"rule": rule}}
        cases[1000, rule, None] = tasks.merged(many, chosen, {"clients": {"per_round": 100}})
        for epsilon in (8, 1):
            privacy = {"privacy": {"epsilon": epsilon, "sampling_rate": SAMPLING_RATE}}
            cases[1000, rule, epsilon] = tasks.merged(many, chosen, privacy)
    return cases | {
        (20, "fedavg", None): few,
        (20, "fedavg", 8): few | {"privacy": {"epsilon": 8}},
        (20, "topagg", None): few | TOPAGG,
    }


def _measure(settings: Settings) -> dict[str, Any]:
    assert settings.data is not None
    data = load_dataset(settings.data)
    with TemporaryDirectory() as temporary:
        folder = simulate(settings, Path(temporary) / "run", dataset=data)
        last = json.loads((folder / paths.METRICS).read_text(encoding="utf-8").splitlines()[-1])
        with Recorder(folder) as run:
            issuer = Issuer(run, run.architecture.build(), settings.device)
            copies = {
                name: issuer.issue(name, run.latest.round, "release") for name in list(run.clients)[:LEAKERS]
            }
        verifier = Verifier(folder, device=settings.device)
        accused = {name: verifier.trace(copy).accused for name, copy in copies.items()}
        return {
            "accuracy": last["accuracy"],
            "copy_accuracy": fmean(accuracy_of(issuer.model, copy, data) for copy in copies.values()),
            "if_known": run.latest.facts.get("epsilon_if_sampling_known"),
            "leaks": len(copies),
            "traced": sum(name in names for name, names in accused.items()),
            "innocents": sum(len(set(names) - {name}) for name, names in accused.items()),
            "upload_bytes": last["server"]["bytes_received"] // last["updates"],
        }
