"""Models whose state_dict holds complex tensors, or what is no tensor at all."""

import pytest
import torch
from models.apps import federate
from safetensors.torch import load_file
from torch import nn

import fedwitness
from fedwitness.evidence.entries import Drop
from fedwitness.evidence.reading import Evidence
from fedwitness.models.plain import hide_extra_state, paired, plain


class Fourier(nn.Module):
    """Real layers around complex factors, in a list, and a complex buffer."""

    def __init__(self):
        super().__init__()
        self.lift, self.out = nn.Linear(2, 24), nn.Linear(24, 1)
        self.factors = nn.ParameterList([torch.randn(6, 24, 24, dtype=torch.complex64) / 24])
        self.register_buffer("phase", torch.polar(torch.ones(6, 1), torch.arange(6.0)[:, None]))

    def forward(self, x):
        waves = torch.fft.rfft(self.lift(x), dim=1)[:, :6] * self.phase
        return self.out(
            torch.fft.irfft(torch.einsum("bmi,mio->bmo", waves, self.factors[0]), 16, dim=1).tanh()
        )


class AllComplex(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = (nn.Linear(*sizes, dtype=torch.complex64) for sizes in ((16, 96), (96, 32)))

    def forward(self, x):
        return self.last(self.first(torch.view_as_complex(x)).tanh()).abs()


class Versioned(nn.Sequential):
    def __init__(self, extra):
        super().__init__(nn.Flatten(), nn.Linear(32, 96), nn.ReLU(), nn.Linear(96, 4))
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def tensors(model):
    return {name: each for name, each in model.state_dict().items() if torch.is_tensor(each)}


@pytest.mark.parametrize("kind", [Fourier, AllComplex])
def test_complex_weights_are_trained_marked_released_and_traced(kind, tmp_path):
    torch.manual_seed(0)
    model, example, run = kind(), torch.randn(8, 16, 2), tmp_path / "run"
    _, own = federate(model, example, run)
    evidence = Evidence.open(run)
    assert not evidence.of_kind(Drop) and evidence.layout.marked_share > 0.9
    torch.save(own[1].state_dict(), tmp_path / "site.pt")
    assert fedwitness.trace(tmp_path / "site.pt", run).accused == ["client-1"]

    released = fedwitness.release(run, "client-2", tmp_path / "copy.safetensors", model=model)
    own[2].load_state_dict(state := load_file(released))
    assert {n: t.dtype for n, t in state.items()} == {n: t.dtype for n, t in model.state_dict().items()}
    assert fedwitness.trace(released, run).accused == ["client-2"]


def test_the_twin_computes_the_same_and_leaves_the_model_as_it_was():
    model, example = Fourier(), torch.randn(3, 16, 2)
    twin = plain(model)
    assert twin(example).equal(model(example)) and plain(twin) is twin
    assert set(paired(twin)) == {"factors.0", "phase"} and model.phase.is_complex()
    with pytest.raises(RuntimeError):
        twin(example[..., :1])
    assert twin.phase.shape == (6, 1, 2)


@pytest.mark.parametrize("extra", [{"version": 2}, None, torch.tensor([1, 2], dtype=torch.uint8)], ids=str)
def test_extra_state_stays_with_its_model(extra, tmp_path):
    torch.manual_seed(0)
    model, run = Versioned(extra), tmp_path / "run"
    _, own = federate(model, torch.randn(8, 16, 2), run, shared=tensors)
    assert not Evidence.open(run).of_kind(Drop) and "_extra_state" in model.state_dict()
    torch.save(own[1].state_dict(), tmp_path / "site.pt")
    assert fedwitness.trace(tmp_path / "site.pt", run).accused == ["client-1"]
    released = fedwitness.release(run, "client-2", tmp_path / "copy.safetensors", model=model)
    assert fedwitness.trace(released, run).accused == ["client-2"]


def test_a_built_in_site_loads_a_copy_without_extra_state_and_keeps_its_own():
    outer = hide_extra_state(nn.Sequential(Versioned({"version": 2})))
    outer.load_state_dict(state := outer.state_dict())
    assert all(map(torch.is_tensor, state.values())) and outer[0].extra == {"version": 2}


def test_a_run_whose_messages_have_keys_of_their_own_resumes(tmp_path):
    def load(model, state):
        model[3].load_state_dict(state)

    for rounds in (1, 2):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(32, 96), nn.ReLU(), nn.Linear(96, 8))
        federate(model, torch.randn(8, 32), tmp_path, lambda m: m[3].state_dict(), load, rounds, resume=True)
    evidence = Evidence.open(tmp_path)
    assert evidence.latest.round == 2 and not evidence.of_kind(Drop)
