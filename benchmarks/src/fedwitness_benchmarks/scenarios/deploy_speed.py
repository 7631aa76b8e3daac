"""Seconds a round over TLS with node authentication, beside plain Flower FedAvg."""

import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from fedwitness.deployment import apps
from fedwitness.deployment.common import kit, roster
from fedwitness.deployment.common.address import Address
from fedwitness.deployment.common.site_keys import public_path
from fedwitness.deployment.site.supernode import free_port
from fedwitness.evidence import paths
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.lab import SERVER, Lab, open_lab

SET_UPS = {
    "plain": "Flower FedAvg on stock processes",
    "stock": "fedwitness by `flwr run`, on stock processes",
    "ours": "`fedwitness server` and `client`",
}
# As many as each size has time for. The first round of a run is not timed.
ROUNDS = {"smoke": 2, "standard": 5, "full": 11}
REPEATS = {"smoke": 1, "standard": 1, "full": 5}


def run(bench: Bench) -> None:
    rounds, repeats = ROUNDS[bench.size], [(s, n) for s in bench.seeds for n in range(REPEATS[bench.size])]
    # The set-ups take turns, so that a change in the machine's load falls on all alike.
    results = bench.measure_all(
        {f"{name}-{s}-{n}": partial(_measure, name, rounds, s) for s, n in repeats for name in SET_UPS}
    )
    seconds = {name: [each for s, n in repeats for each in results[f"{name}-{s}-{n}"]] for name in SET_UPS}
    bench.table(
        "seconds-a-round",
        ["set-up", "median", "least", "most", "rounds timed", "times plain Flower"],
        [
            [
                SET_UPS[name],
                median(each),
                min(each),
                max(each),
                len(each),
                median(each) / median(seconds["plain"]),
            ]
            for name, each in seconds.items()
        ],
    )


def _measure(set_up: str, rounds: int, seed: int) -> list[float]:
    """The time from each round's end to the next's. The first round holds the start-up, and is left out."""
    with open_lab({"rounds": rounds, "seed": seed, "deployment": {"min_sites": 3}}) as lab:
        if set_up == "ours":
            lab.start_all()
        else:
            _start_stock_flower(
                lab, "fedwitness_benchmarks.plain_flower" if set_up == "plain" else apps.__name__
            )
        metrics, ends = lab.run / paths.METRICS, []
        for round in range(1, rounds + 1):
            lab.wait_until(partial(_has_lines, metrics, round), f"round {round} ended")
            ends.append(time.monotonic())
        return [later - earlier for earlier, later in pairwise(ends)]


def _has_lines(path: Path, count: int) -> bool:
    return path.exists() and path.read_bytes().count(b"\n") >= count


def _start_stock_flower(lab: Lab, module: str) -> None:
    address, authority = Address.parse(lab.address), lab.federation / roster.AUTHORITY
    environment = {
        apps.CONFIG: str(lab.config_file),
        apps.FEDERATION: str(lab.federation),
        apps.RUN: str(lab.run),
    }
    superlink: list[object] = ["flower-superlink", "--host", address.host, "--port", address.port]
    superlink += [
        "--ssl-ca-certfile",
        authority,
        "--ssl-certfile",
        lab.federation / roster.SERVER_CERTIFICATE,
    ]
    superlink += ["--ssl-keyfile", lab.federation / roster.SERVER_KEY, "--enable-supernode-auth"]
    lab.spawn(SERVER, [*superlink, "--disable-runtime-dependency-installation"], environment)
    lab.wait_until(lambda: "Uvicorn running" in lab.log(SERVER), "the SuperLink listened")
    for site in lab.sites:
        key = lab.kit(site) / kit.KEY
        lab.flwr(lab.address, "supernode", "register", public_path(key), authority=authority)
        supernode: list[object] = ["flower-supernode", "--superlink", address, "--port", free_port()]
        supernode += ["--root-certificates", authority, "--auth-supernode-private-key", key]
        supernode += ["--node-config", f'kit="{lab.kit(site)}" data="{lab.data(site)}" device="cpu"']
        lab.spawn(site, supernode, {apps.CONFIG: str(lab.config_file)})
    project = lab.federation / roster.APP / "pyproject.toml"
    project.write_text(project.read_text(encoding="utf-8").replace(apps.__name__, module), encoding="utf-8")
    lab.flwr(lab.address, "run", project.parent, authority=authority)
