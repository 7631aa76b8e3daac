"""A user's own attack and trigger."""

import json

import pytest
import torch
from runs import SMALL

import fedwitness
from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.settings import parse_settings

ATTACKS = """
import torch

def centralised(round):
    return round.train(round.backdoor)

def cancel(round):
    return -round.honest.sum(0) / len(round.attackers)

def counting(round, size=1.0):
    round.state["strikes"] = round.state.get("strikes", 0) + 1
    model = round.model()
    next(model.parameters()).data.view(-1)[0] += size * round.state["strikes"]
    assert [len(y) for x, y in round.data] == [30] * len(round.attackers)
    return round.update_of(model)

def mean(round):
    return round.updates.mean(0)

def corner(inputs):
    inputs[..., :3, :3] = 1
    return inputs

def not_finite(round):
    return round.train() / 0

def wrong(round):
    return torch.zeros(3)

def fails(round):
    raise ValueError("no plan")
"""
EXACT = {
    "model": {"name": "softmax"},
    "watermark": {"enabled": False},
    "aggregation": {"noise": "off", "update_clip": "off"},
}


@pytest.fixture
def simulate(tmp_path):
    (tmp_path / "mine.py").write_text(ATTACKS)

    def simulate(attack, name="run", **tables):
        data = SMALL["data"] | {"train_limit": 120, "test_limit": 40}
        attack = {"clients": [1, 2], "shots": "multi"} | attack
        settings = parse_settings(SMALL | EXACT | {"data": data, "attack": attack} | tables, tmp_path)
        return Evidence.open(fedwitness.simulate(settings, tmp_path / name, resume=True))

    return simulate


def success(run):
    return [each.facts.get("attack_success") for each in run.checkpoints[1:]]


def test_the_built_in_attack_written_again_gives_its_model_and_success(simulate):
    options = {"trigger": "bars", "scale": 3, "epochs": 2}
    theirs, ours = simulate(options, "theirs"), simulate(options | {"kind": "mine:centralised"})
    torch.testing.assert_close(ours.weights(3), theirs.weights(3))  # their sums differ in order
    assert success(ours) == success(theirs) and success(ours)[-1] > 0.5


def test_an_own_trigger_is_planted_and_measured(simulate):
    planted, idle = (simulate({"trigger": "mine:corner", "poison_ratio": r}, str(r)) for r in (0.5, 0))
    assert success(idle)[-1] < 0.3 < 0.8 < success(planted)[-1]


def test_attackers_see_the_honest_updates_of_clients_on_ray(simulate):
    own = {"aggregation": EXACT["aggregation"] | {"rule": "mine:mean"}}
    run = simulate({"kind": "mine:cancel"}, rounds=1, simulation={"backend": "ray", "workers": 1}, **own)
    assert len(run.latest.contributions) == 4 and success(run) == [None]
    torch.testing.assert_close(run.weights(1), run.weights(0))


def test_its_state_and_code_are_kept_over_a_resume(simulate, tmp_path):
    attack = {"kind": "mine:counting", "options": {"size": 0.5}}
    simulate(attack, rounds=1)
    whole = simulate(attack, rounds=3)
    norms = [
        part.norm for each in whole.checkpoints for part in each.contributions if part.client == "client-1"
    ]
    assert norms == pytest.approx([0.5, 1, 1.5])
    (tmp_path / "mine.py").write_text(ATTACKS + "x = 1")
    with pytest.raises(InputError, match=r"started with another attack/mine\.py"):
        simulate(attack, rounds=4)


@pytest.mark.parametrize(
    ("attack", "unbounded"),
    [
        ({}, set()),
        ({"kind": "mine:counting"}, {1, 2}),
        ({"kind": "mine:cancel"}, {0, 1, 2, 3}),
        ({"stay_within": "spread", "steps": 1}, {0, 1, 2, 3}),
    ],
)
def test_no_theorem_covers_a_copy_that_attackers_could_pass_on(simulate, attack, unbounded):
    run = simulate(attack, rounds=1, watermark={}, aggregation={})
    (disclosure,) = (each for each in run.entries if each.kind == "disclosure")
    assert {name for name, mu in disclosure.mu.items() if mu > 1e6} == {f"client-{n}" for n in unbounded}


def test_no_certificate_vouches_for_it(simulate):
    run = simulate({"kind": "mine:counting"}, rounds=1, aggregation={"update_clip": 1.0})
    found = fedwitness.certify_run(run.folder, sampling=fedwitness.Sampling(samples=10), examples=2)
    assert all("mine:counting ran inside the server" in each.obstacles[0] for each in found.certificates)


def test_updates_that_are_not_finite_are_dropped_as_a_real_attackers_are(simulate):
    run = simulate({"kind": "mine:not_finite"}, rounds=1)
    assert [part.client for part in run.latest.contributions] == ["client-0", "client-3"]


@pytest.mark.parametrize(
    ("attack", "tables", "cause"),
    [
        ({"kind": "mine:wrong"}, {}, r"mine:wrong returned .* shape \(3,\) .* \(2, 1450\) or \(1450,\)"),
        ({"kind": "mine:fails"}, {}, r"attack.kind mine:fails failed: ValueError: no plan \(mine.py, line"),
        ({"kind": "mine:centralised"}, {}, "needs attack.trigger"),
        ({"trigger": "mine:wrong"}, {}, "attack.trigger mine:wrong returned"),
        ({"trigger": "none"}, {}, "needs a trigger"),
        ({"kind": "mine:cancel"}, {"aggregation": {"rule": "topagg"}}, "send ballots"),
        ({"kind": "mine:cancel", "stay_within": "clip"}, {}, "in place of your own kind"),
        ({"kind": "mine:cancel"}, {"privacy": {"epsilon": 8}, "aggregation": {}}, "an attack of your own"),
        ({"kind": "mine:cancel"}, {"aggregation": {"secure": True}}, r"\[attack\]'s clients"),
    ],
)
def test_a_mistake_is_named(simulate, attack, tables, cause):
    with pytest.raises(InputError, match=cause):
        simulate(attack, **tables)


def test_the_success_shows_in_every_output(cli, tmp_path, shared_run):
    (tmp_path / "run.toml").write_text('data.name = "fashion-mnist-sample"\nmodel.name = "softmax"\n[attack]')
    changes = (
        "rounds=1",
        "data.train_limit=160",
        "clients.count=2",
        "simulation.backend=inline",
        "attack.scale=3",
    )
    options = [word for each in changes for word in ("--set", each)]
    trained = cli("simulate", tmp_path / "run.toml", "--out", tmp_path / "run", *options)
    (share,) = success(Evidence.open(tmp_path / "run"))
    (tmp_path / "run/metrics.jsonl").unlink()  # a resume rebuilds what a crash lost
    assert cli("simulate", tmp_path / "run.toml", "--out", tmp_path / "run", "--resume", *options).code == 0
    report = "report", tmp_path / "run", shared_run, "--out", tmp_path / "page.html"
    assert f"attack success {share:.1%}" in trained.err
    assert [each["attack_success"] for each in json.loads(cli(*report, "--json").out)["runs"]] == [
        share,
        None,
    ]
    for text in (cli(*report).out, (tmp_path / "page.html").read_text(encoding="utf-8").lower()):
        assert f"{share:.1%}" in text.partition("attack success")[2]
