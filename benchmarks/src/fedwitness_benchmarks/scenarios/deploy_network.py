"""A server and three sites, each in a network namespace, with links that get cut. Needs Linux and root."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from fedwitness.errors import InputError
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.lab import SERVER, SITES, Failed, Lab, open_lab

NETWORK = "10.77.0"  # within the namespaces only: they have no route to anywhere else
# Seconds for each cut. The second cut is long enough for Flower to give the site up, which takes a minute.
CUTS = {"smoke": [5], "standard": [15, 90], "full": [15, 90, 300]}


def run(bench: Bench) -> None:
    cuts = CUTS[bench.size]
    results = bench.measure_all({f"cuts-{s}": partial(_train_through, cuts, s) for s in bench.seeds})
    keys = ["rounds", "accuracy", "dropped", "recorded", "receipts", "traced"]
    header = [
        "rounds",
        "accuracy",
        "replies dropped",
        "copies recorded",
        "receipts",
        "copies on sites' disks, all traced",
    ]
    rows = [[seed, str(cuts), *(results[f"cuts-{seed}"][key] for key in keys)] for seed in bench.seeds]
    bench.table("cut-links", ["seed", "cuts (s)", *header], rows)


def _train_through(cuts: list[int], seed: int) -> dict[str, Any]:
    config = {"rounds": 2 * len(cuts) + 2, "seed": seed, "deployment": {"min_sites": len(SITES)}}
    with _namespaces() as spaces, open_lab(config, host=f"{NETWORK}.1") as lab:
        lab.prefixes = {party: ["ip", "netns", "exec", space] for party, space in spaces.items()}
        lab.start_all()
        for at, seconds in enumerate(cuts):
            site, round = SITES[at % len(SITES)], 2 * at + 2
            lab.wait_until(partial(_was_sent, lab, site, round), f"round {round} began")
            _ip("-n", spaces[SERVER], "link", "set", site, "down")
            time.sleep(seconds)
            if lab.finished_rounds > round:
                raise Failed(f"Rounds went on without {site}, so its link was not cut.")
            _ip("-n", spaces[SERVER], "link", "set", site, "up")
        lab.wait_for_exit()
        return lab.audit() | {
            "accuracy": lab.entries("checkpoint")[-1]["accuracy"],
            "dropped": len(lab.entries("drop")),
        }


def _was_sent(lab: Lab, site: str, round: int) -> bool:
    return any(copy["client"] == site and copy["round"] >= round for copy in lab.entries("copy"))


@contextmanager
def _namespaces() -> Iterator[dict[str, str]]:
    """Each site has a cable to a bridge in the server's namespace."""
    if shutil.which("ip") is None:
        raise InputError("This scenario needs Linux, root and the ip command of iproute2.")
    spaces = {party: f"fedwitness-{os.getpid()}-{party}" for party in (SERVER, *SITES)}
    with ExitStack() as stack:
        for space in spaces.values():
            _ip("netns", "add", space)
            stack.callback(_ip, "netns", "delete", space)
            _ip("-n", space, "link", "set", "lo", "up")
        at_server = partial(_ip, "-n", spaces[SERVER])
        at_server("link", "add", "hub", "up", "type", "bridge")
        at_server("address", "add", f"{NETWORK}.1/24", "dev", "hub")
        for number, site in enumerate(SITES, start=2):
            at_server("link", "add", site, "type", "veth", "peer", "name", "eth0", "netns", spaces[site])
            at_server("link", "set", site, "master", "hub", "up")
            _ip("-n", spaces[site], "address", "add", f"{NETWORK}.{number}/24", "dev", "eth0")
            _ip("-n", spaces[site], "link", "set", "eth0", "up")
        yield spaces


def _ip(*arguments: str) -> None:
    done = subprocess.run(["ip", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise InputError(
            f"`ip {' '.join(arguments)}` failed, and this scenario needs root: {done.stderr.strip()}"
        )
