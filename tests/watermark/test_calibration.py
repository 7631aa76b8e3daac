import pytest
import torch
from runs import small_settings
from torch import nn
from torch.func import functional_call

from fedwitness.data import as_inputs, load_dataset
from fedwitness.evidence.reading import Evidence
from fedwitness.server.opening import open_run
from fedwitness.watermark.code.calibration import _sample_inputs, centred, rms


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
