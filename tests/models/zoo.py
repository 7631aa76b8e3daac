"""Small models of every kind that users bring, each with an example batch."""

import torch
from torch import nn
from torch.nn.utils import parametrizations

from fedwitness_benchmarks.own_tasks import UNet


class Text(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.words = nn.Embedding(60, 24, padding_idx=0)
        self.cell = cell(24, 48, num_layers=2, batch_first=True, bidirectional=True)
        self.out = nn.Linear(96, 3)

    def forward(self, ids, mask):
        return self.out((self.cell(self.words(ids))[0] * mask[..., None]).sum(1))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(6, 64), nn.Linear(64, 2)
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)
        for weight in self.layers.parameters():  # torch starts all layers as copies of one
            weight.ndim > 1 and nn.init.xavier_uniform_(weight)

    def forward(self, x):
        return {"forecast": self.out(self.layers(self.into(x))), "steps": x.shape[1]}


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(1, 32, 4, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(512, 64))
        self.up = nn.Sequential(
            nn.Linear(32, 512), nn.Unflatten(1, (32, 4, 4)), nn.ConvTranspose2d(32, 1, 4, 2, 1)
        )

    def forward(self, x):
        mean, log_variance = self.down(x).chunk(2, 1)
        return self.up(mean + torch.randn_like(mean) * (log_variance / 2).exp()), mean, log_variance


class Graph(nn.Module):
    """Its inputs' rows are nodes and edges, and not independent examples."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(16, 96), nn.Linear(96, 96), nn.Linear(96, 3)

    def forward(self, nodes, edges):
        hidden = self.first(nodes).relu()
        return self.out(self.second(hidden.index_add(0, edges[0], hidden[edges[1]])).relu())


def perceptron(outputs=1, wrap=lambda layer: layer):
    hidden = wrap(nn.Linear(20, 96)), nn.ReLU(), wrap(nn.Linear(96, 96)), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(96, outputs))


def confident():
    """A classifier whose scores spread, as a trained one's do."""
    model = perceptron(4)
    model[-1].weight.data *= 100
    return model


def signal():
    layers = nn.Conv1d(2, 32, 7), nn.BatchNorm1d(32), nn.ReLU(), nn.Conv1d(32, 64, 5), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 5))


def tokens():
    return torch.randint(1, 60, (4, 9)), torch.ones(4, 9, dtype=torch.bool)


def keywords():
    return dict(zip(("input_ids", "attention_mask"), (each.long() for each in tokens()), strict=True))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 16, "vocab_size": 60}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 60}
    return LlamaForCausalLM(LlamaConfig(**sizes | options, num_attention_heads=4, num_key_value_heads=2))


def mixtral(kind="mixtral"):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "hidden_size": 64,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "vocab_size": 60,
        "head_dim": 16,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **heads, num_local_experts=4))


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 60}
    return BertForSequenceClassification(
        BertConfig(**sizes, num_attention_heads=4, max_position_embeddings=16)
    )


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", **options))


ZOO = {
    "one logit": (perceptron, lambda: torch.randn(16, 20) * 50),
    "Conv1d": (signal, lambda: torch.randn(4, 2, 40)),
    "3-D U-Net": (UNet, lambda: torch.randn(2, 1, 4, 4, 4)),
    "LSTM": (lambda: Text(nn.LSTM), tokens),
    "GRU": (lambda: Text(nn.GRU), tokens),
    "attention": (Encoder, lambda: torch.randn(3, 5, 6)),
    "VAE": (Autoencoder, lambda: torch.rand(4, 1, 8, 8)),
    "graph": (Graph, lambda: (torch.randn(30, 16), torch.randint(30, (2, 70)))),
    "weight norm": (lambda: perceptron(4, parametrizations.weight_norm), lambda: torch.rand(4, 20)),
    "spectral norm": (lambda: perceptron(4, parametrizations.spectral_norm), lambda: torch.rand(4, 20)),
    "float16": (lambda: confident().half(), lambda: torch.rand(4, 20).half()),
    "bfloat16": (lambda: confident().bfloat16(), lambda: torch.rand(4, 20).bfloat16()),
    "GPT-2, tied": (gpt2, keywords),
    "BERT": (bert, keywords),
}


def build(kind):
    torch.manual_seed(0)
    return tuple(make() for make in ZOO[kind])


def run_on(model, example):
    if isinstance(example, dict):
        return model(**example)
    return model(*example) if isinstance(example, tuple) else model(example)
