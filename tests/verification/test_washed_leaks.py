"""Leaks that were washed, on a plain, a normalised and a residual network."""

import pytest
import torch
from federations import federate
from runs import small_settings
from safetensors.torch import load_file
from torch import nn

from fedwitness import release
from fedwitness.models.builtin import PreActivationBlock
from fedwitness.research.attacks.removal.catalogue import apply_attack
from fedwitness.verification.trace import Verifier


def normalised():
    return nn.Sequential(
        *(nn.Conv2d(1, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(12, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(24 * 9, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)),
    )


def residual():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, 2, 1, bias=False),
        *(PreActivationBlock(16, 16, 1, False), PreActivationBlock(16, 32, 2, False)),
        *(nn.BatchNorm2d(32), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )


@pytest.fixture(scope="module", params=[None, normalised, residual], ids=["plain", "normalised", "residual"])
def federation(request, tmp_path_factory):
    torch.manual_seed(0)
    model = request.param and request.param()
    settings = small_settings(rounds=2, clients={"count": 6}, data={"train_limit": 720})
    held = federate(settings, tmp_path_factory.mktemp("washed") / "run", model)
    # Networks as small as the last two score little, so their leaks are releases, which pay no allowance.
    leaks = [held.last(index) for index in range(3)]
    if model:
        paths = (
            release(held.run, f"client-{i}", held.run.parent / "c.safetensors", model=model) for i in range(3)
        )
        leaks = [{name: tensor.clone() for name, tensor in load_file(path).items()} for path in paths]
    return held, Verifier(held.run, model=model, device="cpu"), leaks


@pytest.mark.parametrize("edit", ["permute", "rescale", "add-units", "split-units", "disguise"])
def test_edits_that_keep_the_function_keep_the_score(federation, edit):
    held, verifier, leaks = federation
    edited = verifier.trace(apply_attack(edit, held.leaker(), leaks[:1]))
    assert (edited.accused, edited.round) == (["client-0"], 2)
    kept = edited.clients[0].score + edited.clients[0].allowance
    assert kept > 0.8 * verifier.trace(leaks[0]).clients[0].score


@pytest.mark.parametrize(
    "steps",
    [
        [("fine-tune", {"epochs": 2, "lr": 0.15})],
        [("fine-tune", {"epochs": 2, "lr": 0.005, "optimizer": "adam"}), ("disguise", {})],
        [("prune-layers", {"strength": 0.9, "epochs": 2})],
        [("quantise", {"strength": 4}), ("permute", {})],
        [("remove-units", {"strength": 0.3})],
        [("reinitialise", {"strength": 2, "epochs": 2}), ("permute", {})],
        [("overwrite", {})],
        [("low-rank", {"strength": 0.5})],
    ],
    ids=lambda steps: "+".join(name for name, _ in steps),
)
def test_washing_leaves_the_mark(federation, steps):
    held, verifier, leaks = federation
    state = leaks[0]
    for name, options in steps:
        state = apply_attack(name, held.leaker(), [state], **options)
    assert verifier.trace(state).accused == ["client-0"]


@pytest.mark.parametrize("way", ["mean", "median", "mix-weights"])
def test_every_member_of_a_coalition_is_named(federation, way):
    held, verifier, leaks = federation
    verdict = verifier.trace(apply_attack(way, held.leaker(), leaks))
    assert sorted(verdict.accused) == ["client-0", "client-1", "client-2"]


@pytest.mark.parametrize("federation", [None], indirect=True)
def test_copies_of_different_rounds_are_both_named(federation):
    held, verifier, _ = federation
    verdict = verifier.trace(apply_attack("mean", held.leaker(), [held.last(1), held.sent["client-4", 1]]))
    assert {client.name: client.round for client in verdict.clients[:2]} == {"client-1": 2, "client-4": 1}
    assert len(verdict.accused) == 2


@pytest.mark.parametrize("federation", [None], indirect=True)
def test_infinities_in_a_dead_unit_hide_nothing(federation):
    _, verifier, leaks = federation
    leak = {name: tensor.clone() for name, tensor in leaks[0].items()}
    leak["fc.bias"][0], leak["fc.weight"][1, :5] = -torch.inf, torch.nan
    assert verifier.trace(leak).accused == ["client-0"]


def test_the_round_is_found(federation):
    held, verifier, _ = federation
    assert [verifier.trace(held.trained["client-3", number]).round for number in (1, 2)] == [1, 2]


def test_the_unmarked_model_accuses_nobody(federation):
    held, verifier, _ = federation
    verdict = verifier.trace(held.globals[-1])
    assert (verdict.verdict, verdict.accused, verdict.round) == ("inconclusive", [], None)
    assert any("unmarked model of round 2" in note for note in verdict.notes)


@pytest.mark.parametrize("fill", [0.0, 1.0, 1e-38, 3e38])
def test_degenerate_weights_accuse_nobody(federation, fill):
    held, verifier, _ = federation
    flat = {name: torch.full_like(t, fill) if t.ndim > 1 else t for name, t in held.last().items()}
    assert verifier.trace(flat).verdict == "no-match"
