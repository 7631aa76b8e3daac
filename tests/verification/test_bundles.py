"""Bundles, as an honest operator makes them and as a dishonest one, with every secret, would forge them."""

import hashlib
import json
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from federations import federate
from runs import small_settings
from safetensors.torch import load_file
from scipy.optimize import linear_sum_assignment
from torch import nn

from fedwitness import EvidenceError, InputError, Verifier, check_verdict, release
from fedwitness.evidence.appending import LedgerWriter
from fedwitness.evidence.bundle import MOST_BYTES, MOST_JSON_BYTES, Bundle, Claim, Placement, sums_of
from fedwitness.evidence.entries import Strength
from fedwitness.evidence.origins import id_of
from fedwitness.evidence.outputs import write_folder
from fedwitness.evidence.patches import Excerpt
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder, load_signing_key, serialised
from fedwitness.research.attacks.removal.catalogue import apply_attack
from fedwitness.verification.bundles import limits
from fedwitness.verification.bundles.scoring import Examination
from fedwitness.watermark.keys import CopyKey

LAYER, WEIGHT = "3", "3.weight"


def network():
    torch.manual_seed(0)
    hidden = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    """client-0 leaks its release, and client-1 is innocent."""
    folder = tmp_path_factory.mktemp("bundles")
    settings = small_settings(rounds=2, data={"size": 8, "train_limit": 240}, training={"lr": 0.003})
    held = federate(settings, folder / "run", network())
    held.leak, held.other = (
        release(held.run, f"client-{at}", folder / f"{at}.safetensors", model=network()) for at in (0, 1)
    )
    held.key, held.verifier, held.bundle = held.run / "public-key.pem", Verifier(held.run), folder / "bundle"
    held.verifier.bundle(held.verifier.trace(held.leak), held.leak, held.bundle)
    return held


@pytest.fixture
def own(held, tmp_path):
    """The operator's run folder, to rewrite."""
    return shutil.copytree(held.run, tmp_path / "run")


def saved(state, path):
    path.write_bytes(serialised(state))
    return path


def forged(run, copy, suspect, level=0, models=None, **claims):
    """What an operator puts together by hand, against any copy."""
    evidence = Evidence.open(run)
    excerpts = {
        n: evidence.patchwork.excerpt(evidence.weights(n), {LAYER: level}) for n in models or [copy.model]
    }
    claim = {
        "accused": copy.client,
        "entry": copy.index,
        "copy_key": evidence.keys.of_copy(id_of(copy)).secret.hex(),
        "suspect_sha256": hashlib.sha256(suspect.read_bytes()).hexdigest(),
        "state": 0,
        "placements": {LAYER: Placement()},
        "within_span": False,
        "tests": 1,
        "error_bound": 0.999,
        "score": 0,
    }
    return Bundle(evidence, Claim(**claim | claims), excerpts, {})


def scored(bundle, suspect):
    """With none of the checks that come before the score."""
    evidence = bundle.evidence
    examination = Examination(evidence, suspect)
    return examination.score(bundle, evidence.entries[bundle.claim.entry], 1e-6)


def submit(bundle, suspect, held, tmp_path):
    result, out = scored(bundle, suspect), tmp_path / f"forged-{len(list(tmp_path.iterdir()))}"
    claim = bundle.claim.model_copy(update={"score": result.score.z if result else 0.0})
    write_folder(out, replace(bundle, claim=claim).files("").items())
    return check_verdict(out, suspect, held.key)


def code_of(evidence, copy):
    return evidence.keys.code(id_of(copy), LAYER).gaussian(128, 128)


def test_a_bundle_holds_and_gives_little_away(held, cli):
    outcome = cli("check-verdict", held.bundle, held.leak, "--public-key", held.key)
    assert (outcome.code, outcome.out.splitlines()[0][-9:]) == (0, "client-0.")
    assert "operator could have leaked it" in " ".join(outcome.out.split())
    evidence, bundle = Evidence.open(held.run), Bundle.read(held.bundle, held.key)
    (excerpt,) = bundle.excerpts.values()
    assert (shown := sum(patch.values.numel() for patch in excerpt.patches.values())) <= 2048
    assert f"comes from the {shown:,} weights that the bundle shows" in " ".join(outcome.out.split())
    everything = b"".join(path.read_bytes() for path in held.bundle.rglob("*") if path.is_file())
    others = [
        evidence.keys.of_copy(id_of(copy)) for copy in evidence.copies if copy.index != bundle.claim.entry
    ]
    for secret in (each.secret for each in (evidence.keys, *others)):
        assert secret not in everything and secret.hex().encode() not in everything


def test_a_hand_made_bundle_against_the_leaker_holds_and_pays_for_the_whole_search(held, tmp_path):
    """So the forgeries below fail for their own reasons."""
    copy = Evidence.open(held.run).copies[-2]
    (checked,) = submit(forged(held.run, copy, held.leak), held.leak, held, tmp_path)
    verdict = held.verifier.trace(held.leak)
    assert (checked.accused, checked.tests, checked.error_bound) == ("client-0", verdict.tests, 1e-6)
    assert checked.threshold**2 > verdict.threshold**2 + 2 * 64 * math.log(2)


def test_any_altered_or_missing_part_exits_4(held, cli, tmp_path):
    bundle = shutil.copytree(held.bundle, tmp_path / "bundle")
    for path in [each for each in bundle.rglob("*") if each.is_file()]:
        content = path.read_bytes()
        for at in (0, len(content) // 2, len(content) - 3, None):
            path.unlink() if at is None else path.write_bytes(
                content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
            )
            assert cli("check-verdict", bundle, held.leak, "--public-key", held.key).code == 4, (
                path.name,
                at,
            )
        path.write_bytes(content if path.suffix == ".safetensors" else content.replace(b"\n", b"\r\n"))
    assert cli("check-verdict", bundle, held.leak, "--public-key", held.key).code == 0
    assert cli("check-verdict", bundle, held.other, "--public-key", held.key).code == 4
    stranger = Path(__file__).parents[1] / "fixtures/format-1/run/public-key.pem"
    assert cli("check-verdict", bundle, held.leak, "--public-key", stranger).code == 4


@pytest.mark.parametrize(
    "change",
    [
        {"accused": "client-1"},
        {"entry": 0},
        {"entry": 10**9},
        {"copy_key": "0" * 64},
        {"score": 1e6},
        {"state": 5},
        {"placements": {}},
        {"placements": dict.fromkeys("135", {"rows": [10**30]})},  # noqa: RUF024
    ],
    ids=str,
)
def test_a_changed_claim_fails_even_with_new_sums(held, tmp_path, change):
    files = {path.relative_to(held.bundle).as_posix(): path.read_bytes() for path in held.bundle.rglob("*.*")}
    files["verdict.json"] = json.dumps(json.loads(files["verdict.json"]) | change).encode()
    write_folder(tmp_path / "b", (files | {"SHA256SUMS": sums_of(files)}).items())
    with pytest.raises(EvidenceError):
        check_verdict(tmp_path / "b", held.leak, held.key)


def test_a_reference_made_up_for_the_bundle(held, tmp_path):
    evidence = Evidence.open(held.run)
    bundle = forged(held.run, copy := evidence.copies[-1], held.leak)
    with pytest.raises(EvidenceError, match="does not hold"):
        submit(bundle, held.leak, held, tmp_path)
    excerpt = bundle.excerpts[copy.model]
    shaped = replace(
        excerpt.patches[LAYER], values=load_file(held.leak)[WEIGHT] - 0.05 * code_of(evidence, copy)
    )
    bundle = replace(bundle, excerpts={copy.model: Excerpt({LAYER: shaped}, excerpt.digests)})
    assert scored(bundle, held.leak).score.z > 50
    with pytest.raises(EvidenceError, match="not those that the ledger commits to"):
        submit(bundle, held.leak, held, tmp_path)


def test_a_model_put_in_the_ledger_with_the_negative_of_a_code_baked_in(held, own, tmp_path):
    """The suspect may be a public model that existed before the run: no timestamp would tell."""
    public = saved(network().state_dict(), tmp_path / "public.safetensors")
    with Recorder(own) as run:
        innocent, state = run.copies[-1], load_file(public)
        model = run.commit(
            state | {WEIGHT: state[WEIGHT] - 1e-3 * code_of(run, innocent)}, round=2, rule="external"
        ).model
        run.record(Strength(model=model, amplitudes=run.amplitudes[innocent.model]))
        stale = run.record(innocent.model_copy(update={"model": model}))
        fresh = run.record(innocent.model_copy(update={"model": model, "origin": run.origin()}))
    assert scored(forged(own, stale, public), public).score.z > 50
    with pytest.raises(EvidenceError, match="shaped to suit the code"):
        submit(forged(own, stale, public), public, held, tmp_path)
    with pytest.raises(EvidenceError, match="does not hold"):
        submit(forged(own, fresh, public), public, held, tmp_path)


def test_shapes_that_no_code_was_made_from(held, own, tmp_path):
    """A layer's width says where in the code each row begins, so it must not come from a model's file."""
    start, *rest = Evidence.open(own).entries
    ledger = LedgerWriter.create(own / "ledger.jsonl", load_signing_key(own / "secrets/signing.key"))
    ledger.append([start.model_copy(update={"shapes": {}}), *rest])
    with Recorder(own) as run:
        copy = run.record(run.copies[-2].model_copy(update={"origin": run.origin()}))
    write_folder(out := tmp_path / "b", forged(own, copy, held.leak).files("").items())
    shutil.copytree(own / "models", out / "models")
    with pytest.raises(EvidenceError, match="shapes could have been chosen"):
        check_verdict(out, held.leak, held.key)
    with pytest.raises(EvidenceError, match="no part of a bundle"):
        Bundle.read(out, held.key).evidence.weights(0)


@pytest.mark.parametrize("name", ["unmarked/000002.safetensors", "verdict.json", "ledger.jsonl"])
def test_an_oversized_file_is_refused_unread(held, tmp_path, name):
    bundle = shutil.copytree(held.bundle, tmp_path / "bundle")
    os.truncate(bundle / name, MOST_BYTES if "/" in name else 2 * MOST_JSON_BYTES)
    with pytest.raises(EvidenceError, match=r"more than [\d,]+"):
        check_verdict(bundle, held.leak, held.key)


def test_a_patch_larger_than_its_layer_is_refused_unscored(held, tmp_path):
    bundle = forged(held.run, copy := Evidence.open(held.run).copies[-2], held.leak)
    excerpt = bundle.excerpts[copy.model]
    tall = Excerpt({LAYER: replace(excerpt.patches[LAYER], values=torch.zeros(10**5, 1))}, excerpt.digests)
    write_folder(tmp_path / "b", replace(bundle, excerpts={copy.model: tall}).files("").items())
    with pytest.raises(EvidenceError, match="larger than any patch"):
        check_verdict(tmp_path / "b", held.leak, held.key)


def test_no_bundle_shows_more_than_a_fifth_of_a_model(held, tmp_path):
    """So much noise leaves a verdict that only most of the model would prove."""
    torch.manual_seed(0)
    state, unmarked = load_file(held.leak), held.globals[-1]
    noisy = {
        n: t + 10 * (t - unmarked[n]).square().mean().sqrt() * torch.randn_like(t) for n, t in state.items()
    }
    verdict = held.verifier.trace(leak := saved(noisy, tmp_path / "noisy.safetensors"))
    with pytest.raises(InputError, match="20% of the unmarked weights"):
        held.verifier.bundle(verdict, leak, tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_the_cap_counts_what_the_accused_could_pool(held):
    bundle = Bundle.read(held.bundle, held.key)
    evidence, model = Evidence.open(held.run), held.globals[-1]
    first, second, within = (
        replace(bundle, excerpts={2: evidence.patchwork.excerpt(model, levels)})
        for levels in ({"1": 1}, {LAYER: 2}, {LAYER: 3})
    )
    assert not limits.shows_too_much([first]) and not limits.shows_too_much([second, within])
    assert limits.shows_too_much([first, second])


def test_the_key_may_be_given_as_a_site_was_shown_it(held, cli):
    key = Evidence.open(held.run).start.public_key
    assert cli("check-verdict", held.bundle, held.leak, "--public-key", key).code == 0
    assert cli("check-verdict", held.bundle, held.leak, "--public-key", key[::-1]).code == 4


def test_the_leakers_key_recorded_under_an_innocent_name(held, own, tmp_path):
    with Recorder(own) as run:
        guilty = run.copies[-2]
        (relabelled,) = run.ledger.append([guilty.model_copy(update={"client": "client-1"})])
        key = run.keys.of_copy(id_of(guilty))
    assert CopyKey(key.secret).commitment() == relabelled.key_commitment
    with pytest.raises(EvidenceError, match="does not hold"):
        submit(forged(own, relabelled, held.leak, copy_key=key.secret.hex()), held.leak, held, tmp_path)


def test_rows_chosen_with_the_code_in_hand_score_but_cost_more(held, own, tmp_path):
    """Against a model of zeros, nothing but the suspect's own rows is read."""
    with Recorder(own) as run:
        innocent = run.copies[-1]
        model = run.commit(run.weights(2) | {WEIGHT: torch.zeros(128, 128)}, round=2, rule="external").model
        run.record(Strength(model=model, amplitudes=run.amplitudes[innocent.model]))
        copy = run.record(innocent.model_copy(update={"model": model, "origin": run.origin()}))
    evidence, theirs = Evidence.open(own), load_file(held.leak)[WEIGHT]
    fit = code_of(evidence, copy) @ nn.functional.normalize(theirs).T
    ours, chosen = linear_sum_assignment(fit.abs(), maximize=True)
    rows = [int((at + 1) * fit[row, at].sign()) for row, at in zip(ours, chosen, strict=True)]
    bundle = forged(own, copy, held.leak, placements={LAYER: Placement(rows=rows)})
    assert scored(bundle, held.leak).score.z > 15  # an unpaid threshold is 12
    with pytest.raises(EvidenceError, match="does not hold"):
        submit(bundle, held.leak, held, tmp_path)


def test_an_echo_cannot_be_hidden_from_the_checker(held, own, tmp_path):
    """The victim's update put its code in the next model, and that model leaks."""
    with Recorder(own) as run:
        victim = run.record(run.copies[-1].model_copy(update={"round": 3, "stage": "train"}))
        state = run.weights(victim.model)
        state = state | {WEIGHT: state[WEIGHT] + 1e-3 * code_of(run, victim)}
        run.commit(state, round=3, rule="fedavg")
    leak, both = saved(state, tmp_path / "next.safetensors"), [victim.model, victim.model + 1]
    whole = forged(own, victim, leak, models=both)
    assert scored(whole, leak).score.unguarded > 50
    elsewhere = whole.excerpts | {both[1]: forged(own, victim, leak, level=3, models=both).excerpts[both[1]]}
    for bundle, problem in [
        (whole, "does not hold"),
        (forged(own, victim, leak), "lacks a model"),
        (replace(whole, excerpts=elsewhere), "lacks a model"),
    ]:
        with pytest.raises(EvidenceError, match=problem):
            submit(bundle, leak, held, tmp_path)
    cut = Evidence.open(own).entries[: victim.index + 1]
    LedgerWriter.create(own / "ledger.jsonl", load_signing_key(own / "secrets/signing.key")).append(cut)
    with pytest.raises(EvidenceError, match="ends before the copy's round"):
        submit(forged(own, victim, leak), leak, held, tmp_path)


@pytest.mark.parametrize("wash", ["disguise", "prune", "trained"])
def test_a_washed_leak_is_bundled(held, tmp_path, wash):
    if wash == "trained":
        state = held.trained["client-0", 1]
    else:
        state = apply_attack(wash, held.leaker(0), [load_file(held.leak)])
    leak = saved(state, tmp_path / "leak.safetensors")
    held.verifier.bundle(held.verifier.trace(leak), leak, tmp_path / "b")
    (checked,) = check_verdict(tmp_path / "b", leak, held.key)
    assert (checked.accused, checked.allowance > 0) == ("client-0", wash == "trained")


def test_a_coalition_gets_a_bundle_each(held, tmp_path):
    first, second = load_file(held.leak), load_file(held.other)
    leak = saved({name: (first[name] + second[name]) / 2 for name in first}, tmp_path / "mean.safetensors")
    written = held.verifier.bundle(held.verifier.trace(leak), leak, tmp_path / "b")
    assert {each.accused for each in check_verdict(tmp_path / "b", leak, held.key)} == {
        "client-0",
        "client-1",
    }
    assert [each.accused for each in check_verdict(written[1].folder, leak, held.key)] == [written[1].accused]


def test_what_cannot_be_bundled_is_refused_with_the_reason(held, cli, tmp_path):
    old, out = Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "b"
    for arguments, problem in [
        ([old / "leak.safetensors", "--run", old / "run"], "format 1"),
        ([held.leak, "--run", held.run, "--black-box"], "from queries"),
        ([held.leak, held.other, "--run", held.run], "one suspect"),
    ]:
        outcome = cli("trace", *arguments, "--bundle", out)
        assert (outcome.code, problem in outcome.err, out.exists()) == (2, True, False)
    unmarked = saved(held.globals[-1], tmp_path / "unmarked.safetensors")
    assert (cli("trace", unmarked, "--run", held.run, "--bundle", out).code, out.exists()) == (3, False)
    with pytest.raises(InputError, match="not the file"):
        held.verifier.bundle(held.verifier.trace(held.leak), held.other, out)
