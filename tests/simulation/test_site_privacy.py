"""Simulated sites with budgets of their own."""

import pytest
from runs import small_settings

from fedwitness import simulate
from fedwitness.errors import InputError
from fedwitness.evidence.checking import check_everything
from fedwitness.evidence.reading import Evidence
from fedwitness.simulation.accounts import accounts_of

PRIVATE = {
    "site_privacy": {"epsilon": 2},
    "training": {"steps": 2},
    "model": {"name": "softmax"},
    "rounds": 2,
}


@pytest.mark.parametrize("clients", [{}, {"groups": 2}])
def test_each_site_spends_its_budget_and_a_resume_cannot_spend_it_again(tmp_path, clients):
    simulate(settings := small_settings(**PRIVATE, clients=clients), tmp_path)
    assert [files.read().share_spent for files in accounts_of(settings, tmp_path).values()] == [
        pytest.approx(1)
    ] * 4
    with pytest.raises(InputError, match="budget is spent"):
        simulate(settings.model_copy(update={"rounds": 3}), tmp_path, resume=True)


def test_a_site_that_is_drawn_more_often_than_it_expects_still_has_budget(tmp_path):
    simulate(small_settings(**PRIVATE | {"rounds": 6}, clients={"per_round": 1}), tmp_path)
    check_everything(run := Evidence.open(tmp_path))
    assert [len(each.contributions) for each in run.checkpoints[1:]] == [1] * 6


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"model": {"name": "digits-cnn"}}, "GroupNorm"), ({"clients": {"evaluate": True}}, "without noise")],
)
def test_what_would_break_the_guarantee_is_refused_before_the_run_starts(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        simulate(small_settings(**PRIVATE | changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
