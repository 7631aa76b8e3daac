"""Suspects that only a reading against several of the run's models can trace."""

from dataclasses import replace

import pytest
import torch
from federations import federate
from runs import small_settings

from fedwitness.evidence.reading import Evidence
from fedwitness.research.attacks.removal.catalogue import apply_attack
from fedwitness.theorem.threshold import views_of
from fedwitness.verification.statistics.scoring import view_scores
from fedwitness.verification.trace import Verifier
from fedwitness.verification.whitebox.blending import Blend
from fedwitness.verification.whitebox.reader import READERS, WeightReader
from fedwitness_benchmarks.washes import AFTER_CHEATING, Kit

ROUNDS = 12
LEAKED = ROUNDS - 1  # the model that the last round's copies are of


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    settings = small_settings(
        rounds=ROUNDS, model={"name": "mlp"}, clients={"count": 6}, data={"size": 14, "train_limit": 600}
    )
    return federate(settings, tmp_path_factory.mktemp("blending") / "run")


@pytest.fixture(scope="module")
def suspects(held):
    copies = [held.sent["client-0", number] for number in range(1, ROUNDS + 1)]
    kit = Kit(held.leaker(), held.globals[0], copies, steps=1)
    narrowed = AFTER_CHEATING.make(kit, 0.015)
    return {
        "mean": apply_attack("mean", kit.leaker, copies),
        "change": narrowed,
        "rescaled change": apply_attack("rescale", replace(kit.leaker, seed=1), [narrowed]),
    }


def blend_of(held, suspect):
    search = WeightReader(Evidence.open(held.run), None)
    located = search.locate(suspect, {})
    return search, located, Blend.fit(search.evidence, search.references, located.direct, located.ranked[0])


@pytest.mark.parametrize("wash", ["mean", "change", "rescaled change"])
def test_a_blend_finds_the_newest_copy_and_reads_it_best(held, suspects, wash):
    search, located, blend = blend_of(held, suspects[wash])
    assert LEAKED in blend.newest and located.ranked[0] != LEAKED
    own = search.evidence.copies.where(model=LEAKED, client="client-0")

    def best(readings):
        return max(view_scores(search.evidence.keys, own, each).max() for each in readings)

    plain = best(search.read(located, LEAKED, reader) for reader in READERS)
    assert best(blend.readings(LEAKED)) > 1.5 * plain
    assert Verifier(held.run).trace(suspects[wash]).accused == ["client-0"]


def test_innocent_codes_score_as_chance_in_a_blend(held, suspects):
    scores = []
    for suspect in (*suspects.values(), *held.globals[1:]):
        search, _, blend = blend_of(held, suspect)
        others = [c for c in search.evidence.copies.where(model=LEAKED) if c.client != "client-0"]
        scores += [view_scores(search.evidence.keys, others, r).flatten() for r in blend.readings(LEAKED)]
    scores = torch.cat(scores)
    assert len(scores) > 400 and scores.max() < 5.5 and scores.square().mean() < 1.5


def test_every_reading_is_paid_for(held, suspects):
    search, _, blend = blend_of(held, suspects["mean"])
    evidence, readings = search.evidence, len(READERS) + len(list(blend.readings(LEAKED)))
    assert search.tests == len(evidence.copies) * views_of(len(evidence.marked_layout.carriers)) * readings
