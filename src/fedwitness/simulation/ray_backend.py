"""Real Flower ClientApps on Ray: on this machine, or on a cluster that is already running."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import ray
import torch
from flwr.clientapp import ClientApp
from ray._private.utils import get_num_cpus
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedwitness.errors import InputError
from fedwitness.flower._internals import simulated_run
from fedwitness.settings.task import SimulationSettings
from fedwitness.signals import uninterrupted
from fedwitness.simulation.gpu import GIB, free_bytes
from fedwitness.simulation.placement import Machine, Placement, place
from fedwitness.simulation.ray_pool import START_SECONDS, RayGrid
from fedwitness.simulation.ray_session import joined_ray, private_ray
from fedwitness.simulation.threads import giving_way
from fedwitness.simulation.worker import Worker
from fedwitness.tensors import pick_device

WORKER_RAM_BYTES = GIB


@contextmanager
def ray_grid(
    app: ClientApp, count: int, simulation: SimulationSettings, device: str, gpu_bytes: int
) -> Iterator[RayGrid]:
    """Start `count` nodes that run `app`. Workers start in the background, so the block is entered early.

    `gpu_bytes` is what one worker needs of a card. A Ray that the program has already started is used as is.
    """
    with ExitStack() as stack:
        variables, on_busy = {}, None
        if simulation.ray_address and not ray.is_initialized():
            stack.enter_context(joined_ray(simulation.ray_address))
        if ray.is_initialized():
            placement = place(_cluster_machines(device), count, simulation.workers, gpu_bytes)
        else:
            placement, on_busy = _start_here(stack, count, simulation.workers, device, gpu_bytes)
            variables["HOME"] = str(Path.home())  # the private one is for Ray, not for the user's code
        try:
            shared_app = ray.put(app)
        except TypeError as error:
            raise InputError(f"The ClientApp cannot be sent to Ray's workers: {error}") from error
        import_path = [str(Path(entry).absolute()) for entry in sys.path]
        actors = ray.remote(num_cpus=1, num_gpus=placement.gpu_share, scheduling_strategy="SPREAD")(Worker)

        def launch() -> tuple[Any, ray.ObjectRef]:
            actor: Any = actors.remote()
            return actor, actor.load.remote([shared_app], import_path, variables)

        run = stack.enter_context(simulated_run())
        grid = RayGrid(count, run, launch, placement.workers, simulation.round_timeout, on_busy)
        try:
            yield grid
        finally:
            with uninterrupted():
                grid.close()


def _start_here(
    stack: ExitStack, count: int, wanted: int | None, device: str, gpu_bytes: int
) -> tuple[Placement, Callable[[int], None] | None]:
    """Also gives what to tell how many workers are busy, if they train on the server's cores."""
    cores = max(1, int(get_num_cpus(override_docker_cpu_warning=True)))
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    cpus = wanted or max(1, min(cores, psutil.virtual_memory().available // WORKER_RAM_BYTES))
    chosen, variables = pick_device(device), {}
    cards = list(range(torch.cuda.device_count())) if chosen.type == "cuda" else []
    if cards and chosen.index is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, cards))).split(",")
        cards, variables["CUDA_VISIBLE_DEVICES"] = [chosen.index], visible[chosen.index]
    machine = Machine(cpus, len(cards), min(map(free_bytes, cards), default=0))
    placement = place([machine], count, wanted, gpu_bytes)
    each_worker = max(1, cores // placement.workers)
    variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(each_worker))
    stack.enter_context(private_ray(placement.workers, len(cards), variables))
    return placement, None if cards else stack.enter_context(giving_way(cores, each_worker))


def _cluster_machines(device: str) -> list[Machine]:
    machines, probes = [], {}
    probe = ray.remote(num_cpus=0, num_gpus=0.0001)(free_bytes)
    for node in filter(lambda node: node["Alive"], ray.nodes()):
        cpus, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        machines.append(Machine(cpus, 0 if device == "cpu" else gpus))
        if machines[-1].gpus:
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            probes[len(machines) - 1] = probe.options(scheduling_strategy=there).remote(0)
    if device.startswith("cuda") and not probes:
        raise InputError(f'device is "{device}", but the Ray cluster has no GPU.')
    try:
        for at, free in probes.items():
            machines[at] = machines[at]._replace(free_gpu_bytes=ray.get(free, timeout=START_SECONDS))
    except RayError as error:
        raise InputError(f'Cannot use the Ray cluster\'s GPUs: {error}\nOr set device = "cpu".') from error
    return machines
