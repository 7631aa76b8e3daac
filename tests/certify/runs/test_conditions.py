"""Nothing is called proved unless the ledger shows that its conditions held."""

import math
import shutil

import numpy as np
import pytest
import torch
from certify.runs.convex import convex_settings
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg

from fedwitness import WitnessStrategy
from fedwitness.certify.certification import certify_run
from fedwitness.certify.request import Sampling, Threat
from fedwitness.data import DEMO_DATA, load_dataset
from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.entries import Drop
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder
from fedwitness.models import build_model
from fedwitness.server.release import release
from fedwitness.simulation import run_federation
from fedwitness.simulation.simulate import simulate
from fedwitness.verification.trace import Verifier

QUICK = Sampling(samples=20)
FAINT = {"trigger": "faint", "poison_ratio": 0.05, "round": 2}
TEN = {"size": 10}  # the least that a trigger fits


def obstacles(run, kind, **threat):
    certificate = certify_run(run, Threat(**threat), QUICK, examples=5)[kind]
    assert certificate.proved == (not certificate.obstacles)
    if kind != "crfl":
        assert certificate.proved == bool(certificate.levels)
    return " ".join(certificate.obstacles)


def test_one_run_is_both_traceable_and_certified(tmp_path):
    settings = convex_settings(
        rounds=12,
        data={"size": 14, "train_limit": None, "test_limit": None},
        clients={"count": 10},
        training={"steps": 10, "lr": 0.03},
    )
    result = certify_run(simulate(settings, tmp_path / "run"))
    coupling, correct = result["coupling"], result["coupling"].correct(result.labels)
    assert coupling.proved
    assert coupling.certified_accuracy(result.labels) > 0.4
    assert np.nanmax(coupling.levels[0].tolerated[correct]) > 1
    copies = {name: release(tmp_path / "run", name, tmp_path / name) for name in result.runs[0].clients}
    verifier = Verifier(tmp_path / "run")
    assert all(verifier.trace(copy).accused == [name] for name, copy in copies.items())


def test_a_cnn_gets_no_convex_certificate(train):
    run = train(model={"name": "small-cnn"}, watermark={"enabled": False}, training={"lr": 1e-4})
    result = certify_run(run, sampling=QUICK, examples=5)
    assert [each.kind for each in result.certificates if each.proved] == ["clipped-update"]
    assert all("not convex" in result[kind].obstacles[0] for kind in ("crfl", "coupling"))
    assert result["clipped-update"].error == 0.001


def test_a_frozen_backbone_is_certified_with_its_marks(train):
    run = train(model={"name": "small-cnn", "freeze_backbone": True})
    coupling = certify_run(run, sampling=QUICK)["coupling"]
    assert coupling.proved
    assert "backbone's features" in coupling.covers


def test_crfl_is_never_proved_and_says_why(convex_run):
    assert "resample only the last" in obstacles(convex_run, "crfl")
    assert not obstacles(convex_run, "coupling")
    assert not obstacles(convex_run, "clipped-update")


@pytest.mark.parametrize(
    ("changes", "cause", "clipped_cause"),
    [
        ({"training": {"momentum": 0.5}}, "plain SGD", ""),
        ({"training": {"optimizer": "adam", "lr": 0.001}}, "plain SGD", ""),
        ({"training": {"lr": 0.2}}, "training.lr must be below", ""),
        ({"training": {"proximal_mu": 30}}, "training.lr must be below", ""),
        ({"aggregation": {"update_clip": 0.01}}, "was clipped after the attack", ""),
        ({"aggregation": {"update_clip": "off"}}, "", "not clipped"),
        ({"aggregation": {"rule": "rfa"}}, '"rfa"', '"rfa"'),
        ({"aggregation": {"rule": "median"}}, '"median"', '"median"'),
        ({"watermark": {"common_mark": True}}, "common_mark", "common_mark"),
        ({"attack": FAINT | {"round": 1}, "data": TEN}, "", "before the last round"),
        ({"attack": FAINT | {"round": 1, "shots": "multi"}, "data": TEN}, "more than one round", "before"),
        ({"attack": FAINT | {"lr": 1.0}, "data": TEN}, "its own settings", ""),
        ({"attack": FAINT, "data": TEN, "clients": {"count": 3, "per_round": 2}}, "the round's draw", ""),
    ],
)
def test_what_voids_which_proof(train, changes, cause, clipped_cause):
    run = train(**changes | {"training": {"lr": 0.03} | changes.get("training", {})})
    for kind, expected in (("coupling", cause), ("clipped-update", clipped_cause)):
        found = obstacles(run, kind)
        assert expected in found if expected else not found


@pytest.mark.parametrize("smaller", [{"radius": 0.05}, {"scale": 1}, {"label_flips": False}, {"round": 1}])
def test_a_threat_smaller_than_the_recorded_attack_is_not_proved(train, smaller):
    run = train(attack=FAINT | {"scale": 2}, data=TEN, training={"lr": 0.03})
    assert "records an attack beyond this threat" in obstacles(run, "coupling", **smaller)


def test_an_attack_on_record_never_makes_a_threat_cheaper(train):
    same = {"data": TEN, "training": {"lr": 0.03}, "aggregation": {"update_clip": "off"}}
    clean, attacked = (
        certify_run(run, Threat(scale=100, round=2), QUICK)["coupling"]
        for run in (train(**same), train(**same, attack=FAINT))
    )
    assert "scaled by 1 to 100" in attacked.covers
    assert attacked.facts["shift"] > 0.9 * clean.facts["shift"]  # the marks differ, and so the norms


def test_any_one_round_is_the_recorded_round(train):
    result = certify_run(train(data=TEN, attack=FAINT), Threat(round=None), QUICK)
    assert "in round 2" in result["coupling"].covers


def test_the_order_of_suspects_does_not_change_how_many_are_tolerated(train):
    run = train(data={"partition": "dirichlet"}, aggregation={"weights": "examples"})
    first, second = (
        certify_run(run, Threat(suspects=names, round=2, label_flips=False), QUICK)["coupling"]
        .levels[2]
        .tolerated
        for names in (("client-0", "client-1"), ("client-1", "client-0"))
    )
    assert (first == 1).any()
    assert np.array_equal(first, second, equal_nan=True)


def test_unclipped_buffers_void_the_clipped_update_proof(train, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def make(): return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64, affine=False), nn.Linear(64, 10))"
    )
    run = train(model={"name": None, "factory": "net:make", "folder": tmp_path})
    assert "running_mean" in obstacles(run, "clipped-update")
    assert "inputs change in training" in obstacles(run, "coupling")
    with pytest.raises(InputError, match="--trust-model-code"):
        certify_run(run, public_keys=[run / paths.PUBLIC_KEY])


def test_clients_that_state_their_weights_are_taken_to_claim_the_most(train):
    sizes = {f"client-{index}": 200 for index in range(3)}
    runs = [
        train(aggregation=aggregation)
        for aggregation in ({}, {"weights": "examples"}, {"weights": "examples", "sizes": sizes})
    ]
    fixed, claimed, declared = (certify_run(run, sampling=QUICK)["clipped-update"] for run in runs)
    # A claim can rise to 250 beside two of 200, where an equal weight is a third.
    assert claimed.facts["shift"] == pytest.approx(3 * 250 / 650 * fixed.facts["shift"], rel=0.05)
    assert declared.facts["shift"] == pytest.approx(fixed.facts["shift"], rel=0.05)
    assert "up to 250 examples" in " ".join(claimed.assumptions)


def test_a_dropped_reply_or_an_edit_voids_the_proof_from_that_round_on(convex_run, tmp_path):
    run = shutil.copytree(convex_run, tmp_path / "run")
    with Recorder(run) as recorder:
        recorder.record(Drop(client="client-1", round=2, stage="train", reason="no reply arrived"))
    assert "dropped in round 2" in obstacles(run, "coupling", round=2)
    assert not obstacles(run, "coupling", round=3)
    with Recorder(run) as recorder:
        recorder.commit(recorder.weights(1), round=4, rule="external")
    assert all("outside a round" in obstacles(run, kind, round=4) for kind in ("coupling", "clipped-update"))


def test_a_noised_last_round_is_not_crfl(tmp_path):
    def stop(checkpoint):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate(convex_settings(), tmp_path / "run", on_round=stop)
    assert "every round but the last" in obstacles(tmp_path / "run", "crfl")


@pytest.mark.parametrize("table", [False, True])
def test_data_that_was_swapped_afterwards_is_not_believed(train, tmp_path, table):
    random, file = np.random.default_rng(0), tmp_path / "data.npz"
    x, y = random.random((90, 64) if table else (90, 8, 8), np.float32) / 2, np.arange(90) % 5
    np.savez(file, x=x, y=y)
    run = train(data={"name": None, "path": file, "size": None})
    assert certify_run(run, sampling=QUICK)["coupling"].facts["feature_norm"] < 4
    np.savez(file, x=x / 10, y=y)
    coupling = certify_run(run, sampling=QUICK)["coupling"]
    if table:
        assert "no known bound" in coupling.obstacles[0]
    else:
        assert coupling.facts["feature_norm"] == math.sqrt(65)
    with pytest.raises(InputError, match="other training data"):
        simulate(Evidence.open(run).settings, run, resume=True)


def test_a_changed_model_is_refused(convex_run, tmp_path):
    run = shutil.copytree(convex_run, tmp_path / "run")
    shutil.copy(run / paths.model_file(1), run / paths.model_file(4))
    with pytest.raises(EvidenceError):
        certify_run(run)


def test_crfl_takes_its_terms_from_the_ledger(train):
    aggregation = {"noise": 0.01, "model_clip": 2, "model_clip_slope": 0.5}
    threat = Threat(round=2, attackers=2, scale=3, poison_ratio=0.1, radius=0.01)
    run = train(rounds=3, aggregation=aggregation)
    crfl = certify_run(run, threat, Sampling(sigma=1e-9, bound="hoeffding"))["crfl"]
    margin, effect = math.sqrt(math.log(1000) / 2000), 1 / 3 * 3 * 8 * 0.06 * 0.1
    budget = -math.log(1 - (math.sqrt(1 - margin) - math.sqrt(margin)) ** 2)
    radius = math.sqrt(budget * 0.01**2 / (2 * 2 * 17 * 2 * effect**2))
    feature, sample, agent = (np.nanmax(level.tolerated) for level in crfl.levels)
    assert feature == pytest.approx(radius, rel=1e-9)
    assert sample == pytest.approx(math.floor(0.1 * radius / 0.01 * 1000) / 1000)
    assert agent == int(2 * radius / 0.01) == 3


def test_rfa_gets_crfls_radius_from_the_attackers_observed_share(train):
    changes = {"attack": FAINT | {"scale": 50}, "data": TEN, "clients": {"count": 5}}
    mean, median = (
        certify_run(train(**changes, aggregation={"rule": rule}), sampling=QUICK)["crfl"]
        for rule in ("fedavg", "rfa")
    )
    assert np.nanmax(median.levels[0].tolerated) > 3 * np.nanmax(mean.levels[0].tolerated)
    assert '"rfa"' in " ".join(median.obstacles)


@pytest.mark.parametrize("kind", ["crfl", "coupling"])
def test_the_three_levels_agree_and_a_larger_threat_certifies_less(convex_run, kind):
    sampling, counts = Sampling(sigma=1e-9, samples=100), []
    for threat in ({}, {"attackers": 2}, {"attackers": 2, "scale": 1.2}):
        radius = 1e-9 if kind == "crfl" else 0.1
        asked = Threat(round=4, radius=radius * 20, poison_ratio=0.02, label_flips=False, **threat)
        certificate = certify_run(convex_run, asked, sampling)[kind]
        verdicts = [level.tolerated >= level.asked for level in certificate.levels]
        assert all((each == verdicts[0]).all() for each in verdicts)
        counts.append(np.nansum(certificate.levels[0].tolerated))
    assert counts[0] > counts[1] > counts[2]


def test_labelled_tensors_serve_as_test_data(convex_run):
    data = load_dataset(convex_settings().data)
    assert len(certify_run(convex_run, data=(data.x_test[:7], data.y_test[:7])).labels) == 7
    assert certify_run(convex_run, data=DEMO_DATA, examples=9).available > 400
    with pytest.raises(InputError, match="shape"):
        certify_run(convex_run, data=(torch.zeros(2, 3), torch.zeros(2)))


def test_a_wrapped_strategy_is_not_believed_about_its_clients(tmp_path):
    settings, run = convex_settings(), tmp_path / "run"
    data = load_dataset(settings.data)
    model = build_model(settings.model, data.input_shape, data.classes)
    claimed = {"training": {"momentum": 0}, "watermark": {"input_range": [-1, 1]}}

    def serve(grid, names):
        strategy = WitnessStrategy(
            FedAvg(fraction_evaluate=0), model, data.input_shape, run, settings=claimed, classifier=True
        )
        strategy.start(grid, ArrayRecord(model.state_dict()), 1)

    run_federation(settings, serve, dataset=data)
    with pytest.raises(InputError, match="--data"):
        certify_run(run, model=model)
    result = certify_run(run, sampling=QUICK, data=(data.x_test, data.y_test), model=model)
    assert "ran their own code" in result["coupling"].obstacles[0]
    model.load_state_dict(result.runs[0].weights(1))
    assert result["clipped-update"].predictions.tolist() == model(data.x_test / 127.5 - 1).argmax(1).tolist()
