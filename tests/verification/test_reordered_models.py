"""Leakers reorder the channels and heads of transformers and of other layers, and keep the function."""

import pytest
import torch
from models.apps import federate
from models.zoo import build, keywords, llama, run_on

import fedwitness
from fedwitness.models.outputs import predictions_in


def reorder(order, rows=(), columns=()):
    for axis, tensors in enumerate((rows, columns)):
        for tensor in tensors:
            tensor.data = tensor.data.index_select(axis, order)


def blocks(order, size):
    return (order[:, None] * size + torch.arange(size)).flatten()


def of_llama(model):
    stream, body = torch.randperm(64), model.model
    reorder(stream, [body.norm.weight], [body.embed_tokens.weight, model.lm_head.weight])
    for layer in body.layers:
        a, m = layer.self_attn, layer.mlp
        writers = a.o_proj, m.down_proj, layer.input_layernorm, layer.post_attention_layernorm
        readers = a.q_proj, a.k_proj, a.v_proj, m.up_proj, m.gate_proj
        reorder(stream, [each.weight for each in writers], [each.weight for each in readers])
        reorder(torch.randperm(128), [m.up_proj.weight, m.gate_proj.weight], [m.down_proj.weight])
        reorder(blocks(torch.tensor([1, 0]), 16), [a.k_proj.weight, a.v_proj.weight])
        reorder(blocks(torch.tensor([3, 2, 0, 1]), 16), [a.q_proj.weight], [a.o_proj.weight])


def of_encoder(model):
    stream = torch.randperm(64)
    reorder(stream, model.into.parameters(), [model.out.weight])
    for layer in model.layers.layers:
        a, heads = layer.self_attn, blocks(torch.tensor([2, 0, 3, 1]), 16)
        writers = [p for m in (a.out_proj, layer.linear2, layer.norm1, layer.norm2) for p in m.parameters()]
        reorder(stream, writers, [a.in_proj_weight, layer.linear1.weight])
        reorder(torch.randperm(128), layer.linear1.parameters(), [layer.linear2.weight])
        reorder(torch.cat([heads + 64 * part for part in range(3)]), [a.in_proj_weight, a.in_proj_bias])
        reorder(heads, columns=[a.out_proj.weight])


def of_lstm(model):
    cell, weights = model.cell, dict(model.cell.named_parameters())
    reorder(torch.randperm(24), columns=[model.words.weight, cell.weight_ih_l0, cell.weight_ih_l0_reverse])
    for layer, readers in enumerate([[cell.weight_ih_l1, cell.weight_ih_l1_reverse], [model.out.weight]]):
        orders = torch.randperm(48), torch.randperm(48)
        for order, end in zip(orders, (f"l{layer}", f"l{layer}_reverse"), strict=True):
            gates = torch.cat([order + 48 * gate for gate in range(4)])
            reorder(gates, [p for name, p in weights.items() if name.endswith(end)])
            reorder(order, columns=[weights[f"weight_hh_{end}"]])
        reorder(torch.cat([orders[0], orders[1] + 48]), columns=readers)


def of_unet(model):
    """GroupNorm lets channels move only within its four groups."""

    def within_groups(width):
        return torch.cat([torch.randperm(width // 4) + group * width // 4 for group in range(4)])

    top, risen = within_groups(12), torch.randperm(12)
    reorder(top, model.top.parameters(), [model.bottom[0][0].weight])
    reorder(within_groups(24), model.bottom[0].parameters(), [model.bottom[1][0].weight])
    reorder(within_groups(24), [*model.bottom[1].parameters(), model.up.weight])
    reorder(risen, [model.up.bias], [model.up.weight])
    reorder(torch.cat([top, risen + 12]), columns=[model.joined[0].weight])
    reorder(within_groups(12), model.joined.parameters(), [model.mask.weight])


CASES = {"Llama": of_llama, "attention": of_encoder, "LSTM": of_lstm, "3-D U-Net": of_unet}


@pytest.mark.parametrize("kind", CASES)
def test_reordering_costs_the_score_little(tmp_path, kind):
    torch.manual_seed(0)
    model, example = (llama(), keywords()) if kind == "Llama" else build(kind)
    leak = federate(model, example, tmp_path / "run", rounds=1)[1][1].eval()

    def look():
        return predictions_in(run_on(leak, example))[0], fedwitness.trace(leak.state_dict(), tmp_path / "run")

    outputs, plain = look()
    CASES[kind](leak)
    same, reordered = look()
    torch.testing.assert_close(same, outputs, atol=1e-4, rtol=1e-3)
    assert reordered.accused == ["client-1"]
    assert reordered.clients[0].score > 0.9 * plain.clients[0].score
