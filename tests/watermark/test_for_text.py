"""How strongly a language model's releases are marked."""

import pytest
import torch
from language_models import WORDS, writer
from models.apps import federate

from fedwitness.evidence.recording import Recorder
from fedwitness.server.issuer import Issuer
from fedwitness.watermark.code import for_text


def test_the_gain_fits_the_released_weights_whatever_the_module_holds(tmp_path, caplog):
    federate(writer(), {"input_ids": torch.randint(len(WORDS), (4, 12))}, tmp_path / "run", rounds=1)
    with Recorder(tmp_path / "run") as run:
        plain, scheme = Issuer(run, writer()).reference, run.scheme
    name = next(name for name in plain if "mlp" in name and plain[name].ndim == 2)
    change = 0.02 * plain[name].std() * torch.randn_like(plain[name])

    def gain(model, size):
        copies = [plain | {name: plain[name] + size * change}] * for_text.SPECIMENS
        return for_text.gain_for_text(scheme, lambda: model, plain, copies)

    blank = writer()
    for weight in blank.parameters():
        weight.data.zero_()
    assert 1 < gain(blank, 2) == gain(writer(), 2) == pytest.approx(gain(writer(), 1) / 2, rel=0.1)
    assert "could not write" not in caplog.text
