"""Ordinary inputs as queries, where the triggers' edit moves the answers more than the code does."""

import pytest
import safetensors.torch
import torch
from runs import small_settings

from fedwitness import Verifier, release, simulate, trace_endpoint
from fedwitness.data import as_inputs, load_dataset
from fedwitness.verification.blackbox.reader import AnswerReader, unmarked_scores
from fedwitness.verification.blackbox.stand_in import StandIn
from fedwitness.verification.references import References


@pytest.fixture(scope="module", params=["small-cnn", "mlp"])
def scene(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordinary")
    settings = small_settings(model={"name": request.param}, clients={"count": 6})
    run = simulate(settings, folder / "run")
    leak = release(run, "client-4", folder / "leak.safetensors")
    return Verifier(run), leak, as_inputs(load_dataset(settings.data).x_train[:1000])


def test_a_release_is_traced_by_its_head_with_no_fit_of_the_whole_model(scene, monkeypatch):
    verifier, leak, images = scene
    monkeypatch.setattr(StandIn, "fit", lambda *_: None)
    verdict = trace_endpoint(leak, verifier, inputs=images)
    assert verdict.accused == ["client-4"]


def test_the_stand_in_starts_with_the_leaker_s_triggers_and_with_none_for_an_unmarked_model(scene):
    verifier, leak, images = scene
    run, model = verifier.runs[0], verifier.model
    plain, name = run.weights(run.latest.model), f"{run.scheme.layout.feature_layer}.weight"

    def edit_found(suspect):
        answers = unmarked_scores(run, model, suspect, images).double().softmax(1)
        reader = AnswerReader(run, References(run), model, run.latest.model, images, answers)
        return (reader._start[name] - plain[name]).flatten()

    copy = safetensors.torch.load_file(leak)
    cosine = torch.cosine_similarity(edit_found(copy), (copy[name] - plain[name]).flatten(), dim=0)
    assert cosine > 0.3
    assert not edit_found(plain).any()
