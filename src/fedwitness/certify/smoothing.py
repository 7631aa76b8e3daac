"""Parameter smoothing (CRFL): the votes of copies of a model whose trained weights carry Gaussian noise."""

import secrets
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.functional import one_hot

from fedwitness.certify.linear_head import LinearHead
from fedwitness.data import as_inputs
from fedwitness.models.evaluation import device_of, evaluating
from fedwitness.randomness import gaussian_noise

# How much is worked on at once: what stays in a CPU's cache, and what keeps a GPU busy.
BLOCK_SCORES = {"cpu": 1 << 16, "cuda": 1 << 25}
BLOCK_INPUT_VALUES = {"cpu": 1 << 15, "cuda": 1 << 23}
BLOCK_WEIGHTS = 1 << 24  # noisy weights in memory at once: 64 MiB


def count_votes(model: nn.Module, inputs: Tensor, sigma: float, models: int) -> np.ndarray:
    """How many of `models` fresh noisy models give each class, as inputs by classes.

    The noise cannot be seeded: a client that knew it could train for those very models.
    """
    if head := LinearHead.find(model, tuple(inputs.shape[1:])):
        return _head_votes(head, inputs, sigma, models).cpu().numpy()
    with evaluating(model):
        return _network_votes(model, inputs, sigma, models).cpu().numpy()


def _noise(shape: tuple[int, ...], sigma: float, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return gaussian_noise(shape, sigma)
    # Drawn on the card, which would otherwise wait for the CPU. In float64, which keeps the tails.
    generator = torch.Generator(device).manual_seed(secrets.randbits(63))
    return (sigma * torch.randn(shape, generator=generator, dtype=torch.float64, device=device)).float()


def _head_votes(head: LinearHead, inputs: Tensor, sigma: float, models: int) -> Tensor:
    """Noise on a linear head adds sigma |x| times a standard Gaussian to each score, independently.

    So an input's votes have the same distribution as those of whole noisy models, with no matrix product.
    """
    scores, norms = head.scores_and_norms(inputs)
    scaled = (scores - scores.amax(1, keepdim=True)) / (sigma * norms[:, None]).clamp(min=1e-100)
    block = BLOCK_SCORES[scores.device.type]
    votes = torch.zeros_like(scores)
    for noise in gaussian_noise((scores.shape[1], models), 1.0).to(scores).split(4096, dim=1):
        rows = max(1, block // noise.numel())
        for some, counts in zip(scaled.split(rows), votes.split(rows), strict=True):
            noisy = some[:, :, None] + noise
            # Much faster than argmax. In float64, the winner is tied less than once in 1e14 votes.
            counts += noisy.eq_(noisy.amax(1, keepdim=True)).sum(2)
    return votes.long()


def _network_votes(model: nn.Module, inputs: Tensor, sigma: float, models: int) -> Tensor:
    device = device_of(model)
    weights = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    pairs = max(1, BLOCK_INPUT_VALUES[device.type] // inputs[0].numel())  # of a model and an input
    batches = as_inputs(inputs.to(device)).split(pairs)
    together = max(1, min(pairs // len(inputs), BLOCK_WEIGHTS // sum(w.numel() for w in weights.values())))
    one = partial(functional_call, model)
    many = vmap(one, in_dims=(0, None))
    try:
        many({name: weight[None] for name, weight in weights.items()}, batches[0][:1])
    except RuntimeError:  # vmap cannot follow a forward pass that branches on values
        together = 1

    votes = torch.zeros(len(inputs), model(batches[0][:1]).shape[1], dtype=torch.int64, device=device)
    for done in range(0, models, together):
        count = min(together, models - done)
        noisy = {name: w + _noise((count, *w.shape), sigma, device) for name, w in weights.items()}
        first = {name: stack[0] for name, stack in noisy.items()}
        for batch, counts in zip(batches, votes.split(pairs), strict=True):
            scores = many(noisy, batch) if count > 1 else one(first, batch)[None]
            counts += one_hot(scores.argmax(2), votes.shape[1]).sum(0)
    return votes
