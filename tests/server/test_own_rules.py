"""A user's own rule: what it is given, what a resume does, and that nothing it does can frame a client."""

import textwrap

import pytest
import torch
from models.apps import federate
from runs import SMALL
from server.test_noise import WEIGHT, changes, play
from torch import nn

import fedwitness
from fedwitness.defences.notices import run_notices
from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.models.factory import forget_modules
from fedwitness.randomness import _seeded
from fedwitness.server.opening import open_run
from fedwitness.server.rules.table import rule_for
from fedwitness.server.training_round import TrainingRound
from fedwitness.settings import parse_settings
from fedwitness.tensors import norm
from fedwitness.theorem.accounts import Accounts

MEAN = "return round.weights / round.weights.sum() @ round.updates"
MOMENTUM = """
round.state["v"] = beta * round.state.get("v", 0) + round.updates.mean(0) + 1e-4 * torch.randn(1)
return round.state["v"]
"""
EXACT = {"watermark": {"enabled": False}, "model": {"name": "softmax"}}


@pytest.fixture
def write(tmp_path):
    def write(body):
        source = f"import torch\nKEPT = {{}}\ndef rule(round, beta=0.5):\n{textwrap.indent(body, '    ')}\n"
        (tmp_path / "mine.py").write_text(source)

    return write


@pytest.fixture
def configured(tmp_path):
    def configured(aggregation=None, **tables):
        own = {"aggregation": {"rule": "mine:rule"} | (aggregation or {})}
        data = SMALL["data"] | {"train_limit": 120, "test_limit": 40}
        return parse_settings(SMALL | {"data": data} | own | tables, tmp_path)

    return configured


@pytest.fixture
def start(tmp_path, configured):
    opened = []

    def start(**aggregation):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 3))
        settings = configured({"update_clip": 10.0, "model_clip": "off", "noise": 0.001} | aggregation)
        opened.append(open_run(tmp_path / str(len(opened)), settings, model, (40,), 3))
        return opened[-1]

    yield start
    for issuer in opened:
        issuer.run.close()


@pytest.mark.parametrize(
    ("built_in", "body"),
    [
        ("fedavg", MEAN),
        (
            "median",
            "return {n: torch.stack([u[n] for u in round.by_name]).median(0)[0] for n in round.by_name[0]}",
        ),
    ],
)
def test_a_built_in_rule_written_again_gives_its_step_and_its_mu(start, write, built_in, body):
    write(body)
    results = []
    for rule in (built_in, "mine:rule"):
        with _seeded("twins"):
            results.append(
                play(start(rule=rule, resembles=built_in, weights="examples"), changes(5), [1, 2, 3, 4, 5])
            )
    (theirs, disclosed), (ours, own) = results
    torch.testing.assert_close(ours, theirs)
    assert all(mu <= own.mu[client] + 0.011 < 1.3 * mu for client, mu in disclosed.mu.items())


def test_a_rule_can_train_the_rounds_model_and_cannot_harm_it(start, write):
    write("model = round.model()\nmodel[0].weight.data += 0.25\nreturn round.update_of(model)")
    issuer = start(noise=1e-7)
    for _ in range(2):
        step, _ = play(issuer, changes(2))
        assert norm(step.values()) == pytest.approx(0.25 * (64 * 40) ** 0.5, rel=1e-4)
        assert step[WEIGHT].mean() == pytest.approx(0.25, rel=1e-4)


# Each looks like a mean in round 1, and lets the victim's update out, much enlarged, where it is not asked.
SMUGGLERS = {
    "in its state": "kept = round.state",
    "in its module": "kept = KEPT",
    "in a file": "kept = torch.load(__file__ + '.pt') if round.number > 1 else {}",
}
LATER = """
if round.number == 1:
    kept["update"] = round.updates[0].clone()
    torch.save(dict(kept), __file__ + ".pt")
    return round.updates.mean(0)
for each in round.by_name:  # so that a stand-in made of these would be the step itself
    for tensor, part in zip(each.values(), kept["update"].split([t.numel() for t in each.values()])):
        tensor.copy_(300 * part.view_as(tensor))
return 300 * kept["update"]
"""


@pytest.mark.parametrize("resembles", [None, "fedavg"])
@pytest.mark.parametrize("hiding", SMUGGLERS)
def test_a_rule_that_lets_a_code_out_in_a_later_round_frames_nobody(start, write, hiding, resembles):
    write(SMUGGLERS[hiding] + LATER)
    issuer = start(resembles=resembles)
    run, first, round = issuer.run, issuer.reference, TrainingRound(issuer, 1, rule_for(issuer))
    copy, other = round.copy_for("c0"), round.copy_for("c1")
    code = {name: copy[name] - first[name] for name in first}
    size = 0.004 / norm(code.values())  # the victim's update is its code, too faint to show under the noise
    round.accept("c0", {name: copy[name] + size * code[name] for name in copy}, 100)
    round.accept("c1", other, 100)
    round.finish(lambda _: None)
    step, _ = play(issuer, [None, {}])
    forgery = {name: first[name] + step[name] * norm(code.values()) / norm(step.values()) for name in first}

    verdict = fedwitness.trace(forgery, run.folder)
    (victim,) = (each for each in verdict.clients if each.name == "c0")
    assert verdict.accused == [] and "accuses nobody" in " ".join(verdict.notes)
    if resembles:  # the forgery is good: charged for its own round alone, the victim would be named
        assert victim.score + victim.allowance > Accounts(run).of_round("c0", 1, 0).needs(verdict.threshold)


@pytest.mark.parametrize("resembles", [None, "fedavg"])
def test_only_a_rule_that_gives_a_sensitivity_gets_the_theorem(start, write, resembles):
    write(MOMENTUM.replace("1e-4", "1e-6"))
    issuer = start(resembles=resembles, noise=0.003)
    round = TrainingRound(issuer, 1, rule_for(issuer))
    copies = {f"c{at}": round.copy_for(f"c{at}") for at in range(3)}
    for (name, copy), change in zip(copies.items(), changes(3, 1e-4), strict=True):
        round.accept(name, copy | {WEIGHT: copy[WEIGHT] + change[WEIGHT]}, 100)
    round.finish(lambda _: None)
    play(issuer, changes(3, 1e-4, seed=1))

    def named(state):
        verdict = fedwitness.trace(state, issuer.run.folder)
        return [(each.name, each.basis) for each in verdict.clients if each.name in verdict.accused]

    def worn(state):
        return {name: tensor.half().float() for name, tensor in state.items()}

    assert named(worn(copies["c1"])) == [("c1", "proved")] * bool(resembles)
    assert named(copies["c1"]) == [("c1", "proved" if resembles else "conditional")]
    assert named(worn(issuer.issue("c2", 2, "release"))) == [("c2", "proved")]
    assert ("gives no sensitivity" in " ".join(run_notices(issuer.run))) != bool(resembles)


def test_a_rule_with_no_sensitivity_does_not_get_more_noise(start, write):
    write(MEAN)
    issuer = start(noise="auto")
    first, second = (play(issuer, changes(3, 1e-5))[1].noise for _ in range(2))
    assert second == pytest.approx(first, rel=0.3)


def test_a_resume_gives_the_unbroken_runs_model_and_refuses_other_code(tmp_path, write, configured):
    def simulate(folder, rounds):
        settings = configured({"noise": "off", "options": {"beta": 0.9}}, rounds=rounds, **EXACT)
        return Evidence.open(fedwitness.simulate(settings, tmp_path / folder, resume=True)).latest.digest

    body = "KEPT['calls'] = KEPT.get('calls', 0) + 1\nassert KEPT['calls'] <= round.number" + MOMENTUM
    write(body)
    whole, _ = simulate("whole", 3), simulate("parts", 2)
    write(body.replace("beta *", "-beta *"))
    with pytest.raises(InputError, match=r"started with another aggregation/mine\.py"):
        simulate("parts", 3)
    write(body + "# a remark")
    state = tmp_path / "parts/secrets/aggregation.rule-state/000002.pt"
    kept = state.read_bytes()
    state.write_bytes(kept[:100])
    with pytest.raises(InputError, match=r"000002\.pt is missing or damaged"):
        simulate("parts", 3)
    state.write_bytes(kept)
    assert simulate("parts", 3) == whole


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 / 0", r"failed: ZeroDivisionError: division by zero \(mine.py, line 5\)"),
        ("raise SystemExit(0)", "failed: SystemExit"),
        ("return None", "returned None, and not a vector of 2,819 real numbers"),
        ("return round.updates", r"returned a tensor of float32 and shape \(2, 2819\)"),
        ("return round.updates[0].numpy()", "type ndarray"),
        ("return round.updates[0].long()", "tensor of int64"),
        ("return round.updates[0] / 0", "not finite"),
        ("return round.updates[0].double() + 1e300", "not finite"),
        ("return {'0.weight': round.updates[0]}", "differ from an update's in 0.bias, 2.bias"),
        ("return round.by_name[0] | {'0.bias': torch.zeros(3)}", r"for 0.bias, of shape \(64,\)"),
        ("round.state['f'] = lambda: 1", "cannot be stored"),
        ("round.state['a'] = round.updates.numpy()", "cannot be stored"),
        ("round.state = {}", "has no setter"),
    ],
)
def test_a_failure_names_the_rule_and_loses_nothing(start, write, line, cause):
    write(f"if KEPT.pop('fail', 0):\n    {line}\nKEPT['fail'] = round.number == 1{MOMENTUM}")
    issuer = start()
    play(issuer, changes(2))
    with pytest.raises(InputError, match=f"aggregation.rule mine:rule .*{cause}"):
        play(issuer, changes(2))
    assert Evidence.open(issuer.run.folder).latest.round == 1
    play(issuer, changes(2))
    assert issuer.run.latest.round == 2


@pytest.mark.parametrize(
    ("aggregation", "tables", "cause"),
    [
        ({"rule": "medain"}, {}, 'or your own "MODULE:NAME" .*did you mean "median"'),
        ({"rule": "mine.py:rule"}, {}, "leave out the .py"),
        ({"rule": "mine:other"}, {}, "has no attribute 'other'"),
        ({"options": {"betta": 1}}, {}, "unexpected keyword argument 'betta'"),
        ({"options": {"beta": float("inf")}}, {}, "no date, inf or nan"),
        ({"secure": True}, {}, "must see each update"),
        ({}, {"privacy": {"epsilon": 8}}, "cannot keep its promise"),
    ],
)
def test_a_rule_that_cannot_run_is_refused_before_a_folder_is_made(
    tmp_path, write, configured, aggregation, tables, cause
):
    write(MEAN)
    with pytest.raises(InputError, match=cause):
        fedwitness.simulate(configured(aggregation, **tables), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_no_reader_imports_the_rule_and_no_certificate_vouches_for_it(cli, tmp_path, write, configured):
    write(MEAN)
    settings = configured(
        {"update_clip": 1.0}, rounds=1, model={"name": "softmax"}, clients={"count": 3, "groups": 3}
    )
    groups = fedwitness.simulate(settings, tmp_path / "run")
    run = groups / "groups/0-of-3"
    assert (run / "code/aggregation/mine.py").read_bytes() == (tmp_path / "mine.py").read_bytes()
    (tmp_path / "mine.py").unlink()
    forget_modules(tmp_path)
    copy = fedwitness.release(run, "client-0", tmp_path / "copy.safetensors")
    for command in (["status"], ["ledger", "verify"], ["trace", copy, "--run"]):
        assert cli(*command, run).code == 0
    for folder in (run, groups):
        found = fedwitness.certify_run(
            folder, sampling=fedwitness.Sampling(samples=10), examples=2
        ).certificates
        assert found and all("mine:rule ran inside the server" in each.obstacles[0] for each in found)
    (run / "code/aggregation/mine.py").write_text("")
    assert cli("ledger", "verify", run).code == 4


def test_a_wrapped_app_aggregates_by_it_too(tmp_path, write):
    write("return torch.full_like(round.updates[0], round.number / 100)")
    model = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 1))
    own = {"aggregation": {"rule": "mine:rule", "folder": tmp_path, "noise": 1e-6}}
    federate(model, torch.randn(8, 40), tmp_path / "run", settings=own)
    run = Evidence.open(tmp_path / "run")
    moved = run.weights(run.latest.model)[WEIGHT] - run.weights(0)[WEIGHT]
    torch.testing.assert_close(moved, torch.full_like(moved, 0.03))
