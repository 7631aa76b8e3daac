import json

import torch

from fedwitness_benchmarks.text_servers import with_wide_products


def test_text_runs(cli, tmp_path):
    assert cli("bench", "text", "--size", "smoke", "--out", tmp_path).code == 0
    traces, innocents = (
        json.loads((tmp_path / "text" / "smoke" / f"{name}.json").read_text())["rows"]
        for name in ("traces", "innocents")
    )
    assert [row["innocents accused"] for row in traces] == [0, 0]
    assert [(row["scores"], row["accused"]) for row in innocents[:4]] == [(20, 0)] * 4


def test_wide_products_answer_as_bfloat16_does_with_the_latest_weights():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(64, 32).bfloat16(), torch.randn(8, 64).bfloat16()
    with_wide_products(layer).weight.data.neg_()
    expected = torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    torch.testing.assert_close(with_wide_products(layer)(inputs), expected)
