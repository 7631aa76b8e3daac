"""Models as users write them are marked and traced, or refused before a run exists."""

import pytest
import torch
from runs import small_settings
from torch import nn

from fedwitness.errors import InputError
from fedwitness.server.opening import open_run
from fedwitness.verification.trace import Verifier

SHAPE = (3, 8, 8)


class Network(nn.Module):
    def __init__(self, through, first):
        super().__init__()
        self.through, self.first = through, first
        self.features, self.head = nn.Linear(24, 32), nn.Linear(32, 10)

    def classify(self, x):
        return self.head(self.features(x).relu())

    def forward(self, x):
        return self.through(self, self.first(x).relu())


def flattened_by_view(net, x):
    return net.classify(x.view(-1, 24))


def channels_last_features(net, x):
    return net.head(net.features(x.permute(0, 2, 3, 1)).relu().mean((1, 2)))


def sequence_first(net, x):
    return net.head(net.features(x.flatten(2).permute(2, 0, 1)).relu().mean(0))


def scores_for_each_token(net, x):
    return net.classify(x.flatten(2).mT.reshape(-1, 24)).view(len(x), -1, 10).mean(1)


@pytest.mark.parametrize(
    ("through", "channels", "has_triggers"),
    [
        (flattened_by_view, 6, True),
        (channels_last_features, 24, True),
        (sequence_first, 24, False),
        (scores_for_each_token, 24, False),
    ],
)
def test_a_copy_is_traced(tmp_path, through, channels, has_triggers):
    model = Network(through, nn.Conv2d(3, channels, 4, 4))
    issuer = open_run(tmp_path, small_settings(), model, SHAPE, 10, built_from_settings=False)
    with issuer.run:
        _, leak = (issuer.issue(client, 1, "train") for client in ("innocent", "leaker"))
    verdict = Verifier(tmp_path, model=model).trace(leak)
    assert verdict.accused == ["leaker"]
    assert (verdict.clients[0].wsr is not None) == has_triggers


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("wrap", "reason"), [(nn.DataParallel, ".module"), (torch.jit.script, "TorchScript")]
)
def test_a_wrapped_model_is_refused_with_the_remedy(tmp_path, wrap, reason):
    model = wrap(nn.Sequential(nn.Flatten(), nn.Linear(192, 10)))
    with pytest.raises(InputError, match=reason):
        open_run(tmp_path / "run", small_settings(), model, SHAPE, 10, built_from_settings=False)
    assert not (tmp_path / "run").exists()
