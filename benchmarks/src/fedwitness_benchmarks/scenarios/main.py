"""The main job at default settings: train, mark every copy, and trace each of them."""

from matplotlib.figure import Figure

from fedwitness_benchmarks.comparison import survey_all
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.survey import STAGES, Survey, innocents_accused, points_lost, traced
from fedwitness_benchmarks.tasks import PLAIN_FEDAVG, fashion, merged


def run(bench: Bench) -> None:
    task = fashion(bench)
    results = survey_all(
        bench,
        {"marked": task, "unmarked": merged(task, PLAIN_FEDAVG)},
        task["clients"]["count"],
        stages=STAGES,
    )
    runs = list(zip(bench.seeds, results["marked"], results["unmarked"], strict=True))
    bench.table(
        "accuracy",
        ["seed", "without marks", "with marks", "points lost", "by mean copy", "by worst copy"],
        [
            [seed, 100 * unmarked["curve"][-1], 100 * marked["curve"][-1], *points_lost(marked, unmarked)]
            for seed, marked, unmarked in runs
        ],
    )
    bench.table(
        "tracing",
        [
            "seed",
            "copy",
            "traced",
            "proved",
            "largest allowance",
            "weakest log10 p",
            "WSR",
            "gap",
            "TAcc",
            "innocents accused",
        ],
        [
            [
                seed,
                stage,
                traced([marked], stage),
                marked[stage]["proved"],
                round(marked[stage]["largest_allowance"], 1),
                round(marked[stage]["weakest_log10_p"]),
                *(marked[stage].get(name) for name in ("wsr", "gap", "accuracy")),
                innocents_accused([marked]),
            ]
            for seed, marked, _ in runs
            for stage in STAGES
        ],
    )
    bench.plot("accuracy", _curves(*runs[0][1:]))


def _curves(marked: Survey, unmarked: Survey) -> Figure:
    figure = Figure(figsize=(6, 3.4))
    axes = figure.subplots()
    rounds = range(1, len(marked["curve"]) + 1)
    for label, result in (("without marks", unmarked), ("with marks", marked)):
        axes.plot(rounds, [100 * score for score in result["curve"]], label=label)
    copies = [100 * score for score in marked["copies"]]
    axes.plot([rounds[-1]] * len(copies), copies, "k_", label="released copies")
    axes.set(xlabel="round", ylabel="test accuracy (%)")
    axes.legend(frameon=False)
    return figure
