"""The apps of `bench models`. Each is built under the caller's seed. `scale` multiplies its examples."""

import math
import sysconfig
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from torchvision.models import resnet18

from fedwitness.data import Dataset, as_inputs
from fedwitness_benchmarks.extras import needs
from fedwitness_benchmarks.own_apps import Examples, OwnApp

SITES = 5
LANGUAGE_MODEL, TEXT_ENCODER = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "timm/resnet18.a1_in1k"
PACKAGES = ("asyncio", "email", "logging", "unittest", "xml")  # of Python's own library: text that all have


def _dealt(x: Tensor, y: Tensor, train: int, test: int) -> tuple[Examples, Examples, Sequence[Tensor]]:
    rows = torch.randperm(len(x))
    ours, held_out = rows[:train], rows[train : train + test]
    return (x[ours], y[ours]), (x[held_out], y[held_out]), torch.arange(train).chunk(SITES)


def regression_data(examples: int) -> Examples:
    """Two noisy targets in the hundreds, so that the weights must grow far past their start."""
    x = torch.randn(examples, 14)
    y = torch.stack([300 + 80 * x[:, 0] + 30 * x[:, 1] * x[:, 2], 200 + 50 * x[:, 3].abs()], 1)
    return x, y + 10 * torch.randn_like(y)


def regression_model() -> nn.Module:
    return nn.Sequential(nn.Linear(14, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2))


def regression(scale: float) -> OwnApp:
    count = round(6000 * scale)
    data, adam = _dealt(*regression_data(2 * count), count, count), partial(torch.optim.Adam, lr=1e-2)
    return OwnApp(regression_model(), *data, adam, mse_loss, mse_loss, math.sqrt)


def signals(scale: float) -> OwnApp:
    """Which of six close frequencies is in three noisy channels?"""
    count = round(2500 * scale)
    y, time = torch.randint(6, (3 * count,)), torch.arange(96)
    waves = torch.sin((0.3 + 0.1 * y).view(-1, 1, 1) * time + 2 * math.pi * torch.rand(len(y), 3, 1))
    model = nn.Sequential(
        *(nn.Conv1d(3, 32, 9, 2), nn.BatchNorm1d(32), nn.ReLU()),
        *(nn.Conv1d(32, 64, 7, 2), nn.BatchNorm1d(64), nn.ReLU()),
        *(nn.Conv1d(64, 64, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 6)),
    )
    data = _dealt(waves + 2 * torch.randn_like(waves), y, count, 2 * count)
    return OwnApp(model, *data, partial(torch.optim.Adam, lr=2e-3))


class UNet(nn.Module):
    def __init__(self, width: int = 12) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(
                nn.Conv3d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU()
            )

        self.top, self.bottom = (
            block(1, width),
            nn.Sequential(block(width, 2 * width), block(2 * width, 2 * width)),
        )
        self.up, self.joined = nn.ConvTranspose3d(2 * width, width, 2, 2), block(2 * width, width)
        self.mask = nn.Conv3d(width, 1, 1)

    def forward(self, volumes: Tensor) -> Tensor:
        top = self.top(volumes)
        risen = self.up(self.bottom(nn.functional.max_pool3d(top, 2)))
        return self.mask(self.joined(torch.cat([top, risen], 1)))


def dice(logits: Tensor, masks: Tensor) -> Tensor:
    found = (logits > 0).flatten(1).float()
    return 100 * (2 * (found * masks.flatten(1)).sum(1) / (found.sum(1) + masks.flatten(1).sum(1))).mean()


def volumes(scale: float) -> OwnApp:
    """Find a ball in a noisy cube of 12 voxels a side."""
    count, axis = round(320 * scale), torch.arange(12.0)
    centres, radii = 3 + 6 * torch.rand(2 * count, 1, 3), 2 + 2 * torch.rand(2 * count, 1)
    inside = (torch.cartesian_prod(axis, axis, axis) - centres).norm(dim=2) < radii
    masks = inside.view(-1, 1, 12, 12, 12).float()
    data, adam = (
        _dealt(masks + torch.randn_like(masks), masks, count, count),
        partial(torch.optim.Adam, lr=3e-3),
    )
    return OwnApp(UNet(), *data, adam, binary_cross_entropy_with_logits, dice, batch_size=4)


def pretrained_resnet(images: Dataset, scale: float) -> OwnApp:
    model = resnet18()
    model.load_state_dict(
        safetensors.torch.load_file(needs("huggingface_hub").hf_hub_download(RESNET, "model.safetensors"))
    )
    model.fc = nn.Linear(model.fc.in_features, images.classes)
    data = _dealt(as_inputs(images.x_train), images.y_train.long(), round(2400 * scale), round(4000 * scale))
    return OwnApp(model, *data, partial(torch.optim.Adam, lr=3e-3))


def _windows(name: str, text: str, length: int) -> Tensor:
    tokenizer = needs("transformers").AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    return ids.unfold(0, length, length)


def text_classifier(scale: float) -> OwnApp:
    """From which package do these 24 tokens of source come?"""
    library = Path(sysconfig.get_path("stdlib"))
    sources = ("".join(f.read_text("utf-8") for f in sorted((library / p).rglob("*.py"))) for p in PACKAGES)
    parts = [_windows(TEXT_ENCODER, source, 24) for source in sources]
    x = torch.stack([part[: min(map(len, parts))] for part in parts])
    y = torch.arange(len(x)).repeat_interleave(x.shape[1])
    model = needs("transformers").AutoModelForSequenceClassification.from_pretrained(
        TEXT_ENCODER, num_labels=len(PACKAGES)
    )
    data = _dealt(x.flatten(0, 1), y, round(800 * scale), round(2000 * scale))
    return OwnApp(model, *data, partial(torch.optim.AdamW, lr=1e-4), batch_size=16)


def next_token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def language_model(scale: float) -> OwnApp:
    """LoRA of rank 8 on every linear layer but the head, tuned on Python's language reference."""
    peft, windows = needs("peft"), _windows(LANGUAGE_MODEL, "\n".join(dict.fromkeys(topics.values())), 64)
    base = needs("transformers").AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    data = _dealt(windows, windows, round(40 * scale), round(48 * scale))
    adam = partial(torch.optim.AdamW, lr=1e-3)
    return OwnApp(model, *data, adam, next_token_loss, next_token_loss, math.exp, batch_size=2)
