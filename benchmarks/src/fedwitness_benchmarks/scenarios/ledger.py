"""What the ledger costs: writing a copy's entry, opening a run, and the thorough check."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedwitness.evidence import paths
from fedwitness.evidence.checking import check_everything
from fedwitness.evidence.entries import Contribution, Copy, Enrolment
from fedwitness.evidence.reading import Evidence
from fedwitness.models import build_model
from fedwitness.server.starting import start_run
from fedwitness.settings import parse_settings
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.timing import seconds_of

SIZES = {
    "smoke": [(4, 2)],
    "standard": [(40, 20), (2000, 100)],
    "full": [(40, 20), (2000, 100), (10_000, 100)],
}
SHAPE, CLASSES = (1, 28, 28), 10  # MNIST's; the ledger's cost does not depend on them
COLUMNS = ["ledger MB", "write a copy, ms", "open, s", "find a round's copies, s", "verify, s"]


def run(bench: Bench) -> None:
    sizes = SIZES[bench.size]
    results = bench.measure_all({f"{c}x{r}": partial(_measure, c, r) for c, r in sizes})
    rows = [[*size, *result] for size, result in zip(sizes, results.values(), strict=True)]
    bench.table("ledger", ["clients", "rounds", *COLUMNS], rows)


def _measure(clients: int, rounds: int) -> list[float]:
    """The entries are those of a real run, but no copy is made and the model stands still."""
    settings = parse_settings({"model": {"name": "softmax"}})
    names = [f"client-{number}" for number in range(clients)]
    shares = [Contribution(client=name, examples=300, norm=1 / 3, weight=1 / clients) for name in names]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with start_run(
            folder, settings, build_model(settings.model, SHAPE, CLASSES), SHAPE, CLASSES
        ) as recorder:
            recorder.record_all(Enrolment(client=name, row=row) for row, name in enumerate(names))
            for number in range(1, rounds + 1):
                copies = [_copy(name, number) for name in names]
                recorder.record_all(copies)
                recorder.commit(recorder.weights(0), round=number, rule="fedavg", contributions=shares)
            writing = _median_seconds(partial(recorder.record, _copy(names[0], rounds + 1)), 101)
        evidence = Evidence.open(folder)
        return [
            (folder / paths.LEDGER).stat().st_size / 1e6,
            writing * 1e3,
            _median_seconds(partial(Evidence.open, folder), 3),
            _median_seconds(partial(evidence.copies.where, model=rounds // 2), 1),
            _median_seconds(partial(check_everything, evidence), 1),
        ]


def _copy(client: str, round: int) -> Copy:
    return Copy(
        client=client,
        round=round,
        stage="train",
        model=round - 1,
        digest="0" * 64,
        marked=True,
        mark_norm=1 / 3,
    )


def _median_seconds(call: Callable[[], object], repeats: int) -> float:
    return statistics.median(seconds_of(call) for _ in range(repeats))
