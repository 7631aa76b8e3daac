"""What disjoint groups cost in accuracy, and what their two votes certify. `init` quotes the full size.

The runs are unmarked, since marking so many small groups is slow. `certificates` has a marked one.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.certify.certification import certify_run
from fedwitness.certify.request import Threat
from fedwitness.data import load_dataset
from fedwitness.evidence.reading import Evidence
from fedwitness.models import accuracy
from fedwitness.simulation.sites import data_settings
from fedwitness.tensors import pick_device
from fedwitness_benchmarks import certified_tasks as tasks
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.tasks import UNMARKED

SHARES: dict[str, tasks.Table] = {"mnist": {}, "fashion-mnist": {"partition": "dirichlet", "alpha": 0.5}}
ATTACKERS = {50: 10, 1: 0, 20: 4, 5: 1, 10: 2}  # by the number of groups, as `init` pairs them
KINDS = ("disjoint-groups", "run-off")
STANDARD_ROUNDS = 5  # half of the full size's


def run(bench: Bench) -> None:
    smoke = bench.size == "smoke"
    keys = {
        (name, groups, seed): f"{name}-{groups}-seed{seed}"
        for groups in ((1, 5) if smoke else ATTACKERS)
        for name in list(SHARES)[smoke:]
        for seed in bench.seeds
    }
    results = bench.measure_all({key: partial(_measure, bench, *case) for case, key in keys.items()})
    rows = [
        [*case, ATTACKERS[case[1]], vote, found["accuracy"], found.get("certified_accuracy")]
        for case, key in sorted(keys.items())
        for vote, found in results[key].items()
    ]
    bench.table("groups", ["data", "groups", "seed", "attackers", "vote", "accuracy", "certified"], rows)


def _measure(bench: Bench, name: str, groups: int, seed: int) -> dict[str, Any]:
    table = tasks.data_table(bench, name) | SHARES[name]
    base = tasks.GROUPS | UNMARKED
    if bench.size == "standard":
        base, table = base | {"rounds": STANDARD_ROUNDS}, table | tasks.HALVED
    settings = tasks.task(bench, seed, base, data=table, clients={"groups": groups})
    data = load_dataset(data_settings(settings))
    with tempfile.TemporaryDirectory() as scratch:
        folder = tasks.train_unscored(settings, Path(scratch, "run"))
        if groups == 1:
            run = Evidence.open(folder)
            model = run.architecture.build()
            model.load_state_dict(run.weights(run.latest.model))
            return {"one model": {"accuracy": accuracy(model.to(pick_device()), data.x_test, data.y_test)}}
        result = certify_run(folder, Threat(attackers=ATTACKERS[groups]), data=(data.x_test, data.y_test))
    return {each["kind"]: each for each in result.document()["certificates"] if each["kind"] in KINDS}
