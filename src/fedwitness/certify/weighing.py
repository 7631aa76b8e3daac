"""From the example counts that clients claim to the weights that they get."""

import math
from collections.abc import Collection, Mapping


def weigh(claims: Mapping[str, int], liars: int, sizes: Mapping[str, int]) -> dict[str, int]:
    """Each client's weight. Its share of the round is that over the sum.

    A client in `sizes` weighs its declared size, whatever it claims. Any other weighs its claim, cut to a
    ceiling: the highest whole number at which the f heaviest undeclared clients hold at most half of the
    round, where f is `liars`, or the largest minority of the round if that is smaller. So at most 2f - 1
    claims are cut, and they are the largest. (Portnoy, Tirosh and Hendler, 2022, call this truncation.)
    """
    declared = {client: sizes[client] for client in claims if client in sizes}
    ranked = sorted((claim for client, claim in claims.items() if client not in sizes), reverse=True)
    few, vouched = min(liars, (len(claims) - 1) // 2), sum(declared.values())

    def is_safe(ceiling: int) -> bool:
        cut = [min(claim, ceiling) for claim in ranked]
        return 2 * sum(cut[:few]) <= sum(cut) + vouched

    # The safe ceilings run from 1 without a gap, so bisection finds the highest.
    low, high = 1, max(ranked, default=1)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if is_safe(middle) else (low, middle - 1)
    return {client: declared.get(client, min(claim, low)) for client, claim in claims.items()}


def largest_share(
    claims: Mapping[str, int], clients: Collection[str], most: int, liars: int, sizes: Mapping[str, int]
) -> float:
    """A bound on the share that `clients` hold together under `weigh`, with any claims up to `most`."""
    free = [client for client in clients if client not in sizes]
    declared = sum(sizes[client] for client in clients if client in sizes)

    def weights(high: int, unit: int = 1) -> dict[str, int]:
        """When the first `high` of the free clients claim the most, and the other free ones the least."""
        told = dict.fromkeys(clients, 1) | dict.fromkeys(free[:high], most)
        scaled = (
            {name: unit * count for name, count in each.items()} for each in ({**claims, **told}, sizes)
        )
        return weigh(next(scaled), liars, next(scaled))

    # In units so fine that the ceiling is not rounded down, which a smaller claim could avoid.
    raised = weights(len(free), unit=math.lcm(*range(1, 2 * liars)))
    share = sum(raised[client] for client in free) / sum(raised.values())
    if declared:
        # A declared client gains when the others lose. The ceiling is lowest at some extreme of the claims.
        others = (set(claims) | set(clients)) - set(free)
        share += declared / min(sum(map(weights(high).__getitem__, others)) for high in range(len(free) + 1))
    return min(share, 1.0)
