"""What accountability costs on the CPU, as ratios of time and memory."""

from functools import partial
from typing import Any

from fedwitness.settings import Settings
from fedwitness_benchmarks import tasks, timing
from fedwitness_benchmarks.harness import Bench

MARKED_CLIENTS = 40  # as in `main`
SHORT_STEPS = 5  # a tenth of an epoch, so that the server's fixed work shows
ROUNDS = {"smoke": 2, "standard": 7, "full": 11}  # the first is not timed


def run(bench: Bench) -> None:
    smoke, seed = bench.size == "smoke", bench.seeds[0]
    brief = tasks.brief_runs(bench)

    def on_cpu(*tables: tasks.Table) -> Settings:
        return tasks.settings_of(seed, *tables, {"device": "cpu"})

    def sized(clients: int, rounds: int) -> Settings:
        return on_cpu(brief["small-cnn"], {"rounds": rounds, "clients": {"count": clients}})

    jobs: dict[str, Any] = {
        f"marking-{model}": partial(timing.marking, on_cpu(table), 3 if smoke else MARKED_CLIENTS)
        for model, table in brief.items()
    }
    rounds: dict[str, tasks.Table] = {"inline": {}}
    if not smoke:
        short = {"rounds": ROUNDS["full"], "training": {"steps": SHORT_STEPS}}
        rounds |= {"ray": {"simulation": {"backend": "ray"}}, "short": short}
    for kind, change in rounds.items():
        settings = on_cpu(tasks.fashion(bench), {"rounds": ROUNDS[bench.size]}, change)
        jobs[f"round-{kind}"] = partial(timing.rounds, settings)
    sizes = [(2, 1), (20, 2)] if smoke else [(40, 20), (2000, 100)]
    jobs["trace"] = partial(timing.tracing, *(sized(*size) for size in sizes))
    jobs["commands"] = partial(timing.commands, sized(*sizes[0]), 1 if smoke else timing.REPEATS)
    # Tiny images and few triggers save time, and leave the 45 MB of weights as they are.
    tiny = {"data": {"size": 8}, "training": {"steps": 1, "batch_size": 2}, "watermark": {"triggers": 16}}
    for count in () if smoke else (400, 40):
        everyone = {"clients": {"count": count, "per_round": None}}
        jobs[f"memory-{count}"] = partial(timing.peak_memory, on_cpu(brief["preresnet-18"], tiny, everyone))
    results = _by_name(bench, jobs, seed)

    rows = [
        _row(
            f"marking a client, {model}: default against the paper's solver", "s", results[f"marking-{model}"]
        )
        for model in reversed(brief)
    ]
    rows += [
        _row(f"a round, {kind}: default against Flower's FedAvg", "s", results[f"round-{kind}"])
        for kind in rounds
    ]
    rows.append(_row(f"trace, clients and rounds: {sizes[1]} against {sizes[0]}", "s", results["trace"]))
    if not smoke:
        peaks = [results["memory-40"], results["memory-400"]]
        rows.append(_row("peak memory, 45 MB model: 400 clients against 40", "MB", peaks))
    times = {model: results[f"marking-{model}"] for model in reversed(brief)}
    bench.table(
        "marking",
        ["model", "paper's solver, s", "default, s", "times faster"],
        [[model, paper, ours, paper / ours] for model, (paper, ours) in times.items()],
    )
    bench.table("commands", ["command", "seconds"], results["commands"].items())
    bench.table("speed", ["measure", "unit", "cost", "baseline", "ratio"], rows)


def _by_name(bench: Bench, jobs: dict[str, Any], seed: int) -> dict[str, Any]:
    results = bench.measure_all({f"{name}-seed{seed}": job for name, job in jobs.items()})
    return dict(zip(jobs, results.values(), strict=True))


def _row(measure: str, unit: str, costs: list[float]) -> list[Any]:
    baseline, cost = costs
    return [measure, unit, cost, baseline, cost / baseline]
