"""From a guess at a code to a suspect that shows the verifier as much of it as possible."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.research.attacks.framing.arithmetic import averaged, minus
from fedwitness.research.attacks.framing.rehearsal import Rehearsal
from fedwitness.research.attacks.framing.routes import ROUTES, Guess, Knowledge, routes_named
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.tensors import State

FILE_STRENGTH = 0.5  # as strong as a real mark can be
CLASS_RANK = 9  # the directions that ten classes give
NEGLIGIBLE = 1e-4  # of the largest singular value: below it, a direction is rounding error


def flattened(guess: Guess, rank: int | None) -> Guess:
    """The guess's `rank` strongest directions, made equal: the verifier damps any that stand out."""
    return {name: _flat(matrix, rank) for name, matrix in guess.items() if matrix.nan_to_num(0, 0, 0).any()}


def forge(base: State, guess: Guess, strength: float) -> State:
    """`base`, with each guess added at `strength` times the size of its layer's weights."""
    forged = dict(base)
    for name, matrix in guess.items():
        size = base[name].norm() or 1.0  # a fresh adapter is all zeros
        forged[name] = base[name] + (strength * size / matrix.norm() * matrix).view_as(base[name])
    return forged


def forge_from_copies(
    leaker: Leaker, copies: Sequence[State], routes: Sequence[str], strength: float | None
) -> State:
    """One client's forgery of the others' codes, from its own copies of consecutive rounds."""
    if len(copies) < 2:
        raise InputError("frame needs a client's copies of two or more rounds in a row, oldest first.")
    if strength is not None and not 0 < strength < math.inf:
        raise InputError(f"--strength must be a positive number, not {strength}.")
    shapes = {name: tensor.shape for name, tensor in leaker.model.state_dict().items()}
    if any(copy[name].shape != shape for copy in copies for name, shape in shapes.items()):
        raise InputError("frame needs the copies as they were sent, with the model's own widths.")
    before, *later = (leaker.holding(copy).state_dict() for copy in copies)
    marks = [minus(copy, later[0]) for copy in later[1:]]
    known = Knowledge(Rehearsal(leaker, len(leaker.y)), before, minus(averaged(later), before), marks)
    guess: Guess = {}
    for route in reversed(routes_named(routes)):  # for each weight, the first route that reaches it
        guess |= flattened(ROUTES[route](known), CLASS_RANK)
    if not guess:
        raise InputError("These routes give no guess at a code from these copies.")
    return {name: tensor.cpu() for name, tensor in forge(before, guess, strength or FILE_STRENGTH).items()}


def _flat(matrix: Tensor, rank: int | None) -> Tensor:
    left, sizes, right = torch.linalg.svd(matrix.nan_to_num(0, 0, 0).double(), full_matrices=False)
    kept = min(rank or len(sizes), int((sizes > NEGLIGIBLE * sizes[0]).sum()))
    return (left[:, :kept] @ right[:kept]).to(matrix)
