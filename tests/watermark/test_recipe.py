"""A run is marked and read by its own recipe, whatever the defaults have become since."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from runs import small_settings
from safetensors.torch import load_file

import fedwitness
from fedwitness.data import load_dataset
from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence.appending import LedgerWriter
from fedwitness.evidence.origins import origin_of
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import load_signing_key
from fedwitness.server import starting
from fedwitness.tensors import digest
from fedwitness.verification.blackbox.students import LABEL
from fedwitness.watermark import recipe
from fedwitness.watermark.recipe import Recipe, recorded_recipe

FIXTURES = Path(__file__).parents[1] / "fixtures"
TUNED = Recipe(
    code={"rank": 24, "feature_ridge": 0.1},
    anchors={"count": 128, "scales": (3, 7)},
    triggers={"pattern_cells": 3, "least_rows": 32, "decoys": 64},
    common={"triggers": 24, "cell": 1},
    distillation={"smooth_rank": 40, "smooth_side": 6, "temperature": 2.0},
    patches={"most_rows": 40, "fewest_rows": 8, "smallest": 128},
)


def tune_defaults(monkeypatch):
    for module in (recipe, starting):
        monkeypatch.setattr(module, "CURRENT", TUNED)


def released(run, client, out):
    return digest(load_file(fedwitness.release(run, client, out)))


def with_recipe(run, values):
    """The run, signed again by its operator with another recipe."""
    start, *rest = Evidence.open(run).entries
    for name in ("ledger.jsonl", "ledger.head"):
        (run / name).unlink()
    writer = LedgerWriter.create(run / "ledger.jsonl", load_signing_key(run / "secrets/signing.key"))
    writer.append([start.model_copy(update={"recipe": values})])
    writer.append(rest)
    return run


def test_the_recipe_of_runs_that_record_none_never_changes():
    """A new field belongs in `added`, with a default that keeps what was done before it."""
    added = {"code": {"flat_scores", "far_scale", "far_allowance", "local_adapters"}}
    text = json.dumps(recorded_recipe(None).model_dump(exclude=added), sort_keys=True)
    assert (
        hashlib.sha256(text.encode()).hexdigest()
        == "b7ff8a67602047f0daf575720d7e62d60183a451bcf2904c6412f4d2859893be"
    )


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_tuned_defaults_leave_an_old_run_as_it_was(stored, tmp_path, monkeypatch):
    def outcome(name):
        run = shutil.copytree(FIXTURES / stored / "run", tmp_path / name)
        leak = FIXTURES / stored / "leak.safetensors"
        verdicts = fedwitness.trace(leak, run), fedwitness.trace_endpoint(leak, run, queries=64)
        assert verdicts[0].accused == ["hôpital"]
        scores = [(each.name, each.score, each.wsr) for verdict in verdicts for each in verdict.clients]
        return scores, released(run, "client-1", tmp_path / "new.safetensors")

    before = outcome("before")
    tune_defaults(monkeypatch)
    assert outcome("after") == before


def test_a_run_keeps_its_own_recipe_when_the_defaults_move_on(tmp_path, monkeypatch):
    marks = {"common_mark": True, "against_distillation": True}
    settings, run, leak = small_settings(watermark=marks), tmp_path / "run", tmp_path / "leak.safetensors"
    with monkeypatch.context() as patch:
        tune_defaults(patch)
        fedwitness.simulate(settings.model_copy(update={"rounds": 2}), run)
        twin = shutil.copytree(run, tmp_path / "twin")
        fedwitness.simulate(settings, twin, resume=True)
    fedwitness.simulate(settings, run, resume=True)
    evidence = Evidence.open(run)
    assert evidence.recipe == evidence.scheme.recipe == TUNED != recipe.CURRENT
    assert [each.digest for each in Evidence.open(twin).copies] == [each.digest for each in evidence.copies]
    assert max(len(nested[0].rows) for nested in evidence.patchwork.regions.values()) == 40

    fedwitness.release(run, "client-2", leak)
    verdict = fedwitness.trace(leak, run)
    assert verdict.accused == ["client-2"] and verdict.clients[0].wsr > 0.9
    asked = fedwitness.trace_endpoint(leak, run, inputs=load_dataset(settings.data).x_train[:900])
    assert (asked.accused, asked.clients[0].layer) == (["client-2"], LABEL)
    assert any("of 24 secret labels" in note for note in asked.notes)


def test_a_bundle_holds_only_under_the_recipe_that_its_copy_was_made_by(run, tmp_path, cli):
    leak, bundle = fedwitness.release(run, "client-1", tmp_path / "leak.safetensors"), tmp_path / "bundle"
    cli("trace", leak, "--run", run, "--bundle", bundle)
    assert fedwitness.check_verdict(bundle, leak, run / "public-key.pem")[0].accused == "client-1"
    copy = Evidence.open(run).copies[-1]
    assert (
        origin_of(Evidence.open(with_recipe(run, TUNED.model_dump(mode="json"))), copy.model) != copy.origin
    )


@pytest.mark.parametrize("values", [{"version": 2}, {"version": 1, "code": {"new": 3}}, {"text": {}}])
def test_an_unknown_recipe_asks_for_an_upgrade(run, values):
    with pytest.raises(InputError, match="upgrade"):
        Evidence.open(with_recipe(run, values))


@pytest.mark.parametrize(
    "values",
    [
        {"anchors": {"count": 10**9}},
        {"anchors": {"scales": [2] * 1000}},
        {"anchors": {"scales": []}},
        {"patches": {"smallest": 0}},
        {"code": {"ridge": "nan"}},
        {"triggers": {"probes": 7}},
        {"distillation": {"held_out": 1}},
        {"common": 3},
    ],
)
def test_a_hostile_recipe_is_refused(values):
    with pytest.raises(EvidenceError, match=f"recipe has no valid {next(iter(values))}"):
        recorded_recipe(values)
