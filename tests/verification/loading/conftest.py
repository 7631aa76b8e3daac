import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn


@pytest.fixture(scope="package")
def build():
    """Makes a small network with both kinds of BatchNorm, layers of equal shape, and a bias-free one."""

    def build(seed=0, width=8):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            layers = OrderedDict(
                conv1=nn.Conv2d(1, width, 3, padding=1),
                bn1=nn.BatchNorm2d(width),
                relu1=nn.ReLU(),
                conv2=nn.Conv2d(width, 8, 3, padding=1, bias=False),
                bn2=nn.BatchNorm2d(8),
                relu2=nn.ReLU(),
                conv3=nn.Conv2d(8, 8, 3, stride=2),
                relu3=nn.ReLU(),
                flatten=nn.Flatten(),
                fc=nn.Linear(72, 24),
                bn3=nn.BatchNorm1d(24),
                relu4=nn.ReLU(),
                head=nn.Linear(24, 10),
            )
            model = nn.Sequential(layers)
            for name in ("bn1", "bn2", "bn3"):
                nn.init.uniform_(layers[name].weight, 0.5, 1.5)
                nn.init.normal_(layers[name].bias, std=0.2)
                layers[name].momentum = 1
            model(torch.rand(32, 1, 8, 8))
        return model.eval()

    return build


@pytest.fixture
def template(build):
    return build().state_dict()


@pytest.fixture
def leaked(build):
    """Near the template but not equal to it, so a loader that handed the template back would fail."""
    model, generator = build(), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.15 * parameter.data.std() * torch.randn(parameter.shape, generator=generator)
    return model


@pytest.fixture(scope="package")
def inputs():
    return torch.rand(16, 1, 8, 8, generator=torch.Generator().manual_seed(2))


LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
LANGUAGE_MODELS = {
    "llama": LLAMA,
    "qwen2": LLAMA,
    "gpt2": {"n_embd": 32, "n_head": 4, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0},
}


@pytest.fixture
def language_model():
    """Makes a tiny Hugging Face model, and a template that is near it but not equal to it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    def language_model(kind, **options):
        torch.manual_seed(0)
        settings = LANGUAGE_MODELS[kind] | {"vocab_size": 48, "num_hidden_layers": 2} | options
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings)).eval()
        for parameter in model.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)
        template = copy.deepcopy(model).state_dict()
        for parameter in model.parameters():
            parameter.data += 0.005 * torch.randn_like(parameter)
        return model, template

    return language_model
