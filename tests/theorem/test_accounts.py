"""The arithmetic of the theorem, and which of a holder's replies a verdict counts."""

import json
import math

import pytest
import torch
from federations import federate
from hypothesis import given
from hypothesis import strategies as st
from runs import small_settings

from fedwitness import Verifier, release, simulate
from fedwitness.evidence.entries import Disclosure
from fedwitness.evidence.export import export
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder, serialised
from fedwitness.server.issuer import Issuer
from fedwitness.theorem.accounts import UNBOUNDED, Account, Accounts
from fedwitness.verification.explanation import BASES


@given(st.floats(0, 500), st.integers(0, 5000), st.floats(0, 1000))
def test_a_net_score_claims_no_more_than_the_theorem(mu, bits, z):
    account, net = Account(mu, bits), Account(mu, bits).net(z)
    if net > 0:
        assert net**2 / 2 <= (z - mu) ** 2 / 2 - bits * math.log(2) + 1e-6
    assert account.net(account.needs(6.5)) >= 6.5 - 1e-6 > UNBOUNDED.net(z)


@pytest.mark.parametrize(("mu", "rounds"), [(3, 1), (8, 4)])
def test_the_best_forger_scores_about_mu_and_its_tail_keeps_to_the_bound(mu, rounds):
    """Each round's sum is the code itself at a length of mu over the root of the rounds, plus unit noise."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randn(4000, 2000, generator=generator)
    term = codes / codes.norm(dim=1, keepdim=True) * mu / math.sqrt(rounds)
    guesses = sum(term + torch.randn(codes.shape, generator=generator) for _ in range(rounds))
    scores = (codes * guesses).sum(1) / guesses.norm(dim=1)
    assert scores.mean() == pytest.approx(mu, rel=0.04)
    assert all((scores > mu + t).float().mean() <= math.exp(-(t**2) / 2) for t in (1, 2, 3))


def test_a_built_in_client_is_charged_its_own_round_and_a_release_all_that_follow(tmp_path):
    settings = small_settings(rounds=1, clients={"count": 2, "evaluate": True}, data={"train_limit": 100})
    run = simulate(settings, tmp_path / "run")
    for client in ("client-0", "leaver"):
        release(run, client, tmp_path / "copy.safetensors", new_client=True)
    evidence = Evidence.open(simulate(settings.model_copy(update={"rounds": 3}), run, resume=True))
    mus, accounts = [each.mu["client-0"] for each in evidence.of_kind(Disclosure)], Accounts(evidence)

    def charged(**which):
        return [accounts.whole(copy).mu for copy in evidence.copies.where(**which)]

    assert charged(client="client-0", stage="train") == mus and min(mus) > 0
    assert charged(client="client-0", stage="evaluate") == [0, 0, 0]
    assert charged(stage="release") == [math.hypot(*mus[1:]), 0]


def test_an_export_that_ends_in_mid_round_names_only_an_exact_copy(run, tmp_path):
    with Recorder(run) as recorder:
        sent = Issuer(recorder, recorder.architecture.build()).issue("client-2", 4, "train")
    export(run, tmp_path / "export")
    rounded, auditor = (
        {name: t.half() for name, t in sent.items()},
        Verifier(tmp_path / "export", run / "public-key.pem"),
    )
    assert Verifier(run).trace(rounded).accused == ["client-2"]
    verdict = auditor.trace(rounded)
    assert verdict.accused == [] and any("ask for a newer one" in note for note in verdict.notes)
    assert (auditor.trace(sent).accused, auditor.trace(sent).clients[0].assumes) == (["client-2"], "exact")


def test_the_terminal_the_json_and_the_report_say_what_a_verdict_rests_on(cli, tmp_path):
    held = federate(small_settings(data={"train_limit": 400}), tmp_path / "run")
    trained = tmp_path / "trained.safetensors"
    trained.write_bytes(serialised({name: t.half() for name, t in held.trained["client-2", 2].items()}))
    shown = cli("trace", trained, "--run", held.run, "--report", tmp_path / "page.html").out
    assert BASES["proved"] in " ".join(shown.split())
    assert BASES["proved"][-60:] in (tmp_path / "page.html").read_text()
    first = json.loads(cli("trace", trained, "--run", held.run, "--json").out)["clients"][0]
    mu = Evidence.open(held.run).of_kind(Disclosure)[1].mu["client-2"]
    assert (first["name"], first["basis"], first["assumes"]) == ("client-2", "proved", None)
    assert mu <= first["allowance"] < mu + 3
