"""One setting at a time on Digits: the paper's Tables 5 and 9, and at full size its Figures 4a, 8 and 9."""

from dataclasses import dataclass
from typing import Any

from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.comparison import COLUMNS, measured, published, survey_all
from fedwitness_benchmarks.harness import Bench

LEAKERS = 10  # as in `duw`
FEDPROX = {"training": {"proximal_mu": 0.01}}  # a conventional mu
SHORTER: tasks.Table = {
    "rounds": 12,
    "data": {"train_limit": 1500, "test_limit": 500, "size": 16},
    "clients": {"count": 9, "per_round": None},
    "training": {"lr": 0.01},
}
# The paper's, and earlier ones for shorter runs.
START_ROUNDS = {"smoke": [2], "standard": [3, 6, 10], "full": [5, 10, 20]}
METHODS = {"paper": "paper's solver", "default": "default"}
BASELINES: dict[str, tasks.Table] = {"plain": {}, "plain-fedprox": FEDPROX}
PUBLISHED = {  # the first marked round, and the figures
    "ood-usps": [20, *published(88.55, 2.34, 0.9909, 0.9895)],
    "ood-gtsrb": [20, *published(87.16, 3.73, 0.9972, 0.9962)],
    "ood-noise": [20, *published(90.07, 0.82, 0.8422, 0.8143)],
    "ood-jigsaw": [20, *published(90.13, 0.76, 0.8789, 0.8601)],
    "start-early": [5, *published(88.38, 2.51, 0.9951, 0.9948)],
    "start-middle": [10, *published(88.11, 2.78, 0.9946, 0.9938)],
}


@dataclass(frozen=True)
class Variant:
    name: str
    change: tasks.Table
    methods: tuple[str, ...] = tuple(METHODS)
    baseline: str = "plain"


def run(bench: Bench) -> None:
    task = tasks.digits(bench)
    if bench.size == "standard":
        task = tasks.merged(task, SHORTER)
    methods = {"paper": tasks.paper_method(bench, START_ROUNDS[bench.size][-1]), "default": {}}
    variants = _variants(bench)
    runs = {
        f"{variant.name}-{method}": tasks.merged(task, methods[method], variant.change)
        for variant in variants
        for method in variant.methods
    }
    plain = tasks.merged(task, tasks.PLAIN_FEDAVG)
    runs |= {variant.baseline: tasks.merged(plain, BASELINES[variant.baseline]) for variant in variants}
    results = survey_all(bench, runs, LEAKERS)
    rows = []
    for variant in variants:
        if variant.name in PUBLISHED:
            rows.append([variant.name, "published", *PUBLISHED[variant.name]])
        for method in variant.methods:
            key = f"{variant.name}-{method}"
            start = tasks.settings_of(0, runs[key]).watermark.start_round
            rows.append(
                [variant.name, METHODS[method], start, *measured(results[key], results[variant.baseline])]
            )
    bench.table("ablations", ["variant", "method", "first marked round", *COLUMNS], rows)


def _variants(bench: Bench) -> list[Variant]:
    """`ood-usps` is the task as it stands, so each other variant differs from it in one setting."""

    def marking(**settings: Any) -> tasks.Table:
        return {"watermark": settings}

    fedprox = Variant("fedprox", FEDPROX, baseline="plain-fedprox")
    if bench.size == "smoke":
        return [fedprox]
    paper, default = ("paper",), ("default",)
    early, middle, late = START_ROUNDS[bench.size]
    of_tables = [
        Variant("ood-usps", {}),
        Variant("ood-gtsrb", marking(ood=bench.data("gtsrb"))),
        *(Variant(f"ood-{source}", marking(ood=source)) for source in ("noise", "jigsaw")),
        Variant("start-early", marking(start_round=early)),
        Variant("start-middle", marking(start_round=middle)),
        Variant("start-late", marking(start_round=late), default),  # the paper's solver's is `ood-usps`
    ]
    of_figures = [
        *(Variant(f"beta-{beta}", marking(beta=beta), paper) for beta in (0, 10)),
        *(Variant(f"lr-{lr}", marking(lr=lr), paper) for lr in (0.003, 0.1)),
        *(Variant(f"triggers-{count}", marking(triggers=count)) for count in (50, 300)),
        fedprox,
        Variant("encoder-pattern", marking(encoder="pattern"), paper),
        Variant("encoder-learned", marking(encoder="learned"), default),
    ]
    return of_tables + of_figures * (bench.size == "full")
