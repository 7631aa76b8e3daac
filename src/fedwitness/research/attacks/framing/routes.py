"""The ways from a victim's update to a guess at its code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm

from fedwitness.errors import InputError
from fedwitness.models.watching import watching
from fedwitness.research.attacks.framing.rehearsal import Rehearsal
from fedwitness.tensors import State, trainable_names
from fedwitness.watermark.code.calibration import rms
from fedwitness.watermark.layout import weight_name

ORDERS = 4  # rehearsals to average, each in another batch order
FITTING_STEPS = 6  # more gave no better guess
QUIET_FLOOR = 0.03  # of the marks' spread: no direction is trusted to be quieter, since it is estimated
STATISTIC_EXAMPLES = 512
RELATIVE_CODE = 0.3  # the size that an attacker expects of a code, beside its layer's weights

Guess = dict[str, Tensor]  # for some weights, by their names in the state_dict, a matrix with as many rows


@dataclass(frozen=True)
class Knowledge:
    """What hostile clients have pieced together about one round."""

    rehearsal: Rehearsal
    before: State  # the unmarked model behind the victim's copy, as nearly as they know it
    update: State  # the victim's update, likewise
    marks: list[State]  # differences between their own later copies, which show where marks are faint

    @cached_property
    def surprise(self) -> State:
        """The part of the victim's update that an unmarked model does not explain."""
        rehearsed = [self.rehearsal.update(self.before, order) for order in range(ORDERS)]
        return {
            n: self.update[n] - torch.stack([each[n] for each in rehearsed]).mean(0) for n in rehearsed[0]
        }

    @cached_property
    def matrices(self) -> list[str]:
        """The names of the trained weights that may hold a code."""
        return [name for name in trainable_names(self.rehearsal.leaker.model) if self.before[name].ndim > 1]

    def sharpening(self, name: str) -> Callable[[Tensor], Tensor]:
        """A map of the weight's rows that favours the directions in which their own marks hide the least."""
        if not self.marks:
            return lambda rows: rows
        samples = torch.cat([each[name].flatten(1) for each in self.marks])
        # Too few rows to span the inputs would make every direction that they miss look quiet.
        if len(samples) < 2 * samples.shape[1]:
            return lambda rows: rows
        _, sizes, basis = torch.linalg.svd(samples, full_matrices=False)
        gains = 1 / (sizes / sizes.median().clamp(min=1e-30) + QUIET_FLOOR)
        return lambda rows: (rows @ basis.T) * gains


def by_drift(known: Knowledge) -> Guess:
    """Guess from the model's drift, which holds the code of any part of a copy that was sent back."""
    return {name: known.update[name].flatten(1) for name in known.matrices}


def by_decay(known: Knowledge) -> Guess:
    """Guess from weight decay, which takes a share of the code off each weight. Adam magnifies that."""
    return {name: -known.surprise[name].flatten(1) for name in known.matrices}


def by_backpropagation(known: Knowledge) -> Guess:
    """Guess a layer's weights by regression, from the update of the linear layer before it."""
    model, guess = known.rehearsal.leaker.model, {}
    trained = [layer for layer in known.rehearsal.leaker.layers if weight_name(layer) in known.matrices]
    for earlier, later in pairwise(trained):
        first, second = model.get_submodule(earlier), model.get_submodule(later)
        if not (isinstance(first, nn.Linear) and isinstance(second, nn.Linear)):
            continue
        if first.out_features != second.in_features:
            continue
        sums = [known.rehearsal.correlation(known.before, earlier, later, n)[1] for n in range(ORDERS)]
        sharpen = known.sharpening(weight_name(earlier))
        left, sizes, right = _svd(sharpen(torch.stack(sums).mean(0)))
        seen = -sharpen(known.surprise[weight_name(earlier)]) @ right.T
        # Units that the later layer leans on carry its weights' own error, which drowns the code.
        seen = seen / torch.maximum(seen.norm(dim=1), seen.norm(dim=1).median())[:, None].clamp(min=1e-30)
        # Graded by how well each direction is seen, so that cutting the rank keeps the best.
        graded = left * (sizes / sizes[0].clamp(min=1e-30)) ** 0.25
        guess[weight_name(later)] = graded @ _unit_columns(seen).T
    return guess


def by_differentiation(known: Knowledge) -> Guess:
    """Fit a code that makes a rehearsal of the victim's training give the victim's update."""
    codes = {name: torch.zeros_like(known.before[name], requires_grad=True) for name in known.matrices}
    sizes = {name: _expected_size(known, name) for name in codes}
    plain = known.rehearsal.update(known.before)
    weigh = {name: _weighing(known, name) for name in codes}
    optimiser = torch.optim.LBFGS([*codes.values()], max_iter=FITTING_STEPS, line_search_fn="strong_wolfe")
    first_slopes: Guess = {}

    def misfit() -> Tensor:
        optimiser.zero_grad()
        marked = {name: known.before[name] + sizes[name] * code for name, code in codes.items()}
        update = known.rehearsal.update(known.before | marked)
        errors = [weigh[name](update[name] - plain[name] - known.surprise[name]) for name in codes]
        total = torch.stack([each.square().sum() for each in (*errors, *codes.values())]).sum()
        total.backward()
        for name, code in codes.items():
            assert code.grad is not None
            first_slopes.setdefault(name, code.grad.nan_to_num_(0, 0, 0).clamp_(-1e12, 1e12).clone())
        return total.nan_to_num(1e30, 1e30)

    optimiser.step(misfit)
    # On a steered model, training can be too erratic for any step to lower the misfit.
    moved = all(code.isfinite().all() for code in codes.values()) and any(map(Tensor.any, codes.values()))
    return {
        name: (code.detach() if moved else -first_slopes[name]).flatten(1) for name, code in codes.items()
    }


def by_statistics(known: Knowledge) -> Guess:
    """Guess from BatchNorm's running means, which show what the marked layer before them gave."""
    rehearsal = known.rehearsal
    model = rehearsal.model()
    norms = {n: m for n, m in model.named_modules() if isinstance(m, _BatchNorm) and m.track_running_stats}
    if not norms:
        return {}
    weights = {name: known.before[name].clone().requires_grad_() for name in known.matrices}
    state = {name: tensor.clone() for name, tensor in known.before.items()} | weights
    with watching(model, list(norms)) as seen:
        functional_call(model, state, rehearsal.leaker.inputs(STATISTIC_EXAMPLES))
    agreement = []
    for name, call in seen.items():
        key, values = f"{name}.running_mean", call.input.transpose(0, 1).flatten(1)
        reached = 1 - (1 - (norms[name].momentum or 0.0)) ** rehearsal.steps
        shift = known.before[key] + known.update[key] / max(reached, 1e-6) - values.detach().mean(1)
        agreement.append((shift * values.mean(1) / (values.detach().var(1) + 1e-12)).sum())
    slopes = torch.autograd.grad(torch.stack(agreement).sum(), [*weights.values()], materialize_grads=True)
    return {name: slope.flatten(1) for name, slope in zip(weights, slopes, strict=True)}


ROUTES: dict[str, Callable[[Knowledge], Guess]] = {
    "backpropagation": by_backpropagation,
    "differentiation": by_differentiation,
    "decay": by_decay,
    "statistics": by_statistics,
    "drift": by_drift,
}


def routes_named(names: Sequence[str]) -> list[str]:
    """The routes with these names, or all if there are none."""
    if unknown := [name for name in names if name not in ROUTES]:
        raise InputError(f"No route is named {', '.join(unknown)}. Choose from: {', '.join(ROUTES)}.")
    return list(dict.fromkeys(names or ROUTES))


def _expected_size(known: Knowledge, name: str) -> float:
    """The likely size of a code's values. Where weights are zero, the attackers' own marks show it."""
    shown = (rms(each[name]) for each in known.marks)
    return RELATIVE_CODE * rms(known.before[name]) or next(shown, 0.0)


def _weighing(known: Knowledge, name: str) -> Callable[[Tensor], Tensor]:
    """Scales errors in the layer's update to about 1, so that the few large ones do not rule the fit."""
    sharpen = known.sharpening(name)
    surprise = sharpen(known.surprise[name].flatten(1))
    left, sizes, _ = _svd(surprise)
    scales = max(surprise.shape) ** 0.5 / torch.maximum(sizes, sizes.median()).clamp(min=1e-12)
    return lambda error: (left * scales).T @ sharpen(error.flatten(1))


def _svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return tuple(torch.linalg.svd(matrix.nan_to_num(0, 0, 0), full_matrices=False))


def _unit_columns(matrix: Tensor) -> Tensor:
    return nn.functional.normalize(matrix, dim=0, eps=1e-30)
