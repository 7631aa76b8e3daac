import pytest
import torch
from torch import nn

from fedwitness.models.products import product, quick_linears

LAYOUTS = {
    "rows": lambda each: each,
    "columns": lambda each: each.T.contiguous().T,
    "strided": lambda each: each.repeat_interleave(2, 0)[::2],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("count", [0, 1, 5, 70])
def test_a_product_keeps_single_precision(layout, count):
    draw = torch.Generator().manual_seed(count)
    rows, weight = (layout(torch.randn(size, 300, generator=draw)) for size in (count, 257))
    exact = rows.double() @ weight.double().T
    torch.testing.assert_close(product(rows, weight), exact.float(), atol=2e-4, rtol=0)


def test_a_model_computes_and_learns_the_same_on_quick_layers():
    model = nn.Sequential(nn.Linear(300, 257), nn.ReLU(inplace=True), nn.Linear(257, 300, bias=False))
    inputs = torch.randn(2, 3, 300, requires_grad=True)
    expected = model(inputs)
    with torch.no_grad(), quick_linears(model):
        torch.testing.assert_close(model(inputs), expected)
        with pytest.raises(RuntimeError, match="shapes"):
            model(inputs[..., 1:])
        with torch.enable_grad():
            slopes = [torch.autograd.grad(each.sum(), inputs) for each in (model(inputs), expected)]
    torch.testing.assert_close(*slopes)
    assert "forward" not in vars(model[0])
