import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedwitness.data import Dataset, partition
from fedwitness.errors import InputError
from fedwitness.settings.task import DataSettings

LABELS, DOMAINS = torch.arange(1200) % 10, torch.arange(1200) // 400
DATA = Dataset(torch.zeros(1200, 1), LABELS, torch.zeros(0, 1), LABELS[:0], DOMAINS)


def deal(kind, clients, seed=0, **settings):
    return partition(DATA, DataSettings(domains=["a"], partition=kind, **settings), clients, seed)


@given(
    st.sampled_from(["iid", "dirichlet", "classes", "domains"]),
    st.integers(4, 1200),
    st.integers(0, 2**63 - 1),
    st.floats(1e-6, 1e4),
)
def test_every_example_goes_to_one_client_and_none_is_empty(kind, clients, seed, alpha):
    shares = deal(kind, clients, seed, alpha=alpha)
    assert len(shares) == clients and min(map(len, shares)) > 0
    assert torch.cat(shares).sort().values.tolist() == list(range(1200))


@pytest.mark.parametrize("kind", ["iid", "dirichlet", "classes", "domains"])
def test_the_seed_fixes_the_split(kind):
    first, again, other = ([share.tolist() for share in deal(kind, 6, seed)] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("alpha", [0.1, 0.5, 5])
def test_class_shares_have_the_variance_of_a_dirichlet(alpha):
    counts = [
        LABELS[s].bincount(minlength=10)
        for seed in range(30)
        for s in deal("dirichlet", 4, seed, alpha=alpha)
    ]
    assert (torch.stack(counts) / 120).var() == pytest.approx(0.25 * 0.75 / (4 * alpha + 1), rel=0.15)


def test_classes_and_domains_are_exact():
    assert {len(LABELS[share].unique()) for share in deal("classes", 20, classes_per_client=3)} == {3}
    assert [DOMAINS[share].unique().tolist() for share in deal("domains", 5)] == [[0], [1], [2], [0], [1]]


@pytest.mark.parametrize(
    ("kind", "clients", "cause"),
    [("iid", 1201, "too few"), ("classes", 3, "cannot cover"), ("domains", 2, "at least as many")],
)
def test_an_impossible_split_is_refused(kind, clients, cause):
    with pytest.raises(InputError, match=cause):
        deal(kind, clients)
