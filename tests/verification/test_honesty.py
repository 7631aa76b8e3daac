"""The p-values are honest: innocent keys pass each threshold no more often than it says."""

import math

import pytest
import torch
from federations import federate
from runs import small_settings
from scipy.stats import binom
from torch import nn

from fedwitness.client.site import Site
from fedwitness.evidence.reading import Evidence
from fedwitness.verification.statistics.scoring import view_scores
from fedwitness.verification.trace import Verifier
from fedwitness.verification.whitebox.reader import READERS, WeightReader

THRESHOLDS = (0.5, 0.1, 1e-2, 1e-3, 1e-4, 1e-6)
SAMPLING_ERROR = 1e-7  # the chance that an honest count is taken for too high


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))


def federation(folder, clients, rounds, weight_decay):
    settings = small_settings(
        rounds=rounds,
        data={"size": 8, "train_limit": 480},
        clients={"count": clients},
        training={"weight_decay": weight_decay},
    )
    return federate(settings, folder / "run", network())


def innocent_scores(held, suspects, reader=READERS[0], guarded=True):
    """For each (suspect, copy) pair in which the copy went to someone else: its score, or each view's z."""
    evidence = Evidence.open(held.run)
    search, scores = WeightReader(evidence, None), []
    for owner, suspect in suspects:
        located = search.locate(suspect, {})
        for number in evidence.amplitudes:
            others = [copy for copy in evidence.copies.where(model=number) if copy.client != owner]
            reading = search.read(located, number, reader)
            if guarded:
                scores.append(
                    torch.tensor([[s.z] for s in search.exposure.score(others, reading, located.ranked[0])])
                )
            else:
                scores.append(view_scores(evidence.keys, others, reading))
    return torch.cat(scores)


def excesses(scores):
    """The (view, threshold) pairs that too many scores pass."""
    return [
        (view, threshold)
        for view, column in enumerate(scores.T)
        for threshold in THRESHOLDS
        if (column >= math.sqrt(-2 * math.log(threshold))).sum()
        > binom.isf(SAMPLING_ERROR, len(column), threshold)
    ]


def everything_held(held):
    copies = [(client, state) for kept in (held.sent, held.trained) for (client, _), state in kept.items()]
    return copies + [(None, state) for state in held.globals]


def test_ten_thousand_innocent_pairs(tmp_path):
    held = federation(tmp_path, clients=25, rounds=3, weight_decay=0)
    scores = innocent_scores(held, everything_held(held), guarded=False)
    assert len(scores) >= 10_000
    assert excesses(scores) == []
    assert excesses(scores + 1.5), "the check must notice scores that are too high"


@pytest.mark.parametrize("clients", [2, 3])
@pytest.mark.parametrize("weight_decay", [0, 0.02])
def test_tiny_federations_whose_updates_echo_their_codes(tmp_path, clients, weight_decay):
    held = federation(tmp_path, clients, rounds=4, weight_decay=weight_decay)
    for reader in READERS:
        assert excesses(innocent_scores(held, everything_held(held), reader)) == []


@pytest.mark.parametrize("noise", ["auto", "off"])
def test_a_client_cannot_frame_another_with_the_echo_of_its_code(tmp_path, noise):
    """Weight decay leaves minus a client's code in the next model, and a difference of copies flips that."""
    settings = small_settings(
        rounds=2,
        data={"size": 8, "train_limit": 480},
        clients={"count": 2},
        training={"weight_decay": 1.0},
        aggregation={"noise": noise},
    )
    held = federate(settings, tmp_path / "run", network())
    first, second = held.sent["client-0", 1], held.sent["client-0", 2]
    framing = {name: 2 * first[name] - second[name] for name in first}
    from_operator = {name: 2 * held.globals[0][name] - held.globals[1][name] for name in first}
    suspects = [("client-0", framing), (None, from_operator)]
    assert innocent_scores(held, suspects, guarded=False).max() > 7
    assert excesses(innocent_scores(held, suspects)) == []
    assert Verifier(held.run).trace(framing).accused in ([], ["client-0"])
    assert Verifier(held.run).trace(from_operator).accused == []


def test_a_code_that_its_client_spread_to_everyone_does_not_accuse_it(tmp_path):
    """The client's update is its own copy, so every later model holds a large share of that copy's code."""

    class Spreading(Site):
        def train(self, state, server_round):
            return {name: 2 * tensor for name, tensor in state.items()}

    settings = small_settings(rounds=3, data={"size": 8, "train_limit": 480}, clients={"count": 3})
    held = federate(settings, tmp_path / "run", network(), first_site=Spreading)
    verifier = Verifier(held.run)
    for number in (2, 3):
        assert verifier.trace(held.trained["client-1", number]).accused == ["client-1"]
    assert verifier.trace(held.globals[2]).accused == []
