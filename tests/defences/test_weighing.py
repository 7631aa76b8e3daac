from hypothesis import given, settings
from hypothesis import strategies as st

from fedwitness.defences.weighing import weigh

MOST = 10**7
counts = st.integers(1, 30) | st.integers(1, MOST)
rounds = st.lists(counts, min_size=1, max_size=9).map(
    lambda claims: dict(zip("abcdefghi", claims, strict=False))
)


def test_known_rounds():
    def weights(*claims, **sizes):
        return list(weigh(dict(zip("abcde", claims, strict=False)), 2, sizes).values())

    assert weights(10, 20, 30) == [10, 20, 30]
    assert weights(MOST, 1) == [MOST, 1]
    assert weights(MOST, 200, 200) == [400, 200, 200]
    assert weights(MOST, MOST, 100, 100, 100) == [150, 150, 100, 100, 100]
    assert weights(9000, MOST, 100, a=9000, b=50) == [9000, 50, 100]
    assert weights(1, MOST, 100, a=300) == [300, 400, 100]


@settings(max_examples=300)
@given(rounds, st.integers(0, 4), st.dictionaries(st.sampled_from("abc"), counts))
def test_the_heaviest_few_hold_at_most_half_and_are_cut_no_further(claims, liars, sizes):
    weights, few = weigh(claims, liars, sizes), min(liars, (len(claims) - 1) // 2)

    def is_safe(weights):
        heaviest = sorted((w for client, w in weights.items() if client not in sizes), reverse=True)[:few]
        return 2 * sum(heaviest) <= sum(weights.values())

    cut = [client for client in claims if client not in sizes and weights[client] != claims[client]]
    assert is_safe(weights) and len(cut) <= max(0, 2 * few - 1)
    assert all(1 <= weights[client] < claims[client] for client in cut)
    assert not cut or not is_safe(weights | {client: weights[client] + 1 for client in cut})
