"""Starting a private Ray, or joining a cluster, and leaving nothing behind."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray._common.network_utils import build_address
from ray._private import ray_constants, services, worker
from ray._private.node import Node

from fedwitness.errors import InputError
from fedwitness.simulation.overrides import environment, overridden
from fedwitness.simulation.ray_guard import NO_TPU, guarded, skip
from fedwitness.simulation.signals import sigterm_as_exit, uninterrupted

CONNECT_SECONDS = 5
EXIT_SECONDS = 10
DIRECT_MESSAGE_BYTES = 4 << 20  # smaller messages skip the round trips to the object store
LONGEST_TEMP_FOLDER = 26  # Ray's socket paths must fit in 103 bytes

# Waits for this process to vanish, as it does on SIGKILL. Ray also ends it, silently, if its node dies.
JANITOR = """
import shutil, sys, time
sys.stdin.read()
time.sleep(2)
shutil.rmtree(sys.argv[1], ignore_errors=True)
print("The simulation or its Ray node was killed. Finished rounds are kept.", file=sys.stderr)
"""


@contextmanager
def private_ray(cpus: int, gpus: int, variables: dict[str, str]) -> Iterator[None]:
    """A Ray of its own on loopback, whose processes get `variables`."""
    with sigterm_as_exit(), _private_home() as home, ExitStack() as stack:
        with uninterrupted(), environment(variables):
            stack.callback(_shut_down, home)
            try:
                _init(
                    home,
                    "local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    resources=dict(NO_TPU),
                    include_dashboard=False,
                    _temp_dir=str(home),
                    _system_config={"max_direct_call_object_size": DIRECT_MESSAGE_BYTES},
                )
            except Exception as error:  # Ray raises plain Exceptions here too
                raise InputError(
                    f'Ray did not start: {error}\nsimulation.backend = "inline" runs without it.'
                ) from error
        yield


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """A connection to a running cluster, which is left running."""
    with sigterm_as_exit(), _private_home() as home, ExitStack() as stack:
        if address == "auto":
            address = _find_cluster()
        if problem := why_unreachable(address):
            raise InputError(
                f"No Ray cluster answers at {address}: {problem}. Start it with `ray start`, "
                "or remove simulation.ray_address to run on this machine."
            )
        if not services.find_node_ids():
            raise InputError(
                f"This machine is not a node of a Ray cluster. Join it: ray start --address {address}"
            )
        # By default Ray tries for over ten minutes.
        patience = overridden(ray_constants, NUM_REDIS_GET_RETRIES=1)
        with uninterrupted(), patience:
            stack.callback(_shut_down, home)
            try:
                _init(home, address)
            except Exception as error:
                raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from error
        yield


def lifelines() -> list[str]:
    """The addresses of Ray's head and of this machine's node."""
    node = worker._global_node
    assert node is not None
    return [node.gcs_address, build_address(node.node_ip_address, node.node_manager_port)]


def why_unreachable(address: str) -> str | None:
    try:
        place = urlsplit(f"//{address}")
        if "/" in address or not place.hostname or not place.port:
            return "the address must be HOST:PORT"
        socket.create_connection((place.hostname, place.port), CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def _find_cluster() -> str:
    try:
        return services.get_ray_address_from_environment("auto", None)
    except ConnectionError as error:
        raise InputError('simulation.ray_address is "auto", but no Ray runs on this machine.') from error


def _init(home: Path, address: str, **options: Any) -> None:
    # Ray would print its notices on standard output, which belongs to the command's result.
    with guarded(home), overridden(worker, listen_error_messages=skip), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        os.environ.pop("RAY_ADDRESS", None)
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)


@contextmanager
def _private_home() -> Iterator[Path]:
    parent = tempfile.gettempdir()
    short = len(os.fsencode(parent)) <= LONGEST_TEMP_FOLDER
    home = tempfile.TemporaryDirectory(prefix="fw-", dir=parent if short else "/tmp")
    command = [sys.executable, "-I", "-S", "-c", JANITOR, home.name]
    with home, subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as janitor:
        try:
            yield Path(home.name)
        finally:
            with uninterrupted():
                home.cleanup()
                janitor.kill()


def _shut_down(home: Path) -> None:
    # Ray's own shutdown returns while workers and agents still run and write to their folder.
    with uninterrupted():
        try:
            with overridden(Node, kill_all_processes=skip):
                ray.shutdown()
        finally:
            _kill_processes(home)


def _kill_processes(home: Path) -> None:
    """End our children that were started with `home`, and all that they started."""
    doomed = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(f"{home}{os.sep}session_" in argument for argument in child.cmdline()):
                child.suspend()  # so that it starts no more
                doomed += [*child.children(recursive=True), child]
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + EXIT_SECONDS
    while any(map(_is_alive, doomed)) and time.monotonic() < deadline:
        time.sleep(0.01)
    psutil.wait_procs(doomed, timeout=0.1)  # collects our own children; the system collects the rest


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
