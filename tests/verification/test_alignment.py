import torch
from hypothesis import given
from hypothesis import strategies as st

from fedwitness.verification.statistics.residual import unscaled
from fedwitness.verification.whitebox.alignment import align

LAYERS = ["a", "b", "c"]


def network(generator, widths):
    sizes = zip(LAYERS, widths[1:], widths, strict=False)
    return {name: torch.randn(rows, columns, generator=generator) for name, rows, columns in sizes}


@given(
    seed=st.integers(0, 2**32),
    widths=st.lists(st.integers(40, 70), min_size=4, max_size=4),
    flips=st.booleans(),
)
def test_permuted_rescaled_and_flipped_units_are_put_back(seed, widths, flips):
    generator = torch.Generator().manual_seed(seed)
    reference, mark = network(generator, widths), network(generator, widths)
    copy = {name: reference[name] + 0.3 * mark[name] for name in reference}
    suspect = dict(copy)
    for giver, taker in [("a", "b"), ("b", "c")]:
        order = torch.randperm(len(suspect[giver]), generator=generator)
        scales = torch.randn(len(order), generator=generator).exp()
        if flips:
            scales *= torch.randn(len(order), generator=generator).sign()
        suspect[giver] = suspect[giver][order] * scales[:, None]
        suspect[taker] = suspect[taker][:, order] / scales

    for name, alignment in align(suspect, reference, LAYERS).items():
        ours = reference[name][:, :, None]
        residual = unscaled(alignment.apply(suspect[name]), ours) - ours
        assert torch.cosine_similarity(residual.flatten(), mark[name].flatten(), dim=0) > 0.8


@given(seed=st.integers(0, 2**32))
def test_unrelated_layers_are_no_more_alike_than_chance(seed):
    generator = torch.Generator().manual_seed(seed)
    first, second = (network(generator, [64, 48, 48, 10]) for _ in range(2))
    assert all(each.likeness < 0.2 for each in align(first, second, LAYERS).values())


def test_a_layer_of_another_kind_is_left_out():
    reference = network(torch.Generator().manual_seed(0), [64, 48, 48, 10])
    suspect = reference | {"b": torch.ones(48, 48, 3, 3)}
    assert list(align(suspect, reference, LAYERS)) == ["a", "c"]
