"""What earlier versions stored and sent must keep its meaning."""

import torch

from fedwitness.evidence.entries import ENTRY
from fedwitness.privacy import ballots
from fedwitness.privacy.topagg import tally
from fedwitness.server.budget import facts_of

SPEND = (
    '{"index":9,"previous":"","time":"","kind":"spend","round":2,"noise_multiplier":5.0,"sampling_rate":0.5,'
    '"delta":0.00001,"epsilon":0.6,"epsilon_if_sampling_known":1.07}'
)


def test_a_stored_spend_entry_gives_the_documented_facts():
    assert facts_of(ENTRY.validate_json(SPEND)) == {
        "noise_multiplier": 5,
        "sampling_rate": 0.5,
        "delta": 1e-5,
        "epsilon": 0.6,
        "epsilon_if_sampling_known": 1.07,
    }


def test_a_ballot_is_read_from_the_high_bit_down():
    sent = {"topagg-chosen": [0b1000_0100, 0b0100_0000], "topagg-signs": [0b1010_0000]}
    votes = ballots.read({key: torch.tensor(value, dtype=torch.uint8) for key, value in sent.items()}, 10, 3)
    assert tally(votes, 10).tolist() == [1, 0, 0, 0, 0, -1, 0, 0, 0, 1]
