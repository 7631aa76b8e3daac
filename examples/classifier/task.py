"""Classifying 28 x 28 grey images. Nothing here knows of fedwitness."""

import numpy as np
import torch
from flwr.app import Context
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import v2

AUGMENT = v2.Compose([v2.RandomCrop(28, padding=2), v2.RandomHorizontalFlip()])


class Net(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
        )


def load(context: Context) -> tuple[TensorDataset, TensorDataset]:
    """A site's examples for training, and a tenth that it holds out. Simulated nodes divide one file."""
    node = context.node_config
    share = slice(int(node.get("partition-id", 0)), None, int(node.get("num-partitions", 1)))
    with np.load(str(node.get("data", context.run_config["data"]))) as arrays:
        x = torch.tensor(arrays["x_train"][share]).reshape(-1, 1, 28, 28) / 255
        y = torch.tensor(arrays["y_train"][share]).long()
    held = len(y) // 10
    return TensorDataset(x[held:], y[held:]), TensorDataset(x[:held], y[:held])


def train(model: nn.Module, data: TensorDataset, lr: float) -> float:
    optimizer, total = torch.optim.AdamW(model.train().parameters(), lr, weight_decay=0.05), 0.0
    for x, y in DataLoader(data, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(AUGMENT(x)), y, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        total += loss.item() * len(y)
    return total / len(data)


@torch.no_grad()
def accuracy(model: nn.Module, x: Tensor, y: Tensor) -> float:
    return float((model.eval()(x).argmax(1) == y).float().mean())
