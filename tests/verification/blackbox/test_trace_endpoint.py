import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch
from inference_server import serving
from runs import small_settings

from fedwitness import InputError, Verifier, release, simulate, trace_endpoint
from fedwitness.data import load_dataset
from fedwitness.models import build_model
from fedwitness.research.attacks.removal.catalogue import apply_attack
from fedwitness.simulation.sites import client_name
from fedwitness.verification.blackbox.ownership import ownership_log10_p
from fedwitness.verification.verdict import WITHHELD
from fedwitness_benchmarks.leaks import federate

LEAKER = 1


@pytest.fixture(scope="module")
def loot(tmp_path_factory):
    """Few clients, so that each one's code echoes as loudly as it can in later models."""
    settings = small_settings(clients={"count": 3})
    return federate(settings, load_dataset(settings.data), tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def released(loot, tmp_path_factory):
    path = tmp_path_factory.mktemp("leak") / "leak.safetensors"
    return safetensors.torch.load_file(release(loot.run, client_name(LEAKER), path))


@pytest.fixture(scope="module")
def verifier(loot, released):
    return Verifier(loot.run)


def with_common_mark(folder, model):
    """A run's verifier, and a copy released from it."""
    settings = small_settings(rounds=6, model={"name": model}, watermark={"common_mark": True})
    run = simulate(settings, folder / "run")
    leak = release(run, client_name(LEAKER), folder / "leak.safetensors")
    return Verifier(run), leak


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return with_common_mark(tmp_path_factory.mktemp("hybrid"), "small-cnn")


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    """Few weights, so that a quick test's queries reveal the code whatever the run's keys are."""
    return with_common_mark(tmp_path_factory.mktemp("linear"), "softmax")


def logits_of(state, verifier):
    @torch.no_grad()
    def predict(images):
        assert images.dtype == np.uint8
        return torch.func.functional_call(verifier.model, state, torch.from_numpy(images) / 255)

    return predict


def rounded(predict):
    return lambda images: predict(images).softmax(1).numpy().round(3)


def test_a_released_copy_is_traced_and_dated_within_the_budget(loot, verifier, released):
    sizes, predict = [], rounded(logits_of(released, verifier))
    verdict = trace_endpoint(
        lambda x: sizes.append(len(x)) or predict(x), loot.run, queries=563, batch_size=50
    )
    assert (verdict.accused, verdict.round, verdict.answers) == ([client_name(LEAKER)], 3, "scores")
    assert verdict.clients[0].basis == "proved"
    assert (sum(sizes), max(sizes), verdict.queries) == (563, 50, 563)
    assert verdict.ownership_log10_p is None


def test_answers_show_no_more_of_a_training_copy_than_others_could_forge(loot, verifier):
    verdict = trace_endpoint(rounded(logits_of(loot.copies[LEAKER][0], verifier)), verifier, queries=163)
    assert (verdict.verdict, WITHHELD in verdict.notes) == ("inconclusive", True)


def test_a_fine_tuned_release_is_traced_from_logits(loot, verifier, released):
    tuned = apply_attack("fine-tune", loot.leaker(LEAKER), [released], epochs=1, lr=0.001)
    assert trace_endpoint(logits_of(tuned, verifier), verifier, queries=400).accused == [client_name(LEAKER)]


def test_labels_alone_name_the_leaker(linear):
    verifier, leak = linear
    predict = logits_of(safetensors.torch.load_file(leak), verifier)
    verdict = trace_endpoint(lambda images: predict(images).argmax(1).tolist(), verifier, queries=1400)
    assert (verdict.accused, verdict.answers, verdict.queries) == ([client_name(LEAKER)], "labels", 1400)


def test_a_few_labels_show_ownership_and_name_nobody(hybrid):
    verifier, leak = hybrid
    predict = logits_of(safetensors.torch.load_file(leak), verifier)
    verdict = trace_endpoint(lambda images: predict(images).argmax(1), verifier, queries=64)
    assert verdict.ownership_log10_p < -12
    assert verdict.verdict == "inconclusive"


def test_an_unrelated_model_lacks_the_common_mark(hybrid):
    verifier, _ = hybrid
    predict = logits_of(build_model(small_settings().model, (1, 12, 12), 10, seed=5).state_dict(), verifier)
    verdict = trace_endpoint(lambda images: predict(images).argmax(1), verifier, queries=64)
    assert verdict.ownership_log10_p > -6
    assert not verdict.accused


def test_the_common_mark_lets_training_go_on(hybrid):
    verifier, _ = hybrid
    assert verifier.runs[0].latest.accuracy > 0.35


def test_innocent_suspects_score_as_chance_allows(loot, verifier):
    models = [verifier.runs[0].weights(number) for number in range(4)]

    def between(first, second, share):
        return {name: first[name].lerp(second[name], share) for name in first}

    noise = np.random.default_rng(0)
    suspects = [
        logits_of(models[3], verifier),
        logits_of(between(models[1], models[2], 0.7), verifier),  # lacks an echo that its nearest model has
        logits_of(between(models[2], models[3], -0.3), verifier),  # holds an echo upside down
        lambda images: noise.integers(10, size=len(images)),
        lambda images: np.zeros(len(images)),
    ]
    verdicts = [trace_endpoint(suspect, verifier, queries=100) for suspect in suspects]
    assert [verdict.verdict for verdict in verdicts] == ["inconclusive"] * 3 + ["no-match"] * 2
    assert min(client.log10_p for verdict in verdicts for client in verdict.clients) > -4


def test_the_command_traces_a_served_copy(linear, cli, tmp_path, monkeypatch):
    verifier, leak = linear
    run, leaker = verifier.runs[0].folder, client_name(LEAKER)
    predict = rounded(logits_of(safetensors.torch.load_file(leak), verifier))
    monkeypatch.setenv("TOKEN", "s3cret")
    with serving(lambda x: {"p": predict(x.round().astype(np.uint8))}, [-1, 1, 12, 12]) as server:
        options = ["--queries", 250, "--batch-size", 64, "--token-env", "TOKEN", "--input-range", "0,255"]
        outcome = cli("trace", server.url, "--run", run, "--json", "--report", tmp_path / "r.html", *options)
    document = json.loads(outcome.out)
    assert (outcome.code, document["accused"], document["queries"]) == (0, [leaker], 250)
    assert document["suspect"]["name"] == server.url
    assert {request.headers["Authorization"] for request in server.requests} == {"Bearer s3cret"}
    assert "s3cret" not in outcome.out + outcome.err + (tmp_path / "r.html").read_text()

    document = json.loads(cli("trace", leak, "--run", run, "--json", "--black-box", "--queries", 250).out)
    assert (document["accused"], document["answers"]) == ([leaker], "scores")


def test_the_command_refuses_an_endpoint_that_fails(shared_run, cli):
    with serving(None, None) as server:
        outcome = cli("trace", f"{server.url}-gone", "--run", shared_run)
    assert (outcome.code, outcome.out) == (2, "")
    assert "status 404" in outcome.err


@pytest.mark.parametrize("options", [{"queries": 31}, {"queries": 10**6}, {"batch_size": 0}])
def test_an_impossible_budget_is_refused_before_any_query(verifier, options):
    with pytest.raises(InputError, match="must be"):
        trace_endpoint(pytest.fail, verifier, **options)


@pytest.mark.parametrize(("hits", "classes"), [(0, 10), (5, 10), (16, 10), (32, 10), (30, 2), (32, 1000)])
def test_the_ownership_bound_is_the_binomial_tail_rounded_up(hits, classes):
    ways = sum(math.comb(32, k) * (classes - 1) ** (32 - k) for k in range(hits, 33))
    exact = min(0, math.log10(3 * ways) - 32 * math.log10(classes))
    assert exact - 1e-9 <= ownership_log10_p(hits, 32, classes, tests=3) <= exact + 1e-3
