"""Mixtures of experts: every expert carries the code, however seldom the anchors reach it."""

import copy

import pytest
import torch
from models.apps import federate, load, no_training
from models.zoo import keywords, mixtral
from torch import nn

import fedwitness
from fedwitness.evidence.checking import check_everything
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.run_folder import RunFolder


class Mixture(nn.Module):
    """The last expert gets only inputs whose first value is negative."""

    def __init__(self, calls_idle):
        super().__init__()
        self.calls_idle, self.router, self.out = calls_idle, nn.Linear(32, 3), nn.Linear(32, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)) for _ in range(4)
        )

    def forward(self, x):
        shares, chosen = self.router(x - 0.5).softmax(1).max(1)
        chosen, mixed = chosen.where(x[:, 0] >= 0, 3), torch.zeros_like(x)
        for at, expert in enumerate(self.experts):
            if len(rows := (chosen == at).nonzero()[:, 0]) or self.calls_idle:
                mixed = mixed.index_add(0, rows, expert(x[rows]) * shares[rows, None])
        return self.out(mixed)


@pytest.mark.parametrize("calls_idle", [False, True])
def test_an_expert_that_no_anchor_reaches_is_marked_as_faintly_as_the_others(tmp_path, calls_idle):
    torch.manual_seed(0)
    model, run = Mixture(calls_idle), tmp_path / "run"
    received, _ = federate(model, None, run, rounds=1, train=no_training, input_shape=(32,))
    amplitudes = Evidence.open(run).amplitudes[0]
    assert 0 < amplitudes["experts.3.0"] < 2 * max(amplitudes[f"experts.{at}.0"] for at in range(3))
    load(marked := copy.deepcopy(model), received[1])
    unseen = torch.rand(64, 32) * torch.tensor([-1.0] + [1.0] * 31)
    assert (marked(unseen) - model(unseen)).norm() < 0.1 * model(unseen).norm()
    idle_alone = model.state_dict() | {n: t for n, t in received[1].items() if n.startswith("experts.3")}
    assert fedwitness.trace(idle_alone, run).accused == ["client-1"]


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_stacked_experts_alone_give_a_verdict(tmp_path, kind):
    torch.manual_seed(0)
    model, run = mixtral(kind), tmp_path / "run"
    _, own = federate(model, keywords(), run)
    assert Evidence.open(run).layout.marked_share > 0.98
    check_everything(RunFolder.open(run))
    experts = {name: t for name, t in own[1].state_dict().items() if ".experts." in name}
    assert fedwitness.trace(model.state_dict() | experts, run).accused == ["client-1"]
