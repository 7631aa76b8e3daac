"""How many Ray workers to start, and what each one reserves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fedwitness.errors import InputError
from fedwitness.simulation.gpu import workers_that_fit


class Machine(NamedTuple):
    """What one machine offers to workers."""

    cpus: int
    gpus: int = 0
    free_gpu_bytes: int = 0  # on its fullest card


class Placement(NamedTuple):
    """How many workers to start, and each one's share of a GPU."""

    workers: int
    gpu_share: float


def place(machines: Sequence[Machine], nodes: int, wanted: int | None, gpu_bytes: int) -> Placement:
    """Plan one worker a CPU, and no more than there are nodes. Where there are GPUs, every worker gets one.

    `wanted` replaces the estimate of how many fit on a card.
    """
    usable = [m for m in machines if m.cpus and m.gpus] or [m for m in machines if m.cpus]
    if not usable:
        raise InputError("The Ray cluster has no CPUs to run clients on.")
    most = min(nodes, wanted or nodes)
    if not usable[0].gpus:
        return Placement(min(most, sum(m.cpus for m in usable)), 0)

    def room(per_card: int) -> int:
        return min(most, sum(min(m.cpus, m.gpus * per_card) for m in usable))

    fit = wanted or min(workers_that_fit(m.free_gpu_bytes, gpu_bytes) for m in usable)
    # The fewest a card that holds them all, so that workers spread over the cards.
    per_card = next(each for each in range(1, fit + 1) if room(each) == room(fit))
    return Placement(room(fit), math.floor(10_000 / per_card) / 10_000)  # Ray counts in ten-thousandths
