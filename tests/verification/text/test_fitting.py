"""What is fitted to a text, against the libraries whose behaviour it stands for."""

import json

import bitsandbytes
import gguf
import pytest
import torch
from language_models import writer
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fedwitness.models import pretrained
from fedwitness.verification.text.rounding import ROUNDINGS
from fedwitness.verification.text.sampler import Picks, Sampler, binned


@pytest.mark.parametrize(
    ("temperature", "warper", "cut"),
    [
        (1.0, TopPLogitsWarper(0.9), ("top-p", 0.9)),
        (1.0, TopKLogitsWarper(10), ("top-k", 10)),
        (1.0, MinPLogitsWarper(0.1), ("min-p", 0.1)),
        (0.6, lambda _, logits: logits, None),
    ],
)
def test_the_sampler_is_found_and_leaves_no_steady_surprise(temperature, warper, cut):
    torch.manual_seed(0)
    logits = torch.randn(2000, 300) * (1.5 + 2 * torch.rand(2000, 1))
    tokens = warper(None, logits / temperature).softmax(1).multinomial(1)[:, 0]
    picks = Picks.of(bins := binned(logits), tokens)
    sampler = Sampler().refitted(picks).refitted(picks)
    assert sampler.temperature == pytest.approx(temperature, abs=0.11)
    assert sampler.is_sharp(picks) == bool(cut)
    assert cut is None or (sampler.cut[0].split()[0], sampler.cut[1]) == cut
    surprise = sampler.surprise(picks, bins, tokens)
    assert surprise.sum(1).abs().max() < 1e-4
    assert (surprise * logits).sum(1).mean().abs() < 0.15 * (surprise * logits).sum(1).std()


def by_llama_cpp(weight):
    kind = gguf.GGMLQuantizationType.Q4_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))


def by_bitsandbytes(weight):
    return bitsandbytes.functional.dequantize_4bit(
        *bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4")
    )


@pytest.mark.parametrize(("name", "tool"), zip(ROUNDINGS, [by_llama_cpp, by_bitsandbytes], strict=True))
def test_a_rounding_shares_its_tool_s_error(name, tool):
    torch.manual_seed(0)
    (width, rounder), weight = ROUNDINGS[name], torch.randn(32, 256)
    weight[0] = 0
    ours, theirs = rounder(blocks := weight.view(-1, width))(blocks).view_as(weight), tool(weight)
    assert (ours - theirs).square().sum() < 0.02 * (weight - theirs).square().sum()


def test_a_recorded_configuration_cannot_ask_for_code():
    model = writer()
    asking = {
        "_attn_implementation_internal": "a/b",
        "attn_implementation": "a/b",
        "auto_map": {"AutoModel": "a.B"},
    }
    config = json.dumps(json.loads(pretrained.config_of(model)) | asking).encode()
    built = pretrained.build(config, None, model.state_dict())
    assert built.config._attn_implementation == "sdpa" and not hasattr(built.config, "auto_map")
    tokens = torch.arange(9)[None]
    assert torch.equal(built(tokens).logits, model(tokens).logits)
