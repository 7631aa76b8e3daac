"""Finding a bright disc in a noisy image. Each site makes up its own. Nothing here knows of fedwitness."""

import torch
from torch import Tensor, nn

SIDE = 32


def block(inputs: int, outputs: int) -> nn.Module:
    first, second = nn.Conv2d(inputs, outputs, 3, padding=1), nn.Conv2d(outputs, outputs, 3, padding=1)
    return nn.Sequential(first, nn.GroupNorm(4, outputs), nn.ReLU(), second, nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.bottom, self.up = block(1, 16), block(16, 48), block(32, 16)
        self.widen, self.head = nn.ConvTranspose2d(48, 16, 2, 2), nn.Conv2d(16, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.down(images)
        coarse = self.widen(self.bottom(nn.functional.max_pool2d(fine, 2)))
        return self.head(self.up(torch.cat([fine, coarse], 1)))


def discs(count: int, seed: int) -> tuple[Tensor, Tensor]:
    generator, places = torch.Generator().manual_seed(seed), torch.linspace(0, 1, SIDE)
    across, down, size = torch.rand(3, count, 1, 1, 1, generator=generator)
    masks = (torch.hypot(places - across, places[:, None] - down) < 0.15 + 0.2 * size).float()
    return masks + torch.randn(masks.shape, generator=generator), masks


def dice(scores: Tensor, masks: Tensor) -> Tensor:
    return 2 * (scores * masks).sum() / (scores.sum() + masks.sum())


def train(model: nn.Module, images: Tensor, masks: Tensor) -> None:
    optimizer = torch.optim.Adam(model.train().parameters(), 2e-3)
    for batch in torch.randperm(len(images)).split(8):
        optimizer.zero_grad()
        logits = model(images[batch])
        loss = nn.functional.binary_cross_entropy_with_logits(logits, masks[batch])
        (loss - dice(logits.sigmoid(), masks[batch])).backward()
        optimizer.step()
