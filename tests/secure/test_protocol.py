"""One secure sum: it is exact whoever drops out, and a site gives nothing that unmasks a single term."""

import random

import numpy as np
import pytest

from fedwitness.flower import _internals as flower
from fedwitness.secure.masks import CHUNK_BYTES, add_masks
from fedwitness.secure.messages import Refusal, Roll
from fedwitness.secure.protocol import Collector, Party


def shared(count, threshold):
    """That many parties, which have shared their secrets, and their collector."""
    parties = [Party.fresh() for _ in range(count)]
    collector = Collector(Roll(keys=[party.public for party in parties], threshold=threshold))
    for seat, party in enumerate(parties):
        collector.take_sealed(seat, party.share(collector.roll, 2))
    collector.begin_masking(range(count))
    return parties, collector


def masked(party, sealed, values):
    term = {"block": np.array(values, np.int32)}
    party.mask(sealed, term)
    return term


@pytest.mark.parametrize("seed", range(6))
def test_the_sum_is_exact_whoever_drops_out(seed):
    draw = random.Random(seed)
    count = draw.randint(3, 7)
    threshold = count // 2 + 1
    parties, collector = shared(count, threshold)
    masking = draw.sample(range(count), draw.randint(threshold, count))
    summed = draw.sample(masking, draw.randint(threshold, len(masking)))
    collector.begin_masking(masking)
    values = np.random.default_rng(seed).integers(-(2**28), 2**28, (count, CHUNK_BYTES // 4 + 3))
    for seat in summed:
        collector.add(seat, masked(parties[seat], collector.sealed_for(seat), values[seat]))
    for seat in draw.sample(summed, threshold):
        collector.take_shares(seat, parties[seat].reveal(summed))
    assert (collector.total()["block"] == values[summed].sum(0)).all()


def test_a_mask_depends_on_its_whole_seed_and_on_its_block():
    def mask(seed, name="a"):
        blocks = {name: np.zeros(1000, np.int32)}
        add_masks(blocks, [seed], [])
        return blocks[name]

    # Flower folds a seed's words by exclusive or, and so gives these two the same mask.
    one, other = bytes(32), bytes([1, 0, 0, 0] * 2) + bytes(24)
    assert (mask(one) == mask(one)).all()
    assert not (mask(one) == mask(other)).any() and not (mask(one) == mask(one, "b")).any()


@pytest.mark.parametrize("count", [3, 4, 5, 6])
def test_no_story_about_who_dropped_out_gets_both_secrets_of_a_site(count):
    threshold, victim = count // 2 + 1, 0
    for told_absent in range(count):
        parties, collector = shared(count, threshold)
        seeds = keys = 0
        for seat, party in enumerate(parties):
            masked(party, collector.sealed_for(seat), [1])
            stories = [range(count), range(1, count)]
            for story in reversed(stories) if 0 < seat <= told_absent else stories:  # it asks for both
                try:
                    share = party.reveal(story)[victim]
                except Refusal:
                    continue
                seeds, keys = (
                    seeds + (share == party.held[victim][0]),
                    keys + (share == party.held[victim][1]),
                )
        assert seeds + keys == count and min(seeds, keys) < threshold


def test_a_term_that_arrives_after_its_site_was_given_up_stays_masked():
    parties, collector = shared(4, 3)
    late = masked(parties[0], collector.sealed_for(0), [7] * 1000)
    revealed = []
    for seat in (1, 2, 3):
        masked(parties[seat], collector.sealed_for(seat), [0] * 1000)
        revealed.append(parties[seat].reveal({1, 2, 3})[0])
    key = flower.bytes_to_private_key(flower.combine_shares(revealed))
    peers = (flower.bytes_to_public_key(each.masking) for each in collector.roll.keys[1:])
    add_masks(late, [flower.generate_shared_key(key, peer) for peer in peers], [])
    assert not (late["block"] == 7).any()
    add_masks(late, [], [parties[0].seed])  # which no other party gave away
    assert (late["block"] == 7).all()


def test_a_site_refuses_sums_that_are_too_small_or_too_easy_to_unmask():
    def share(count, threshold, least, edit=list):
        parties = [Party.fresh() for _ in range(count)]
        parties[0].share(Roll(keys=edit(p.public for p in parties), threshold=threshold), least)

    share(4, 3, 3)
    for arguments, reason in [
        ((2, 2, 3), "at least 3 sites"),
        ((5, 3, 4), "at least 4 sites"),
        ((4, 2, 2), "minority"),
        ((4, 3, 3, lambda keys: list(keys)[1:]), "lack this site"),
        ((3, 3, 3, lambda keys: 2 * list(keys)[:2]), "repeat"),
    ]:
        with pytest.raises(Refusal, match=reason):
            share(*arguments)

    parties, collector = shared(5, 3)
    with pytest.raises(Refusal, match="2 of the 3"):
        masked(parties[0], {1: collector.sealed_for(0)[1]}, [1])
    masked(parties[1], collector.sealed_for(1), [1])
    with pytest.raises(Refusal, match="twice"):  # two terms under one mask would show their difference
        masked(parties[1], collector.sealed_for(1), [2])
    with pytest.raises(Refusal, match="2 of the 3"):
        parties[1].reveal({1, 2})
    with pytest.raises(Refusal, match="another's"):  # its own shares for seat 3, sent back as that seat's
        masked(parties[2], collector.sealed_for(2) | {3: collector.sealed_for(3)[2]}, [1])
