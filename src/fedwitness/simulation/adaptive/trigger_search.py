"""A3FL's trigger (Zhang et al., 2023): it works on the model, and on a model trained to ignore it."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.nn.utils import parameters_to_vector

from fedwitness.data import as_inputs
from fedwitness.data.backdoor_triggers import Patch, covered
from fedwitness.models.evaluation import dtype_of
from fedwitness.models.outputs import main_scores
from fedwitness.settings.attack import AttackSettings
from fedwitness.simulation.adaptive.examples import Examples

# These three are the authors' values.
UNLEARNED_WEIGHT = 0.01
UNLEARNING_LR, UNLEARNING_MOMENTUM = 0.01, 0.9
# The authors take thousands of smaller steps a round, and unlearn for five epochs after each epoch of them.
STEP = 0.02  # as a share of a value's range
STEPS_PER_UNLEARNING = 25
UNLEARNING_STEPS = 10


def loss_of(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """Give the model's cross-entropy on a batch."""
    return cross_entropy(main_scores(model(inputs.to(dtype_of(model)))), labels)


def search_trigger(model: nn.Module, patch: Patch, examples: Examples, attack: AttackSettings) -> Patch:
    """Improve `patch` by signed gradient steps. Pixels stay in [0, 1], features in the attackers' range."""
    values = patch.values.to(examples.x.device)
    if examples.x.ndim == 4:
        low, high = torch.zeros_like(values), torch.ones_like(values)
    else:
        low, high = as_inputs(covered(examples.x, attack.trigger_size)).aminmax(dim=0)
    for step in range(attack.trigger_steps):
        if step % STEPS_PER_UNLEARNING == 0:
            unlearned = _unlearned(model, Patch(values), examples)
            weight = UNLEARNED_WEIGHT * _similarity(model, unlearned)
        inputs, labels = examples.batch()
        values = values.detach().requires_grad_()
        stamped, targets = Patch(values)(inputs), torch.full_like(labels, attack.target)
        loss = loss_of(model, stamped, targets) + weight * loss_of(unlearned, stamped, targets)
        (gradient,) = torch.autograd.grad(loss, values)
        values = (values.detach() - STEP * (high - low) * gradient.nan_to_num().sign()).clamp(low, high)
    return Patch(values.cpu())


def _unlearned(model: nn.Module, patch: Patch, examples: Examples) -> nn.Module:
    """The worst that honest training could do to the trigger: learn the true labels of stamped inputs."""
    unlearned = copy.deepcopy(model)
    optimizer = torch.optim.SGD(unlearned.parameters(), UNLEARNING_LR, UNLEARNING_MOMENTUM)
    for _ in range(UNLEARNING_STEPS):
        inputs, labels = examples.batch()
        optimizer.zero_grad()
        loss_of(unlearned, patch(inputs), labels).backward()
        optimizer.step()
    return unlearned


@torch.no_grad()
def _similarity(model: nn.Module, other: nn.Module) -> Tensor:
    ours, theirs = (parameters_to_vector(each.parameters()) for each in (model, other))
    return cosine_similarity(ours, theirs, dim=0)
