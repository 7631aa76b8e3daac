"""The model, data and training of an ordinary Flower app. Nothing here knows of fedwitness."""

from pathlib import Path

import numpy as np
import torch
from flwr.app import Context
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, max_pool2d, relu


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 8, 5, stride=2)
        self.norm = nn.BatchNorm2d(8)
        self.hidden = nn.Linear(8 * 6 * 6, 128)
        self.out = nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = max_pool2d(relu(self.norm(self.conv(x))), 2)
        return self.out(relu(self.hidden(x.view(len(x), -1))))


def load_data(context: Context, split: str) -> tuple[Tensor, Tensor]:
    share = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    with np.load(str(context.run_config["data"])) as data:
        x, y = data[f"x_{split}"][share], data[f"y_{split}"][share]
    return torch.tensor(x)[:, None] / 255, torch.tensor(y).long()


def train(model: Net, context: Context) -> int:
    """One epoch. The site keeps a checkpoint, which is how models come to leak."""
    x, y = load_data(context, "train")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    model.train()
    for rows in torch.randperm(len(y)).split(64):
        optimizer.zero_grad()
        cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    checkpoint = Path(str(context.run_config["out"]), f"site-{context.node_config['partition-id']}.pt")
    torch.save(model.state_dict(), checkpoint)
    return len(y)


@torch.no_grad()
def test(model: Net, context: Context) -> tuple[float, float, int]:
    x, y = load_data(context, "test")
    scores = model.eval()(x)
    return float(cross_entropy(scores, y)), float((scores.argmax(1) == y).float().mean()), len(y)
