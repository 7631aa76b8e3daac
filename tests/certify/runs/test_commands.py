import csv
import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from certify.runs.convex import convex_settings
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from reports.pages import read_page

from fedwitness.certify.certification import certify_run
from fedwitness.certify.prediction import predict
from fedwitness.certify.request import Sampling
from fedwitness.certify.results import rounded_down
from fedwitness.data import load_dataset
from fedwitness_benchmarks import certified_tasks

CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.fixture(scope="module")
def images():
    return load_dataset(convex_settings().data).x_test


def test_certify_needs_no_flag(convex_run, tmp_path, cli):
    run = shutil.copytree(convex_run, tmp_path / "moved")
    outcome = cli("certify", run)
    rows = {line.split()[0]: line.split()[1:] for line in outcome.out.splitlines()[1:5]}
    assert outcome.code == 0
    assert [row[0] for row in rows.values()] == ["no", "yes", "yes", "no"]
    assert rows["crfl"][1].startswith("(")
    assert (run / "certificates" / "examples.csv").exists()


def test_json_rows_curves_and_page_agree(convex_run, tmp_path, cli):
    run, page = shutil.copytree(convex_run, tmp_path / "<script>"), tmp_path / "page.html"
    threat = ("--suspect", "client-2", "--round", 4, "--poison-ratio", 0.02, "--keep-labels")
    document = json.loads(cli("certify", run, "--json", "--report", page, "--out", tmp_path, *threat).out)
    with Path(document["per_example"]).open() as file:
        rows = [row for row in csv.DictReader(file) if row["kind"] == "coupling"]
    coupling = next(each for each in document["certificates"] if each["kind"] == "coupling")
    held = [row for row in rows if row["certified"] == "1" and row["label"] == row["prediction"]]
    assert len(rows) == document["examples"] == 400
    assert 0 < coupling["certified_accuracy"] == len(held) / 400
    assert min(float(row["feature"]) for row in held) >= 0.1
    for level in coupling["levels"]:
        assert dict(level["curve"])[level["asked"]] == coupling["certified_accuracy"]
    assert all(
        {"kind", "proved", "assumptions", "certified_accuracy"} <= set(c) for c in document["certificates"]
    )
    text = read_page(page)
    assert "client-2 in round 4" in text
    assert "crfl (not proved)" in text
    assert "<script>" in text


def test_a_default_cnn_run_certifies_nothing_and_says_what_to_change(run, cli):
    outcome = cli("certify", run, "--examples", 10, "--samples", 10, "--report", run / "page.html")
    assert outcome.code == 0
    assert "model.freeze_backbone" in " ".join(outcome.out.split())
    assert "No prediction is certified" in read_page(run / "page.html")


def test_a_run_that_cannot_be_written_to_is_still_certified(convex_run, tmp_path, cli):
    run = shutil.copytree(convex_run, tmp_path / "run")
    (run / "certificates").touch()
    outcome = cli("certify", run, "--json")
    assert json.loads(outcome.out)["per_example"] is None
    assert "--out" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--round", 9], "ends with round 4"),
        (["--suspect", "nobody"], "no such client"),
        (["--attackers", 1, "--suspect", "client-0", "--suspect", "client-1"], "2 suspects"),
        (["--sigma", "nan"], "--sigma"),
        (["--poison-ratio", 5], "--poison-ratio"),
        (["--alpha", 0], "--alpha"),
        (["--data", "missing.npz"], "missing.npz"),
        (["--report", "ledger.jsonl"], ".html"),
        (["nowhere"], "not a run folder"),
    ],
)
def test_bad_options_are_named(convex_run, cli, arguments, cause):
    outcome = cli("certify", convex_run, *arguments)
    assert (outcome.code, outcome.out) == (2, "")
    assert cause in outcome.err


def test_more_attackers_than_clients_certifies_nothing_in_the_last_round(convex_run, tmp_path, cli):
    document = json.loads(cli("certify", convex_run, "--attackers", 50, "--json", "--out", tmp_path).out)
    assert {each["kind"]: each["certified_accuracy"] for each in document["certificates"]}[
        "clipped-update"
    ] == 0


def test_predict_gives_the_certified_answers_from_any_form_of_input(convex_run, images, tmp_path, cli):
    expected = certify_run(convex_run)["coupling"].predictions[:3].tolist()
    np.savez(tmp_path / "inputs.npz", images[:3, 0].numpy() / 255)
    for number, image in enumerate(images[:3, 0].numpy()):
        Image.fromarray(image).convert("RGB").save(tmp_path / f"{number}.png")
    for source, count in ((tmp_path / "inputs.npz", 3), (tmp_path, 3), (tmp_path / "0.png", 1)):
        found = json.loads(cli("predict", source, "--run", convex_run, "--json").out)["predictions"]
        assert [each["label"] for each in found] == expected[:count]
    assert cli("predict", tmp_path, "--run", convex_run).out.splitlines()[1].split()[:2] == [
        "0.png",
        str(expected[0]),
    ]
    np.savez(tmp_path / "table.npz", x=np.zeros((3, 5)))
    assert cli("predict", tmp_path / "table.npz", "--run", convex_run).code == 2
    assert cli("predict", tmp_path / "none.png", "--run", convex_run).code == 2


def test_a_smoothed_network_abstains_when_the_noise_drowns_it(shared_run):
    inputs = load_dataset(convex_settings(data={"size": 12}).data).x_test[:3]
    calm, drowned = (
        predict(shared_run, inputs, Sampling(sigma=s, samples=30, alpha=1e-5)) for s in (1e-7, 10)
    )
    assert all(each.label is not None and each.reach >= 0 for each in calm)
    assert all(each.label is None for each in drowned)


@pytest.mark.parametrize(("kind", "vote"), [("disjoint-groups", {}), ("run-off", {"vote": "run-off"})])
def test_groups_predict_by_their_vote(grouped_run, convex_run, images, kind, vote):
    certificate = certify_run(grouped_run)[kind]
    found = predict(grouped_run, images, **vote)
    assert [each.label for each in found] == certificate.predictions.tolist()
    assert [each.attackers for each in found] == certificate.levels[0].tolerated.tolist()
    assert predict([convex_run, convex_run], torch.zeros(1, 1, 8, 8), **vote)[0].attackers is None


@pytest.mark.parametrize(
    ("vote", "cause"), [("run-off", "needs several models"), ("borda", "must be majority")]
)
def test_a_vote_that_cannot_be_held_is_refused(cli, convex_run, vote, cause):
    outcome = cli("predict", "photo.png", "--run", convex_run, "--vote", vote)
    assert outcome.code == 2 and cause in outcome.err


@given(st.floats(1e-12, 1e12))
def test_printed_sizes_are_never_rounded_up(size):
    assert 0.99 * size <= float(rounded_down(size)) <= size


@pytest.mark.parametrize(
    ("name", "measured"),
    [
        ("crfl-mnist", certified_tasks.CRFL),
        ("certified-traceable", certified_tasks.TRACEABLE),
        ("certified-groups", certified_tasks.GROUPS),
    ],
)
def test_the_shipped_configurations_are_those_measured(name, measured):
    shipped = tomllib.loads((CONFIGS / f"{name}.toml").read_text())
    assert shipped == measured | {"data": {"name": "mnist"}, "simulation": {"backend": "inline"}}
