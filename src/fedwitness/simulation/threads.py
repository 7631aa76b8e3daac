"""The server's torch threads, on a machine whose cores it shares with the workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def giving_way(cores: int, each_worker: int) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the number of busy workers. The server then keeps to the other cores.

    Threads without a core of their own spin while they wait for each other, and that slows the workers.
    """
    most = torch.get_num_threads()

    def give_way(busy: int) -> None:
        spare = max(1, min(most, cores - busy * each_worker)) if busy else most
        if spare != torch.get_num_threads():  # a change empties torch's cache of kernels
            torch.set_num_threads(spare)

    try:
        yield give_way
    finally:
        torch.set_num_threads(most)
