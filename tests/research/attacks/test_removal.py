"""Each attack does what its name says, and the command applies it to files."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn

from fedwitness.evidence.reading import Evidence
from fedwitness.research.attacks.removal.catalogue import ATTACKS, apply_attack
from fedwitness.research.attacks.removal.cleanse import anomaly_index, neural_cleanse
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.research.attacks.removal.workshop import Workshop
from fedwitness.settings.task import TrainingSettings

WEIGHTS = ["conv1.weight", "conv2.weight", "fc.weight", "head.weight"]


@pytest.fixture(scope="module")
def workshop(shared_run):
    return Workshop(Evidence.open(shared_run))


@pytest.fixture(scope="module")
def state(shared_run, workshop):
    """Trained from the seeded start, since the run's later models vary with its keys and noise."""
    return apply_attack(
        "fine-tune", workshop.leaker, [Evidence.open(shared_run).weights(0)], epochs=6, lr=0.02
    )


@pytest.fixture
def attack(workshop, state):
    return lambda name, copies=None, **options: apply_attack(
        name, workshop.leaker, copies or [state], **options
    )


def flat(state):
    return torch.cat([state[name].flatten() for name in WEIGHTS])


def similarity(first, second):
    return float(torch.cosine_similarity(first.flatten(), second.flatten(), 0))


def constant(state, value):
    return {name: torch.full_like(tensor, value) for name, tensor in state.items()}


def test_pruned_weights_are_the_smallest_and_stay_zero_through_retraining(attack, state):
    pruned, retrained = flat(attack("prune", strength=0.9)), flat(attack("prune", strength=0.9, epochs=1))
    assert float((pruned == 0).float().mean()) == pytest.approx(0.9, abs=1e-3)
    assert flat(state)[pruned == 0].abs().max() <= pruned[pruned != 0].abs().min()
    assert torch.equal(retrained == 0, pruned == 0)
    assert not torch.equal(retrained, pruned)
    assert torch.equal(flat(attack("prune", strength=0)), flat(state))
    by_layer = attack("prune-layers", strength=0.5)
    assert [float((by_layer[name] == 0).float().mean()) for name in WEIGHTS] == pytest.approx(
        [0.5] * 4, abs=0.01
    )


def test_noise_has_the_level_asked_for(attack, state):
    weight = state["fc.weight"]
    assert float((attack("noise", strength=0.1)["fc.weight"] / weight).std()) == pytest.approx(0.1, rel=0.05)
    added = attack("additive-noise", strength=0.3)["fc.weight"] - weight
    assert float(added.std() / weight.std()) == pytest.approx(0.3, rel=0.05)


def test_quantising_and_truncating_leave_few_levels_and_directions(attack, state):
    rounded, truncated = attack("quantise", strength=4), attack("low-rank", strength=0.25)
    assert all(3 < len(rounded[name].unique()) <= 15 for name in WEIGHTS)
    assert similarity(flat(rounded), flat(state)) > 0.9
    assert [int(torch.linalg.matrix_rank(truncated[name].flatten(1))) for name in WEIGHTS[:3]] == [4, 8, 64]


def test_projection_drops_most_of_the_weights_and_keeps_the_predictions(attack, workshop, state):
    projected, leaker = attack("project", strength=0.999), workshop.leaker
    labels = [leaker.holding(each)(leaker.inputs(200)).argmax(1) for each in (state, projected)]
    assert (labels[0] == labels[1]).float().mean() > 0.9
    assert projected["fc.weight"].square().sum() < 0.5 * state["fc.weight"].square().sum()


def test_fresh_layers_owe_nothing_to_the_copy_or_the_starting_model(attack, state, shared_run):
    fresh, start = attack("reinitialise", strength=2, epochs=0), Evidence.open(shared_run).weights(0)
    assert [torch.equal(fresh[name], state[name]) for name in WEIGHTS] == [True, True, False, False]
    assert all(abs(similarity(fresh["fc.weight"], old["fc.weight"])) < 0.05 for old in (state, start))


@pytest.mark.parametrize(("name", "keeps_weights"), [("knockoff", True), ("distil", False)])
def test_extraction_learns_from_the_copy_and_not_from_the_labels(workshop, state, name, keeps_weights):
    leaker = workshop.leaker
    unlabelled = Leaker(leaker.model, leaker.x, torch.zeros_like(leaker.y), leaker.training)
    stolen = apply_attack(name, unlabelled, [state], epochs=4, lr=2e-3, optimizer="adam")
    assert workshop.score(stolen) > 0.6 * workshop.score(state) > 0.15
    assert (similarity(flat(stolen), flat(state)) > 0.3) == keeps_weights


def test_overwriting_adds_a_new_mark_each_time(attack, workshop, state):
    first, second = attack("overwrite"), attack("overwrite")
    assert abs(similarity(flat(first) - flat(state), flat(second) - flat(state))) < 0.5
    assert not torch.equal(flat(first), flat(state))
    assert workshop.score(first) == pytest.approx(workshop.score(state), abs=0.15)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("mean", [1, 2, 9], {4}),
        ("median", [1, 2, 9], {2}),
        ("median", [1, 2, 4, 9], {3}),
        ("mix-weights", [1, 2, 9], {1, 2, 9}),
        ("difference", [1, 3, 9], {16}),
        ("subtract-start", [1, 3, 9], {7}),
    ],
)
def test_combinations(attack, state, name, values, expected):
    combined = attack(name, [constant(state, value) for value in values])
    assert set(combined["fc.weight"].unique().tolist()) == expected


def test_mixed_layers_are_whole(attack, state):
    mixed = attack("mix-layers", [constant(state, value) for value in (1, 2, 3)])
    assert [tensor.unique().item() for tensor in mixed.values()] == [1, 1, 2, 2, 3, 3, 1, 1]


def test_neural_cleanse_finds_a_planted_one_pixel_trigger():
    torch.manual_seed(0)
    model, y = nn.Sequential(nn.Flatten(), nn.Linear(64, 8, bias=False)), torch.arange(64) % 8
    rows = torch.eye(8).repeat_interleave(8, 1)  # class k is a lit row k
    images = rows[y].view(-1, 1, 8, 8).clone()
    images[..., 0, 0] = 0
    clean = {"1.weight": rows * torch.empty(8, 1).uniform_(0.98, 1.02)}  # alike, so only 5 stands out
    backdoored = {"1.weight": clean["1.weight"].clone()}
    backdoored["1.weight"][5, 0] = 40
    leaker = Leaker(model, images, y, TrainingSettings())
    found = neural_cleanse(leaker, backdoored, steps=300)
    assert min(found.mask_sizes) == found.mask_sizes[5] < 1.5
    assert found.anomaly_index > max(2, neural_cleanse(leaker, clean, steps=300).anomaly_index)
    assert anomaly_index(torch.tensor([1.0, 9, 10, 11, 12])) == pytest.approx(9 / 1.4826)


def test_command_chains_attacks_through_files(cli, shared_run, tmp_path):
    wide, tuned = tmp_path / "wide.safetensors", tmp_path / "tuned.safetensors"
    copy, source = shared_run / "global.safetensors", ("--run", shared_run)
    report = json.loads(cli("attack", "disguise", copy, "--out", wide, *source, "--json").out)
    assert report["accuracy"] == pytest.approx(report["accuracy_before"], abs=0.011)
    outcome = cli("attack", "fine-tune", wide, "--out", tuned, *source, "--epochs", 1, "--client", 2)
    assert (outcome.code, "Accuracy went from" in outcome.out) == (0, True)
    before, after = (safetensors.torch.load_file(path)["fc.weight"] for path in (wide, tuned))
    assert len(before) == len(after) > 256
    assert not torch.equal(before, after)


def test_command_takes_the_model_from_a_configuration(cli, shared_run, tmp_path):
    config, out = tmp_path / "run.toml", tmp_path / "out.safetensors"
    config.write_text('[data]\nname = "fashion-mnist-sample"\nsize = 12\ntest_limit = 20\n')
    assert (
        cli("attack", "quantise", shared_run / "global.safetensors", "--out", out, "--config", config).code
        == 0
    )
    assert len(safetensors.torch.load_file(out)["fc.weight"].unique()) <= 255


def test_command_lists_every_attack(cli):
    listed = [line.split()[0] for line in cli("attack", "--list").out.splitlines()]
    assert listed[1:] == [*ATTACKS, "neural-cleanse", "frame"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["prun"], "Did you mean prune"),
        (["mean"], "at least two"),
        (["prune", "--strength", "90"], "from 0 to 1"),
        (["prune", "--strength", "nan"], "from 0 to 1"),
        (["quantise", "--strength", "2.5"], "whole number"),
        (["permute", "--strength", "1"], "no strength"),
        (["permute", "--lr", "0.1"], "one epoch"),
        (["fine-tune", "--lr", "0"], "positive"),
        (["fine-tune", "--lr", "1e30", "--epochs", "1"], "diverged"),
        (["fine-tune", "--client", "4"], "from 0 to 3"),
        (["fine-tune", "--config", "run.toml"], "exactly one"),
        (["neural-cleanse"], "writes no file"),
    ],
)
def test_command_refuses_and_writes_nothing(cli, shared_run, tmp_path, arguments, cause):
    name, *options = arguments
    out = tmp_path / "out.safetensors"
    outcome = cli(
        "attack", name, shared_run / "global.safetensors", "--out", out, "--run", shared_run, *options
    )
    assert (outcome.code, cause in outcome.err, out.exists()) == (2, True, False), outcome.err


def test_command_never_overwrites_evidence(cli, run):
    before = (run / "ledger.jsonl").read_bytes()
    outcome = cli(
        "attack", "permute", run / "global.safetensors", "--out", run / "ledger.jsonl", "--run", run
    )
    assert (outcome.code, (run / "ledger.jsonl").read_bytes()) == (2, before)
