"""Dealing a training set out to clients."""

import heapq

import numpy as np
import torch
from torch import Tensor

from fedwitness.data.dataset import Dataset
from fedwitness.errors import InputError
from fedwitness.settings.task import DataSettings


def partition(dataset: Dataset, settings: DataSettings, clients: int, seed: int) -> list[Tensor]:
    """Each client's indices into the training set. Every example goes to one client, and none is empty."""
    labels = dataset.y_train.numpy()
    if clients > len(labels):
        raise InputError(f"{len(labels)} training examples are too few for {clients} clients.")
    # RandomState's stream is frozen, so a run resumed under a later NumPy keeps its split.
    random = np.random.RandomState(divmod(seed, 2**32))
    if settings.partition == "dirichlet":
        owners = _by_dirichlet(labels, clients, settings.alpha, random)
    elif settings.partition == "classes":
        owners = _by_classes(labels, clients, settings.classes_per_client, random)
    elif settings.partition == "domains":
        owners = _by_domains(dataset.domain_train.numpy(), clients, random)
    else:
        owners = random.permutation(len(labels)) % clients
    shares = _group(owners, clients)
    _fill_empty(shares, random)
    return [torch.from_numpy(share) for share in shares]


def _by_dirichlet(
    labels: np.ndarray, clients: int, alpha: float, random: np.random.RandomState
) -> np.ndarray:
    owners = np.empty_like(labels)
    for rows in filter(len, _group(labels)):
        # Gamma(a) = Gamma(a + 1) U^(1/a), in logarithms: drawn directly, a small alpha underflows to 0/0.
        log_weights = np.log(random.gamma(alpha + 1, size=clients)) - random.exponential(size=clients) / alpha
        ends = np.exp(log_weights - log_weights.max()).cumsum()
        positions = (random.permutation(len(rows)) + 0.5) / len(rows)
        owners[rows] = np.searchsorted(ends / ends[-1], positions)
    return owners


def _by_classes(labels: np.ndarray, clients: int, each: int, random: np.random.RandomState) -> np.ndarray:
    classes = list(filter(len, _group(labels)))
    if each > len(classes):
        raise InputError(f"data.classes_per_client is {each}, but the data has {len(classes)} classes.")
    if clients * each < len(classes):
        raise InputError(
            f"{clients} clients with {each} classes each cannot cover the data's {len(classes)} classes. "
            "Raise clients.count or data.classes_per_client."
        )
    holders: list[list[int]] = [[] for _ in classes]
    least_held = sorted((0, random.random(), label) for label in range(len(classes)))
    for client in range(clients):
        for count, _, label in [heapq.heappop(least_held) for _ in range(each)]:
            holders[label].append(client)
            heapq.heappush(least_held, (count + 1, random.random(), label))
    owners = np.empty_like(labels)
    for rows, among in zip(classes, holders, strict=True):
        owners[random.permutation(rows)] = np.resize(random.permutation(among), len(rows))
    return owners


def _by_domains(domains: np.ndarray, clients: int, random: np.random.RandomState) -> np.ndarray:
    groups = _group(domains)
    if clients < len(groups):
        raise InputError(f"{len(groups)} domains need at least as many clients; clients.count is {clients}.")
    owners = np.empty_like(domains)
    for domain, rows in enumerate(groups):
        owners[random.permutation(rows)] = np.resize(np.arange(domain, clients, len(groups)), len(rows))
    return owners


def _group(keys: np.ndarray, at_least: int = 0) -> list[np.ndarray]:
    """The positions of each key, from key 0 up."""
    return np.split(np.argsort(keys, kind="stable"), np.bincount(keys, minlength=at_least).cumsum()[:-1])


def _fill_empty(shares: list[np.ndarray], random: np.random.RandomState) -> None:
    """Give each empty client one example of whichever client has the most."""
    largest = sorted((-len(share), client) for client, share in enumerate(shares) if len(share))
    for client in [client for client, share in enumerate(shares) if not len(share)]:
        donor = largest[0][1]
        taken = random.randint(len(shares[donor]))
        shares[client], shares[donor] = shares[donor][[taken]], np.delete(shares[donor], taken)
        heapq.heapreplace(largest, (-len(shares[donor]), donor))
