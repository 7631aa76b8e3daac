import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedwitness.watermark.code.own_mark import find_own_mark

SEEDS = st.integers(0, 10**6)


def drawn(seed, rows=48, width=200):
    """An honest update of low rank, a code, and a triggers' edit that dwarfs it."""
    torch.manual_seed(seed)
    honest = torch.randn(rows, 4) @ torch.randn(4, width) / 2
    return honest, torch.randn(rows, width), 10 * torch.outer(torch.randn(rows), torch.randn(width))


def found_in(update, mark, with_triggers=None):
    found = find_own_mark({"w": update}, [("w", mark)], with_triggers)
    return found.share, found.cleaned["w"]


@given(SEEDS, st.sampled_from([3, 20, 200]), st.sampled_from([None, "w"]))
def test_an_update_made_without_the_mark_is_left_exactly_as_it_is(seed, width, with_triggers):
    honest, code, _ = drawn(seed, width=width)
    share, cleaned = found_in(honest, code, with_triggers)
    assert share == 0 and cleaned is honest


@given(SEEDS, st.sampled_from([-3, -0.3, 0.3, 3, 1e25]), st.sampled_from([9, 200]))
def test_a_multiple_of_the_mark_is_measured_and_removed(seed, times, width):
    honest, code, _ = drawn(seed, rows=9600 // width, width=width)
    share, cleaned = found_in(honest + times * code, code)
    assert share == pytest.approx(times, rel=0.2)
    assert (cleaned - honest).double().norm() < 0.2 * abs(times) * float(code.norm())


@given(SEEDS, st.sampled_from([0.25, 2]))
def test_opposite_signs_in_different_rows_do_not_hide_it(seed, times):
    honest, code, _ = drawn(seed)
    signs = torch.tensor([1.0, -1.0]).repeat(24)[:, None]
    share, cleaned = found_in(honest + times * signs * code, code)
    assert share == pytest.approx(times, rel=0.25)
    assert (cleaned * code).sum(1).abs().max() < 1e-2


@given(SEEDS, st.booleans())
def test_the_triggers_edit_does_not_hide_the_code(seed, with_edit):
    honest, code, edit = drawn(seed)
    share, cleaned = found_in(honest + code + with_edit * edit, code + edit, "w")
    assert share == pytest.approx(1, rel=0.1)
    assert (cleaned - honest).norm() < 0.25 * code.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_kernels_keep_their_shape_and_type_and_empty_rows_are_no_fault(dtype):
    code = drawn(0)[1].view(48, 8, 5, 5).to(dtype)
    code[0] = 0
    share, cleaned = found_in(2 * code, code)
    assert share == pytest.approx(2) and (cleaned.shape, cleaned.dtype) == (code.shape, dtype)
    assert cleaned.abs().max() < 1e-2
    assert found_in(code, 0 * code, "w")[0] == found_in(0 * code, code, "w")[0] == 0
