import json
import math
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from federations import federate
from hypothesis import given
from hypothesis import strategies as st
from runs import small_settings

import fedwitness
from fedwitness.models import build_model
from fedwitness.verification.verdict import log10_p


@pytest.fixture
def leak(run, cli, tmp_path):
    assert cli("release", run, "--client", "client-2", "--out", tmp_path / "leak.safetensors").code == 0
    return tmp_path / "leak.safetensors"


@pytest.fixture
def unrelated(tmp_path):
    torch.save(
        build_model(small_settings().model, (1, 12, 12), 10, seed=9).state_dict(), tmp_path / "other.pt"
    )
    return tmp_path / "other.pt"


def test_a_released_file_holds_the_model_and_nothing_else(run, leak):
    with safetensors.safe_open(leak, "pt") as file:
        assert not file.metadata()
    released, unmarked = (safetensors.torch.load_file(path) for path in (leak, run / "global.safetensors"))
    assert {k: (t.dtype, t.shape) for k, t in released.items()} == {
        k: (t.dtype, t.shape) for k, t in unmarked.items()
    }
    assert not torch.equal(released["fc.weight"], unmarked["fc.weight"])


def test_json_names_the_leaker(run, leak, cli):
    outcome = cli("trace", leak, "--run", run, "--json")
    document = json.loads(outcome.out)
    assert (outcome.code, document["verdict"], document["accused"], document["round"]) == (
        0,
        "traced",
        ["client-2"],
        3,
    )
    first, *others = document["clients"]
    assert first["name"] == "client-2" and first["log10_p"] < -100 and first["wsr"] >= 0.99
    assert len(others) == 3 and all(other["log10_p"] > -6 and other["wsr"] <= 0.05 for other in others)


def test_the_text_explains_the_verdict(run, leak, cli):
    text = " ".join(cli("trace", leak, "--run", run).out.split())
    assert "TRACED" in text and "client-2" in text and "once in a million" in text
    assert "does not show who passed it on" in text


def test_an_unrelated_model_exits_3(run, unrelated, cli):
    outcome = cli("trace", unrelated, "--run", run, "--json")
    assert (outcome.code, json.loads(outcome.out)["verdict"]) == (3, "no-match")


def test_a_copy_from_another_run_of_the_same_settings_accuses_nobody(run, tmp_path):
    twin = federate(small_settings(), tmp_path / "twin")
    assert fedwitness.trace(twin.last(), twin.run).accused == ["client-0"]
    assert fedwitness.trace(twin.last(), run).accused == []


def test_several_suspects_share_the_bound_and_a_bad_one_spoils_nothing(run, leak, unrelated, cli, tmp_path):
    alone = json.loads(cli("trace", leak, "--run", run, "--json").out)
    outcome = cli("trace", unrelated, tmp_path / "missing.pt", leak, "--run", run, "--json")
    document = json.loads(outcome.out)
    assert (outcome.code, document["accused"], len(document["unusable"])) == (2, ["client-2"], 1)
    assert [each["verdict"] for each in document["suspects"]] == ["no-match", "traced"]
    assert document["suspects"][1]["tests"] == 3 * alone["tests"]


def test_the_error_bound_moves_the_threshold_and_is_checked(run, leak, cli):
    usual, strict = (fedwitness.trace(leak, run, error_bound=bound) for bound in (1e-6, 1e-30))
    assert strict.threshold > usual.threshold + 5
    for bound in ("0", "0.5", "nan"):
        assert cli("trace", leak, "--run", run, "--error-bound", bound).code == 2


def test_triggers_alone_rank_but_never_accuse(tmp_path):
    held = federate(small_settings(rounds=1, watermark={"solver": "paper", "lr": 0.1}), tmp_path / "run")
    verdict = fedwitness.trace(held.last(1), held.run)
    assert (verdict.verdict, verdict.accused) == ("inconclusive", [])
    assert all(client.wsr is not None and client.log10_p == 0 for client in verdict.clients)


def test_a_copy_sent_before_the_start_round_accuses_nobody(tmp_path):
    held = federate(small_settings(rounds=2, watermark={"start_round": 2}), tmp_path / "run")
    assert fedwitness.trace(held.trained["client-1", 1], held.run).accused == []
    assert fedwitness.trace(held.trained["client-1", 2], held.run).accused == ["client-1"]


def test_a_linear_model_is_traced_by_its_head(tmp_path):
    held = federate(small_settings(rounds=2, model={"name": "softmax"}), tmp_path / "run")
    assert fedwitness.trace(held.trained["client-1", 2], held.run).accused == ["client-1"]


def test_the_verifier_needs_neither_flower_nor_ray(run, leak):
    script = (
        "import sys; sys.modules.update(flwr=None, ray=None); import fedwitness;"
        "print(*fedwitness.trace(*sys.argv[1:]).accused)"
    )
    done = subprocess.run([sys.executable, "-c", script, leak, run], capture_output=True, text=True)
    assert done.stdout.strip() == "client-2", done.stderr


@given(z=st.floats(-50, 1000), tests=st.integers(1, 10**9))
def test_p_values_are_rounded_against_an_accusation(z, tests):
    exact = min(0, (math.log(tests) - max(z, 0) ** 2 / 2) / math.log(10))
    assert exact - 1e-9 <= log10_p(z, tests) <= min(0, exact + 2e-3)
