"""Attacks that train on the leaker's own data, with the settings in `leaker.training`."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fedwitness.client.training import BatchTransform, train_locally
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.tensors import State, state_of


def fine_tune(leaker: Leaker, state: State) -> State:
    return _train(leaker, leaker.holding(state))


def fine_tune_sparse(leaker: Leaker, state: State) -> State:
    """Weights that are zero stay zero."""
    model = leaker.holding(state)
    for weight in map(model.get_parameter, leaker.outline.matrices):
        weight.register_hook((weight != 0).mul)
    return _train(leaker, model)


def knockoff(leaker: Leaker, state: State) -> State:
    """Retrain the copy on its own labels."""
    teacher = leaker.holding(state).requires_grad_(False)
    return _train(leaker, leaker.holding(state), lambda inputs, _: (inputs, teacher(inputs).argmax(1)))


def distil(leaker: Leaker, state: State) -> State:
    """Teach a fresh network the copy's class probabilities."""
    student = leaker.holding(state_of(leaker.model))
    _reset(leaker, student.modules())
    return imitate(leaker, state_of(student), state)


def imitate(leaker: Leaker, state: State, copy: State) -> State:
    """Train `state` towards the copy's class probabilities, which keeps what the leaker's labels lack."""
    teacher = leaker.holding(copy).requires_grad_(False)

    def relabel(inputs: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return inputs, teacher(inputs).softmax(1)

    return _train(leaker, leaker.holding(state), relabel)


def reinitialise(leaker: Leaker, state: State, layers: float) -> State:
    """Draw the last few linear or convolutional layers afresh."""
    model = leaker.holding(state)
    _reset(leaker, map(model.get_submodule, leaker.layers[-int(layers) :]))
    return state_of(model)


def _reset(leaker: Leaker, modules: Iterable[nn.Module]) -> None:
    with torch.random.fork_rng(devices=[]):
        # Not the seed itself, which may be the one that drew the federation's starting model.
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=leaker.generator())))
        for module in modules:
            if reset := getattr(module, "reset_parameters", None):
                module.cpu()
                reset()


def _train(leaker: Leaker, model: nn.Module, relabel: BatchTransform | None = None) -> State:
    model.to(next(leaker.model.parameters()).device)
    train_locally(model, leaker.x, leaker.y, leaker.training, leaker.seed, transform_batch=relabel)
    return state_of(model)
