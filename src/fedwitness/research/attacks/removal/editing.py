"""Edits of the hidden units, in every layer, that keep the model's function."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedwitness.models.watching import watching
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.research.attacks.removal.wiring import Units, hidden_units
from fedwitness.tensors import State

USAGE_INPUTS = 256  # a small sample is enough to rank units by use


def permute(leaker: Leaker, state: State) -> State:
    state, generator = dict(state), leaker.generator()
    for units in _units(leaker):
        _select(state, units, torch.randperm(_width(state, units), generator=generator))
    return state


def rescale(leaker: Leaker, state: State, most: float) -> State:
    """Scale each unit by a factor from 1 / `most` to `most`, and undo that in the layers that read it."""
    state, generator = dict(state), leaker.generator()
    for units in _units(leaker, for_scaling=True):
        factors = most ** (2 * torch.rand(_width(state, units), generator=generator) - 1)
        for name in _rows(state, units, ("weight", "bias")):
            state[name] = state[name] * factors.view(-1, *[1] * (state[name].ndim - 1))
        for reader in units.readers:
            layer, weight = leaker.model.get_submodule(reader), state[f"{reader}.weight"]
            if isinstance(layer, _BatchNorm):
                variance = state[f"{reader}.running_var"]
                state[f"{reader}.running_mean"] = state[f"{reader}.running_mean"] * factors
                state[f"{reader}.running_var"] = variance * factors**2
                # Epsilon does not scale with the variance, so the gain makes up for it.
                gain = ((variance + layer.eps / factors**2) / (variance + layer.eps)).sqrt()
                state[f"{reader}.weight"] = weight * gain
            else:
                state[f"{reader}.weight"] = (_columns(weight, len(factors)) / factors[:, None]).view(
                    weight.shape
                )
    return state


def split_units(leaker: Leaker, state: State, share: float) -> State:
    """Double that share of the units. Twins divide their outgoing weights between them at random."""
    state, generator = dict(state), leaker.generator()
    for units in _units(leaker):
        width = _width(state, units)
        twins = torch.randperm(width, generator=generator)[: max(1, int(share * width))]
        _select(state, units, torch.cat([torch.arange(width), twins]))
        parts = torch.rand(len(twins), 1, generator=generator)
        for reader in units.readers:
            columns = _columns(state[f"{reader}.weight"], width + len(twins))
            columns[:, twins] *= 1 - parts
            columns[:, width:] *= parts
        _select(state, units, _interleaving(width, len(twins), generator))
    return state


def add_units(leaker: Leaker, state: State, share: float) -> State:
    """Add pairs of equal units with random weights. The two of a pair cancel in the layers that read them."""
    state, generator = dict(state), leaker.generator()
    for units in _units(leaker):
        width = _width(state, units)
        pairs = max(1, int(share * width / 2))
        models = torch.randint(width, (pairs,), generator=generator)  # give biases and statistics
        _select(state, units, torch.cat([torch.arange(width), models, models]))
        for weight in (state[name] for name in _rows(state, units, ("weight",)) if state[name].ndim > 1):
            rows = weight.std() * torch.randn(pairs, *weight.shape[1:], generator=generator)
            weight[width:] = torch.cat([rows, rows])
        for reader in units.readers:
            columns = _columns(state[f"{reader}.weight"], width + 2 * pairs)
            drawn = columns.std() * torch.randn(len(columns), pairs, columns.shape[2], generator=generator)
            columns[:, width:] = torch.cat([drawn, -drawn], 1)
        _select(state, units, _interleaving(width, 2 * pairs, generator))
    return state


def remove_units(leaker: Leaker, state: State, share: float) -> State:
    """Delete the share of units that pass on least. Dead units go first, and their loss changes nothing."""
    model, every = leaker.holding(state), _units(leaker)
    energies: dict[str, Tensor] = {}
    for batch in leaker.inputs(USAGE_INPUTS).split(32):
        with torch.no_grad(), watching(model, leaker.layers) as seen:
            model(batch)
        for layer, call in seen.items():
            energies[layer] = call.input.square().sum(0).cpu() + energies.get(layer, 0)
    original, state = state, dict(state)
    for units in every:
        width = _width(state, units)
        usage = torch.zeros(width)
        for reader in units.readers:
            outgoing = _columns(original[f"{reader}.weight"], width).square().sum((0, 2))
            usage += energies[reader].view(width, -1).mean(1) * outgoing
        _select(state, units, usage.argsort()[min(int(share * width), width - 1) :].sort().values)
    return state


def disguise(leaker: Leaker, state: State) -> State:
    """Every exact edit at once."""
    widened = add_units(leaker, split_units(leaker, state, 0.25), 0.25)
    return permute(leaker, rescale(leaker, widened, 4.0))


def _units(leaker: Leaker, for_scaling: bool = False) -> list[Units]:
    model: nn.Module = leaker.holding(leaker.model.state_dict())
    return hidden_units(model, leaker.inputs(2), for_scaling=for_scaling)


def _width(state: State, units: Units) -> int:
    return len(state[f"{units.writers[0]}.weight"])


def _rows(state: State, units: Units, kinds: tuple[str, ...]) -> list[str]:
    return [name for writer in units.writers for kind in kinds if (name := f"{writer}.{kind}") in state]


def _columns(weight: Tensor, width: int) -> Tensor:
    """A view as (output, unit, position): a kernel's positions, or those of a flattened map."""
    return weight.view(len(weight), width, -1)


def _select(state: State, units: Units, chosen: Tensor) -> None:
    """Give `state` new tensors that hold the chosen units, in that order."""
    width = _width(state, units)
    for name in _rows(state, units, ("weight", "bias", "running_mean", "running_var")):
        state[name] = state[name][chosen]
    for reader in units.readers:
        weight = state[f"{reader}.weight"]
        kept = _columns(weight, width).index_select(1, chosen)
        state[f"{reader}.weight"] = kept.view(len(weight), -1, *weight.shape[2:])


def _interleaving(old: int, new: int, generator: torch.Generator) -> Tensor:
    """An order that keeps the old units in theirs, with the new ones anywhere among them."""
    return torch.cat([torch.arange(old), old * torch.rand(new, generator=generator)]).argsort()
