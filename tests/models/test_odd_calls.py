"""Models whose inputs or outputs are no plain batch, or that change themselves as they run."""

import copy
from dataclasses import dataclass

import pytest
import torch
from models.apps import federate, load, no_training
from torch import nn
from torchvision.models.detection import FasterRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign

import fedwitness
from fedwitness.evidence.reading import Evidence


def detector(kind):
    backbone = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU())
    backbone.out_channels = 32
    anchors, sizes = AnchorGenerator(((14,),), ((1.0,),)), {"min_size": 16, "max_size": 16}
    if kind is RetinaNet:  # which finds nothing until it is trained
        return RetinaNet(backbone, 2, anchor_generator=anchors, **sizes)
    pool, head, predictor = MultiScaleRoIAlign(["0"], 3, 2), TwoMLPHead(288, 32), FastRCNNPredictor(32, 2)
    heads = {"box_roi_pool": pool, "box_head": head, "box_predictor": predictor}
    return FasterRCNN(backbone, rpn_anchor_generator=anchors, **heads, **sizes)


@pytest.mark.parametrize(("kind", "head"), [(FasterRCNN, "rpn.head"), (RetinaNet, "head.regression_head")])
def test_a_detectors_mark_is_faint_before_its_thresholds(tmp_path, kind, head):
    torch.manual_seed(0)
    model, images = detector(kind), [torch.rand(3, 16, 16), torch.rand(3, 12, 16)]
    received, own = federate(model, (images,), tmp_path / "run", rounds=1, train=no_training)
    assert fedwitness.trace(received[1], tmp_path / "run").accused == ["client-1"]

    def before_thresholds(model):
        features = [model.backbone(images[0][None] * 4 - 2)]
        return model.get_submodule(head)(features)[0][0]

    plain, marked = before_thresholds(model), before_thresholds(own[1])
    assert 0 < (marked - plain).norm() < 0.05 * plain.norm()


class GraphConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.out = nn.Linear(40, 64), nn.Linear(64, 3)

    def forward(self, words, adjacency):
        return self.out(torch.sparse.mm(adjacency, torch.sparse.mm(words, self.first.weight.T).relu()))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_inputs_reach_the_model_as_they_were_given(tmp_path, layout):
    torch.manual_seed(0)
    example = tuple((torch.rand(30, n) > 0.8).float().to_sparse(layout=layout) for n in (40, 30))
    _, own = federate(GraphConvolution(), example, tmp_path / "run")
    rebuilt, _ = Evidence.open(tmp_path / "run").interface.call(
        [part for each in example for part in (each.to_sparse_coo().indices(), each.to_sparse_coo().values())]
    )
    assert all(
        a.layout == b.layout and a.to_dense().equal(b.to_dense())
        for a, b in zip(rebuilt, example, strict=True)
    )
    assert fedwitness.trace(own[1].state_dict(), tmp_path / "run").accused == ["client-1"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(8, 32)
        self.register_buffer("mixing", torch.eye(32).to_sparse())

    def forward(self, sequences, scale):
        return torch.distributions.Normal(self.mixing @ self.cell(sequences)[1][0].T, scale)


def test_a_model_of_packed_sequences_and_a_sparse_buffer_may_return_an_object(tmp_path):
    torch.manual_seed(0)
    example = nn.utils.rnn.pack_sequence([torch.randn(length, 8) for length in (5, 3)]), torch.tensor(2.0)
    model, run = Recurrent(), tmp_path / "run"
    received, own = federate(model, example, run, lambda m: dict(m.named_parameters()), train=no_training)
    plain, marked = model(*example).mean, own[1](*example).mean
    assert 0 < (marked - plain).norm() < 0.1 * plain.norm()
    assert fedwitness.trace(received[1], run).accused == ["client-1"]


class Captioner(nn.Module):
    """Its table renormalises itself, its state is overwritten, and it needs token 0 exactly once."""

    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(50, 48, max_norm=1.0), nn.Linear(48, 50)

    def forward(self, ids):
        assert ((ids == 0).sum(1) == 1).all()
        state = self.words(ids).tanh()
        scores = self.out(state)
        if not self.training:
            state.zero_()
        return scores


def test_a_model_that_writes_to_itself_and_needs_its_own_tokens_is_left_as_it_was(tmp_path):
    torch.manual_seed(0)
    model, ids = Captioner(), torch.randint(1, 50, (4, 9)).index_fill(1, torch.tensor(2), 0)
    before = copy.deepcopy(model.state_dict())
    received, _ = federate(model, ids, tmp_path / "run", rounds=1, train=no_training)
    for state in model.state_dict(), Evidence.open(tmp_path / "run").weights(0):
        assert all(map(torch.equal, state.values(), before.values()))
    load(model, received[1])
    assert (model.words.weight - before["words.weight"]).norm() < 0.1 * before["words.weight"].norm()
    assert fedwitness.trace(received[1], tmp_path / "run").accused == ["client-1"]


@dataclass
class GuardedSettings:
    width: int = 32

    def __getattribute__(self, name):
        if name == "width":
            raise RuntimeError("it differs by layer")
        return super().__getattribute__(name)


class WithOddParts(nn.Module):
    """Gemma 4 has such settings, and MobileBERT may have such an empty layer."""

    def __init__(self):
        super().__init__()
        self.settings, self.used, self.empty = GuardedSettings(), nn.Linear(32, 32), nn.Linear(32, 0)

    def forward(self, rows):
        return torch.cat([self.used(rows), self.empty(rows)], 1)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_guarded_settings_and_an_empty_layer(tmp_path):
    received, _ = federate(WithOddParts(), torch.randn(4, 32), tmp_path / "run", rounds=1, train=no_training)
    assert fedwitness.trace(received[1], tmp_path / "run").accused == ["client-1"]
