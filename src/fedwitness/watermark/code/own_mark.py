"""The part of a client's update that lies along the mark of its own copy.

A client that writes its mark into its update puts the mark into later unmarked models, and so lowers the
score of its own leak. The server knows the mark, so it can find that part and take it out.

Chance is what an update of the same row norms would score against a mark that it never saw. Honest training
does see the mark, and undoes a little of it: weight decay shrinks it with the other weights. So an honest
share is small and negative, and taking it out costs one direction in a layer, or one in each row.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedwitness.tensors import State

BEYOND_CHANCE = 6.0  # standard deviations: two tests in a billion pass it by luck
WIDE_ROW = 16  # a narrower row would lose over a sixteenth of an honest update along with the mark
# Honest updates are not white, and with Adam their rows' mean squared score reaches 1.5 where chance gives 1.
UNEVENNESS = 2.0
POWER_STEPS = 2  # where the triggers' edit matters it dwarfs the code, and two steps find it
# Training only ever undoes a mark. With this much of the found energy on the other side, it was written.
WRITTEN_ENERGY = 0.1


@dataclass(frozen=True)
class OwnMark:
    """`share` is the norm of what was found over that of the code: an update of c times the mark gives c.

    It is 0 if nothing is beyond chance. It is negative if nearly all of it points against the mark, so
    opposite signs in different rows add up to a positive share, and do not cancel.
    """

    share: float
    cleaned: State  # the update without what was found


def find_own_mark(
    update: State, marks: Iterable[tuple[str, Tensor]], with_triggers: str | None = None
) -> OwnMark:
    """`marks` gives each coded weight's name, and the copy less the unmarked model there.

    `with_triggers` names the weight that also holds the triggers' edit. That has rank one and can dwarf the
    code, and would then hide an update that holds the code alone. So only the code is looked for.
    """
    cleaned, along, against, whole = dict(update), 0.0, 0.0, 0.0
    for name, mark in marks:
        rows, energies = _rows_and_energies(update[name])
        code = mark.flatten(1).to(rows.dtype)
        if name == with_triggers:
            edit, detector = _strongest_direction(code)
            code, responses = code.addr(edit, detector, alpha=-1), rows @ detector
            energies = (energies - responses.double().square()).clamp(min=0)
        sizes = torch.linalg.vector_norm(code, dim=1).double().square()
        products = torch.linalg.vecdot(rows, code).double()
        shares = _shares_beyond_chance(products, energies, sizes, width=rows.shape[1])
        if shares.any():
            rows = torch.addcmul(rows, shares[:, None].to(rows.dtype), code, value=-1)
            if name == with_triggers:  # as much of the edit as came along with the code
                pattern = normalize(shares * edit, dim=0, eps=1e-300).to(rows.dtype)
                rows.addr_(pattern * (pattern @ responses), detector, alpha=-1)
            cleaned[name] = rows.reshape(update[name].shape).to(update[name].dtype)
        along += float(shares.clamp(min=0).square() @ sizes)
        against += float(shares.clamp(max=0).square() @ sizes)
        whole += float(sizes.sum())
    share = math.sqrt((along + against) / whole) if whole else 0.0
    return OwnMark(share if along >= WRITTEN_ENERGY * (along + against) else -share, cleaned)


def _rows_and_energies(change: Tensor) -> tuple[Tensor, Tensor]:
    """In float64 where squares would overflow, or a huge update could pass for chance."""
    rows = change.flatten(1).to(torch.promote_types(change.dtype, torch.float32))
    norms = torch.linalg.vector_norm(rows, dim=1)
    if not norms.isfinite().all():
        rows = rows.double()
        norms = torch.linalg.vector_norm(rows, dim=1)
    return rows, norms.double().square()


def _strongest_direction(mark: Tensor) -> tuple[Tensor, Tensor]:
    """How much each row of the mark holds of its strongest direction, and that direction."""
    detector = normalize(mark[torch.linalg.vector_norm(mark, dim=1).argmax()], dim=0)
    for _ in range(POWER_STEPS):
        detector = normalize(normalize(mark @ detector, dim=0) @ mark, dim=0)
    return mark @ detector, detector


def _shares_beyond_chance(products: Tensor, energies: Tensor, sizes: Tensor, width: int) -> Tensor:
    """How many times its mark to take off each row. `energies` and `sizes` are the two's squared norms."""
    variances = energies * sizes / width
    shares = torch.zeros_like(products)
    if products.sum().square() > BEYOND_CHANCE**2 * variances.sum():
        shares += products.sum() / sizes.sum()
    if width < WIDE_ROW:
        return shares
    scores = torch.where(variances > 0, (products - shares * sizes).square() / variances, 0)
    # Laurent and Massart's bound on a chi-squared sum, at the same chance as one test.
    count, tail = int((variances > 0).sum()), BEYOND_CHANCE**2 / 2
    all_rows = scores.sum() > max(UNEVENNESS * count, count + 2 * math.sqrt(count * tail) + 2 * tail)
    return torch.where((all_rows | (scores > BEYOND_CHANCE**2)) & (sizes > 0), products / sizes, shares)
