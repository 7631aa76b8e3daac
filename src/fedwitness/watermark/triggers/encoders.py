"""Encoders: each writes a client's key into out-of-distribution images, which makes its triggers."""

from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedwitness.watermark.keys import Stream
from fedwitness.watermark.recipe import TriggerRecipe


class Encoder(Protocol):
    """Writes a key into images."""

    def __call__(self, images: Tensor, key: Stream, /) -> Tensor: ...


def pattern_encoder(images: Tensor, key: Stream, recipe: TriggerRecipe) -> Tensor:
    """Blend in a coarse black-and-white pattern. Needs no training.

    Finer or coloured patterns excite filters that real images hardly use, and training soon moves those.
    """
    if images.ndim != 4:
        return images.lerp(key.uniform(*images.shape[1:]).round(), recipe.pattern_share)
    height, width = images.shape[2:]
    side = max(2, min(height, width) // recipe.pattern_cells)
    cells = key.uniform(-(-height // side), -(-width // side)).round()
    return images.lerp(
        cells.repeat_interleave(side, 0).repeat_interleave(side, 1)[:height, :width], recipe.pattern_share
    )


class LearnedEncoder(nn.Module):
    """StegaStamp in small: the key becomes a plane, and a U-Net turns plane and image into a residual."""

    def __init__(self, channels: int, key_bits: int) -> None:
        super().__init__()
        self.spread = nn.Linear(key_bits, channels * 14 * 14)
        self.enter = nn.Conv2d(2 * channels, 8, 3, padding=1)
        self.down = nn.Conv2d(8, 16, 3, stride=2, padding=1)
        self.up = nn.Conv2d(16, 8, 3, padding=1)
        self.leave = nn.Conv2d(16 + channels, channels, 1)

    def forward(self, images: Tensor, bits: Tensor) -> Tensor:
        """The images with a row of bits written into each."""
        size = images.shape[2:]
        plane = functional.interpolate(self.spread(2 * bits - 1).view(len(bits), -1, 14, 14), size)
        fine = self.enter(torch.cat([images - 0.5, plane], 1)).relu()
        coarse = functional.interpolate(self.up(self.down(fine).relu()).relu(), size)
        return images + 0.5 * self.leave(torch.cat([fine, coarse, plane], 1)).tanh()

    @torch.no_grad()
    def encode(self, images: Tensor, key: Stream) -> Tensor:
        """The images with the key's bits written into all."""
        return self(images, key.uniform(self.spread.in_features).round().expand(len(images), -1))


def train_encoder(images: Tensor, key_bits: int, steps: int = 400) -> tuple[LearnedEncoder, float]:
    """Train an encoder against a reader of its bits. Also returns the share of bits read back."""
    channels = images.shape[1]
    # The encoder is stored with the run and holds no secret, so torch's own random stream will do.
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        encoder = LearnedEncoder(channels, key_bits)
        reader = nn.Sequential(
            nn.Conv2d(channels, 8, 3, padding=1),
            nn.LeakyReLU(),
            nn.AdaptiveAvgPool2d(14),
            nn.Flatten(),
            nn.Linear(8 * 14 * 14, key_bits),
        )
        optimizer = torch.optim.Adam([*encoder.parameters(), *reader.parameters()], lr=3e-3)
        for step in range(steps):
            batch = images[torch.randint(len(images), (16,))]
            bits = torch.randint(2, (len(batch), key_bits)).float()
            encoded = encoder(batch, bits)
            logits = reader(encoded.clamp(0, 1))
            loss = functional.binary_cross_entropy_with_logits(logits, bits)
            # As in StegaStamp, the image term comes in slowly, once the bits can be read.
            loss = loss + 1.5 * step / steps * functional.mse_loss(encoded, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return encoder.eval(), float(((logits > 0) == bits.bool()).float().mean())
