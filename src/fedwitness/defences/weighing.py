"""From the example counts that clients claim to the weights that they get."""

import statistics
from collections.abc import Mapping


def weigh(
    claims: Mapping[str, int], liars: int, sizes: Mapping[str, int], believed: int = 0, earlier: int = 0
) -> dict[str, int]:
    """Each client's weight. Its share of the round is that over the sum.

    A client in `sizes` weighs its declared size, whatever it claims. Any other weighs its claim, cut to a
    ceiling: the highest whole number at which the f heaviest undeclared clients hold at most half of the
    round, where f is `liars`, or the largest minority of the round if that is smaller. So at most 2f - 1
    claims are cut, and they are the largest. (Portnoy, Tirosh and Hendler, 2022, call this truncation.)

    Before that, unless `believed` is 0, a claim is cut to that many times the typical one: the round's lower
    median, or the `earlier` round's if that is more.
    """
    declared = {client: sizes[client] for client in claims if client in sizes}
    if believed and claims:
        most = believed * max(earlier, statistics.median_low({**claims, **declared}.values()))
        claims = {client: min(claim, most) for client, claim in claims.items()}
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
