import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedwitness.errors import InputError
from fedwitness.simulation.gpu import GIB, WORKERS_SHARE, worker_bytes
from fedwitness.simulation.placement import Machine, place


@pytest.mark.parametrize(
    ("machines", "nodes", "wanted", "expected"),
    [
        ([Machine(8)], 40, None, (8, 0)),
        ([Machine(8)], 3, None, (3, 0)),
        ([Machine(8), Machine(4), Machine(0)], 40, 10, (10, 0)),
        ([Machine(16, 1, 12 * GIB)], 40, None, (4, 0.25)),
        ([Machine(16, 1, 12 * GIB)], 40, 10, (10, 0.1)),
        ([Machine(16, 4, 80 * GIB)], 4, None, (4, 1)),
        ([Machine(16, 1, GIB)], 40, None, (1, 1)),
        ([Machine(64), Machine(3, 1, 80 * GIB)], 40, None, (3, 0.3333)),
    ],
)
def test_placement(machines, nodes, wanted, expected):
    assert place(machines, nodes, wanted, 2 * GIB) == expected


@given(st.integers(1, 128), st.integers(1, 8), st.integers(8, 140), st.integers(1, 5), st.integers(1, 500))
def test_ray_can_schedule_every_worker_and_no_card_overflows(cpus, cards, free, each, nodes):
    workers, share = place([Machine(cpus, cards, free * GIB)], nodes, None, each * GIB)
    per_card = math.floor(1 / share + 1e-9)
    assert 1 <= workers <= min(cpus, nodes, per_card * cards)
    assert min(per_card, workers) * each <= WORKERS_SHARE * free


def test_a_cluster_without_cpus_is_refused():
    with pytest.raises(InputError, match="no CPUs"):
        place([Machine(0, 1, GIB)], 4, None, GIB)


def test_the_estimate_covers_the_activations_of_a_larger_batch():
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 1, 1))
    small, large = (worker_bytes(model, (3, 32, 32), size) for size in (1024, 2048))
    assert large - small >= 1024 * 64 * 32 * 32 * 4
