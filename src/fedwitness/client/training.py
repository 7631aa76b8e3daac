"""One client's training for one round."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, islice

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm

from fedwitness.client.optimizers import Optimizer
from fedwitness.data import as_inputs
from fedwitness.errors import InputError
from fedwitness.models.evaluation import device_of
from fedwitness.models.memory_format import kernels_channels_last
from fedwitness.models.outputs import main_scores
from fedwitness.settings.task import TrainingSettings

BatchTransform = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

RESIDENT_BYTES = 256 << 20  # data up to this size goes to the GPU at once, not a batch at a time


def train_locally(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    settings: TrainingSettings,
    seed: int,
    *,
    transform_batch: BatchTransform | None = None,
) -> float:
    """Train in place, on the model's device, and return the mean cross-entropy.

    `seed` fixes batch order and dropout. `transform_batch` gets each batch as the model would see it.
    """
    parameters = [p for p in model.parameters() if p.requires_grad]
    if not len(y) or not parameters:
        raise InputError("Training needs at least one example and one trainable parameter.")
    device = device_of(model)
    model.train()
    if min(len(y), settings.batch_size) == 1:
        for layer in model.modules():
            if isinstance(layer, _BatchNorm):
                layer.eval()  # one example has no batch statistics
    total, seen = torch.zeros((), device=device), 0
    if x.nbytes <= RESIDENT_BYTES:
        x, y = x.to(device), y.to(device)
    with seeded(seed, device), torch.enable_grad(), kernels_channels_last(model):
        optimizer = Optimizer(parameters, settings)
        received = [p.detach().clone() for p in parameters] if settings.proximal_mu else []
        for rows in _batches(len(y), settings, seed, x.device):
            inputs, labels = as_inputs(x[rows].to(device)), y[rows].to(device, torch.int64)
            if transform_batch:
                inputs, labels = transform_batch(inputs, labels)
            optimizer.zero_grad()
            loss = cross_entropy(main_scores(model(inputs.to(parameters[0].dtype))), labels)
            loss.backward()
            add_proximal_term(parameters, received, settings.proximal_mu)
            optimizer.step()
            total += loss.detach() * len(labels)
            seen += len(labels)
        optimizer.zero_grad()
    return float(total) / seen


def add_proximal_term(parameters: list[nn.Parameter], received: list[Tensor], mu: float) -> None:
    """Add the gradient of FedProx's mu/2 |w - received|^2. Without `received`, nothing."""
    for parameter, anchor in zip(parameters, received, strict=False):
        if parameter.grad is not None:
            parameter.grad.add_(parameter.detach() - anchor, alpha=mu)


def _batches(examples: int, settings: TrainingSettings, seed: int, device: torch.device) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    size = min(settings.batch_size, examples)
    partial_batch = not settings.steps and examples % size > 1
    per_epoch = examples // size + partial_batch

    def endless() -> Iterator[Tensor]:
        for _ in count():
            order = torch.randperm(examples, generator=generator).to(device)
            if settings.steps:
                order = order[: per_epoch * size]
            # The last batch takes all that is left, so a lone trailing example joins the batch before it.
            yield from order.tensor_split(list(range(size, per_epoch * size, size)))

    return islice(endless(), settings.steps or settings.epochs * per_epoch)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for the length of the block."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield
