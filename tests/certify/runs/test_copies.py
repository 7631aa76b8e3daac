"""A certificate says whose answers it is about, and covers a marked copy only where the proof does."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from certify.runs.convex import convex_settings
from reports.pages import read_page

from fedwitness.certify.certification import certify_run
from fedwitness.certify.prediction import predict
from fedwitness.certify.request import Sampling
from fedwitness.data import as_inputs, load_dataset
from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.groups import run_folders
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder
from fedwitness.server.release import release

QUICK = Sampling(samples=10)


@pytest.fixture(scope="module")
def images():
    return load_dataset(convex_settings().data).x_test


def answers(run, copy, images):
    model = Evidence.open(run).architecture.build()
    model.load_state_dict(safetensors.torch.load_file(copy))
    return model(as_inputs(images)).argmax(1)


def test_without_a_copy_each_certificate_says_that_copies_differ(convex_run, train):
    for certificate in certify_run(convex_run, sampling=QUICK).certificates:
        assert "marked copy can answer otherwise" in certificate.assumptions[-1]
        assert not certificate.proved or "the unmarked model" in certificate.covers
    unmarked = certify_run(train(watermark={"enabled": False}), sampling=QUICK)["clipped-update"]
    assert "marked" not in " ".join([unmarked.covers, *unmarked.assumptions])


def test_a_linear_heads_copy_is_certified_for_its_own_answers(train, images, tmp_path, cli):
    run, page = train(watermark={"budget": 0.2}), tmp_path / "page.html"
    copy = release(run, "client-1", tmp_path / "copy.safetensors")
    own, plain = (certify_run(run, sampling=QUICK, copy=given) for given in (copy, ()))
    for kind in ("coupling", "clipped-update"):
        assert "this copy for client-1" in own[kind].covers
        assert own[kind].predictions.tolist() == answers(run, copy, images).tolist()
        assert own[kind].predictions.tolist() != plain[kind].predictions.tolist()
    assert [each.label for each in predict(run, images, QUICK, copy=copy)] == own[kind].predictions.tolist()

    torch.save(safetensors.torch.load_file(copy), tmp_path / "copy.pt")
    outcome = cli("certify", run, "--copy", tmp_path / "copy.pt", "--json", "--report", page)
    assert json.loads(outcome.out)["runs"][0]["copy"]["client"] == "client-1"
    assert "certified copy, for client-1" in read_page(page)


def test_where_a_copy_is_certified_its_mark_is_the_same_for_other_weights(convex_run, tmp_path):
    run, marks = shutil.copytree(convex_run, tmp_path / "run"), []
    for model in (4, 1):
        with Recorder(run) as recorder:
            weights = recorder.weights(model)
            recorder.commit(weights, round=4, rule="external")
        copy = safetensors.torch.load_file(release(run, "client-1", tmp_path / f"{model}.safetensors"))
        marks.append(torch.cat([(copy[name] - weights[name]).flatten() for name in weights]))
    assert (marks[0] - marks[1]).norm() < 1e-4 * marks[0].norm()


def test_a_networks_copy_is_not_certified(run, tmp_path):
    copy = release(run, "client-1", tmp_path / "copy.safetensors")
    result = certify_run(run, sampling=QUICK, examples=2, copy=copy)
    assert not any(each.proved for each in result.certificates)
    assert "mark depends on the weights" in result["clipped-update"].obstacles[-1]


def test_a_vote_of_copies_needs_one_from_each_group(grouped_run, images, tmp_path):
    run = shutil.copytree(grouped_run, tmp_path / "run")
    copies = [release(run, f"client-{group}", tmp_path / f"{group}.safetensors") for group in range(5)]
    certificate = certify_run(run, copy=copies[::-1])["disjoint-groups"]
    votes = torch.stack([answers(*pair, images) for pair in zip(run_folders(run), copies, strict=True)])
    assert certificate.proved
    assert certificate.predictions.tolist() == [int(each.bincount().argmax()) for each in votes.T]
    with pytest.raises(InputError, match="once for each of the 5 runs"):
        certify_run(run, copy=copies[0])
    with pytest.raises(InputError, match="second copy"):
        certify_run(run, copy=[copies[0], *copies[:4]])


def test_only_an_exact_copy_of_the_latest_model_is_taken(convex_run, tmp_path):
    run = shutil.copytree(convex_run, tmp_path / "run")
    copy = release(run, "client-1", tmp_path / "copy.safetensors")
    tuned = {name: tensor * 1.001 for name, tensor in safetensors.torch.load_file(copy).items()}
    safetensors.torch.save_file(tuned, tmp_path / "tuned.safetensors")
    with Recorder(run) as recorder:
        recorder.commit(recorder.weights(1), round=4, rule="external")
    for file, cause in (
        (tmp_path / "tuned.safetensors", "no copy that the ledger records"),
        (copy, "an earlier model"),
        (run / paths.LEDGER, "Cannot use"),
        (tmp_path / "missing.pt", "missing.pt"),
    ):
        with pytest.raises(InputError, match=cause):
            certify_run(run, copy=file)


def test_predict_says_whose_answers_it_gives_and_what_is_sampled(convex_run, grouped_run, images):
    for runs, expected in (
        (convex_run, "chance of at most 0.001"),
        (grouped_run, "Each client is one party"),
    ):
        notes = []
        predict(runs, images[:1], QUICK, progress=notes.append)
        assert "A marked copy can answer otherwise" in notes[0]
        assert expected in " ".join(notes)
