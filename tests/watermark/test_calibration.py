from dataclasses import replace

import pytest
import torch
from runs import small_settings
from torch import nn
from torch.func import functional_call

from fedwitness.data import as_inputs, load_dataset
from fedwitness.evidence.reading import Evidence
from fedwitness.server.opening import open_run
from fedwitness.watermark.code.calibration import _sample_inputs, calibrate, centred, rms
from fedwitness.watermark.keys import CopyId
from fedwitness.watermark.layout import Layout
from fedwitness.watermark.marker import Marker


@pytest.mark.parametrize("seed", range(2))
def test_a_code_stays_faint_in_training_while_batch_norms_statistics_lag(tmp_path, seed):
    torch.manual_seed(seed)
    blocks = [
        (nn.Conv2d(width, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for width in (1, 16, 16, 16)
    ]
    model = nn.Sequential(
        *(layer for block in blocks for layer in block), nn.Flatten(), nn.Linear(16 * 144, 10)
    )
    model(torch.rand(8, 1, 12, 12))  # one step, of the dozens that the statistics need
    settings = small_settings()
    issuer = open_run(tmp_path / "run", settings, model, (1, 12, 12), 10, built_from_settings=False)
    with issuer.run:
        plain, copy = issuer.reference, issuer.issue("a", 1, "train")
        if feature_layer := issuer.run.layout.feature_layer:
            copy[f"{feature_layer}.weight"] = plain[f"{feature_layer}.weight"]  # without the triggers
    images = as_inputs(load_dataset(settings.data).x_test[:64])
    before, after = (
        centred(functional_call(model.train(), {n: t.clone() for n, t in state.items()}, images))
        for state in (plain, copy)
    )
    assert 0 < rms(after - before) < 0.3 * rms(before)


def test_every_kind_of_anchor_is_among_a_convolutions_samples(shared_run):
    run, kinds = Evidence.open(shared_run), torch.arange(384) % 16 + 1.0
    anchors = kinds.view(-1, 1, 1, 1).expand(-1, *run.start.input_shape)
    samples = _sample_inputs(run.scheme, run.architecture.build(), run.weights(0), anchors)
    assert set(samples["conv1"].amax(1).tolist()) == set(kinds.tolist())


@pytest.mark.parametrize(("offset", "is_rounded"), [(0, True), (20, True), (3000, False)])
def test_bfloat16_leaves_a_code_as_faint_and_a_release_as_it_is(shared_run, monkeypatch, offset, is_rounded):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(512, 128), nn.Linear(128, 10)), offset + torch.randn(384, 512)
    weights, layout = model.state_dict(), Layout(("0", "1"), ("0",), "1", None, 128, 10)
    scheme = replace(Evidence.open(shared_run).scheme, layout=layout)
    calibration = calibrate(scheme, model, weights, [inputs], 0.1)

    def change(stage, has_bfloat16):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
        marker = Marker(scheme, model, weights, [inputs], budget=0.1, calibration=calibration)
        return marker.mark(CopyId("a", 1, stage), 0, 1)["0.weight"] - weights["0.weight"]

    assert torch.equal(change("release", True), change("release", False))
    quick, exact = change("train", True), change("train", False)
    assert torch.equal(quick, exact) != is_rounded
    assert rms(quick - exact) < 0.005 * rms(exact)
    assert rms(inputs @ quick.T) < 1.01 * rms(inputs @ exact.T)
