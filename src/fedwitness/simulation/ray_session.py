"""Starting a private Ray, or joining a cluster, and leaving nothing behind."""

import logging
import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._common.network_utils import build_address
from ray._private import ray_constants, services, worker
from ray._private.node import Node

from fedwitness.errors import InputError
from fedwitness.overrides import environment, overridden
from fedwitness.signals import sigterm_as_exit, uninterrupted
from fedwitness.simulation.ray_guard import NO_TPU, guarded, skip
from fedwitness.simulation.ray_home import kill_processes, private_home
from fedwitness.simulation.ray_login import forget_token, requiring_token

CONNECT_SECONDS = 5
DIRECT_MESSAGE_BYTES = 4 << 20  # smaller messages skip the round trips to the object store


@contextmanager
def private_ray(cpus: int, gpus: int, variables: dict[str, str]) -> Iterator[None]:
    """Start a Ray of our own, on loopback and behind a token, whose processes get `variables`."""
    with sigterm_as_exit(), private_home() as home, ExitStack() as stack:
        stack.callback(forget_token)
        with uninterrupted(), environment(variables), requiring_token(home):
            stack.callback(_shut_down, home)
            try:
                _init(
                    home,
                    "local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    resources=dict(NO_TPU),
                    include_dashboard=False,
                    _temp_dir=str(home / "r"),  # Ray opens this to all users, so it is not `home` itself
                    _system_config={"max_direct_call_object_size": DIRECT_MESSAGE_BYTES},
                )
            except Exception as error:  # Ray raises plain Exceptions here too
                raise InputError(
                    f'Ray did not start: {error}\nsimulation.backend = "inline" runs without it.'
                ) from error
        yield


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """Connect to a running cluster for the length of the block, and leave it running."""
    with sigterm_as_exit(), private_home() as home, ExitStack() as stack:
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
    """Say why no connection to the address can be made, if none can."""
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


def _shut_down(home: Path) -> None:
    # Ray's own shutdown returns while workers and agents still run and write to their folder.
    with uninterrupted():
        try:
            with overridden(Node, kill_all_processes=skip):
                ray.shutdown()
        finally:
            kill_processes(home)
