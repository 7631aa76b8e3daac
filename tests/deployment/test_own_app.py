"""A user's own Flower app: what its kits hold, what `doctor` sees, and the faults of a deployment."""

import json
import shutil
import textwrap

import pytest
from deployment.federations import PATIENCE, deploy_app, in_background, start_app_site, wait_until
from deployment.hand_node import HandNode
from flwr.app import MetricRecord

from fedwitness import load_settings, simulate
from fedwitness.deployment.common.kit import Kit
from fedwitness.deployment.coordinator import quorum
from fedwitness.deployment.coordinator.serving import serve
from fedwitness.deployment.coordinator.status import status
from fedwitness.deployment.provisioning.folder import provision, revoke
from fedwitness.deployment.site.node_state import NodeState
from fedwitness.deployment.site.supernode import free_port
from fedwitness.errors import InputError
from fedwitness.evidence.checking import check_everything
from fedwitness.evidence.entries import Drop, Revocation
from fedwitness.evidence.reading import Evidence
from fedwitness_benchmarks.lab import OWN_APP, open_lab

pytestmark = pytest.mark.filterwarnings("ignore:GitWildMatchPattern")  # from Flower's bundler

PROJECT = """
[project]
dependencies = ["torch"]

[tool.flwr.app]
components = {serverapp = "tiny:server", clientapp = "tiny:client"}
config = {rounds = 2}
"""
CODE = """
import time

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

from fedwitness import WitnessStrategy

server, client, failures = ServerApp(), ClientApp(), []


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 3))


@server.main()
def main(grid, context):
    model, strategy = Net(), FedAvg(fraction_evaluate=0)
    strategy = WitnessStrategy(strategy, model, example=torch.randn(8, 40))
    strategy.start(grid, ArrayRecord(model.state_dict()), context.run_config["rounds"])


@client.train()
def train(message, context):
    assert set(message.content) == {"arrays", "config"}
    if len(failures) < context.node_config.get("failures", 0):
        failures.append(1)
        raise RuntimeError("patient 4711")
    if message.content["config"]["server-round"] == context.node_config.get("slow-in"):
        time.sleep(context.node_config["seconds"])
    arrays = {name: 1.01 * t for name, t in message.content["arrays"].to_torch_state_dict().items()}
    content = RecordDict({"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": 5})})
    return Message(content, reply_to=message)
"""


class Project:
    """An app whose configuration, federation and run all lie in its own folder."""

    def __init__(self, folder, tables="", sites="ab"):
        self.folder, self.fed, self.run, self.config = (
            folder,
            folder / "fed",
            folder / "run",
            folder / "f.toml",
        )
        (folder / "pyproject.toml").write_text(PROJECT)
        (folder / "tiny.py").write_text(CODE)
        self.config.write_text(f'seed = 4711\ndevice = "cpu"\n[app]\npath = "."\n{textwrap.dedent(tables)}')
        provision(self.settings, self.fed, f"127.0.0.1:{free_port()}", sites)

    @property
    def settings(self):
        return load_settings(self.config)

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def serve(self, **keywords):
        return in_background(serve, self.settings, self.fed, self.run, **keywords)

    def join(self, name, **node_config):
        return start_app_site(self.fed / "kits" / name, node_config)


SIMULATED = '[clients]\ncount = 2\n[simulation]\nbackend = "inline"\n'


def test_a_kit_holds_the_code_and_what_is_included_but_no_secret(tmp_path, caplog):
    (tmp_path / "labels.json").write_text("[]")
    (tmp_path / "patients.csv").write_text("name")
    project = Project(tmp_path, 'include = ["*.json"]\n' + SIMULATED)
    simulate(project.settings, project.run)
    provision(project.settings, project.fed)
    kit = project.fed / "kits/a/app"
    assert {path.name for path in kit.rglob("*")} == {"tiny.py", "pyproject.toml", "labels.json"}
    assert "'patients.csv'" in caplog.text


def test_a_kit_lacks_what_the_app_keeps_from_flower(tmp_path):
    project = Project(tmp_path)
    private = ["local.py", "server/holdout.py", "conf/my_key.yaml", "pkg/token.py", "notes/plan.py"]
    for name in [*private, "conf/lr.yaml", "pkg/net.py", "start.npz"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".gitignore").write_text("local.py\n*_key.yaml\n*.npz\n")
    (tmp_path / "pkg/.gitignore").write_text("/token.py")
    rules = 'fab-include = ["/*.py", "pkg/**", "server/**"]\nfab-exclude = ["server/**"]\n'
    project.edit("pyproject.toml", "config =", f"{rules}config =")
    project.edit("pyproject.toml", "2}\n", '2}\n[tool.flwr.federations.ours]\naddress = "intranet"\n')
    project.edit("f.toml", 'path = "."', 'path = "."\ninclude = ["conf/*.yaml", "start.npz"]')
    provision(project.settings, project.fed)
    kit = project.fed / "kits/a/app"
    held = {path.relative_to(kit).as_posix() for path in kit.rglob("*.*")}
    assert held == {"tiny.py", "pyproject.toml", "conf/lr.yaml", "pkg/net.py", "start.npz"}
    assert "intranet" not in (kit / "pyproject.toml").read_text()
    assert "/fed/" in (tmp_path / ".gitignore").read_text().split()
    project.edit("f.toml", "start.npz", "*.npz")
    with pytest.raises(InputError, match="by its full name"):
        provision(project.settings, project.fed)


def test_doctor_names_a_missing_dependency(tmp_path, cli):
    project = Project(tmp_path)
    project.edit("pyproject.toml", '"torch"', '"torch", "no-such-thing>=2"')
    project.edit("tiny.py", "import time", "import no_such_module")
    provision(project.settings, project.fed)
    checks = {
        c["check"]: c for c in json.loads(cli("doctor", project.fed / "kits/a", "--json").out)["checks"]
    }
    assert (
        checks["dependencies"]["passed"] is False and "no-such-thing>=2" in checks["dependencies"]["detail"]
    )
    assert checks["app"]["passed"] is False and "no_such_module" in checks["app"]["detail"]


def test_doctor_fails_the_data_that_client_would_refuse(tmp_path, cli):
    kit = Project(tmp_path).fed / "kits/a"
    for name, passed in ("tiny.py", None), ("absent.npz", False):
        checks = json.loads(cli("doctor", kit, "--data", tmp_path / name, "--json").out)["checks"]
        assert [each["passed"] for each in checks if each["check"] == "data"] == [passed]


def test_an_app_that_looks_before_it_wraps_sees_its_sites(tmp_path):
    project, said = Project(tmp_path), []
    project.edit(
        "tiny.py", "    model, strategy =", "    raise SystemError(len(grid.get_node_ids()))\n    _ ="
    )
    server = project.serve(say=said.append)
    wait_until(lambda: "the app needs more sites (0 of 2): waiting for a, b" in said)
    for name in "ab":
        HandNode(Kit.open(project.fed / "kits" / name)).api.close()
    with pytest.raises(InputError, match="SystemError: 2"):
        server.result(PATIENCE)


def test_a_stale_kit_is_refused_until_its_update_is_copied_over_it(tmp_path, tmp_path_factory, cli):
    project = Project(tmp_path)
    kit = shutil.move(project.fed / "kits/a", tmp_path_factory.mktemp("site") / "kit")
    project.edit("pyproject.toml", "rounds = 2", "rounds = 1")
    project.edit("tiny.py", "ReLU", "Tanh")
    assert "hold no key" in cli("provision", project.config, "--out", project.fed).out
    server, other = project.serve(), project.join("b")
    wait_until(lambda: cli("doctor", kit, "--quick").code == 0)
    assert "not the code that the server runs" in cli("doctor", kit).out
    shutil.copytree(project.fed / "kits/a", kit, dirs_exist_ok=True)
    assert cli("client", kit, "--node-config", "failures=text").code == 2
    assert cli("client", kit, "--node-config", "failures=0 name='a b'").code == 0
    assert other.result(PATIENCE).exists()
    assert server.result(PATIENCE) == {}


def test_too_few_updates_a_straggler_and_a_revocation(tmp_path, monkeypatch):
    monkeypatch.setattr(quorum, "RETRY_SECONDS", 0)
    project = Project(tmp_path, "config.rounds = 3\n[deployment]\nround_timeout = 12\nmin_sites = 2", "abc")

    def between_rounds(checkpoint):
        if checkpoint.round == 2:
            revoke(project.fed, ["c"])
            wait_until(c.done)  # it hears of that only while the server runs

    server, a = project.serve(on_round=between_rounds), project.join("a", failures=2)
    wait_until(
        lambda: (project.run / "status.json").exists() and status(project.run)["waiting_for"] == ["b", "c"]
    )
    b, c = project.join("b", failures=2), project.join("c", **{"slow-in": 2, "seconds": 15})
    assert server.result(PATIENCE) == {} and a.result(PATIENCE) and b.result(PATIENCE)
    with pytest.raises(InputError):
        c.result(PATIENCE)
    run = Evidence.open(project.run)
    check_everything(run)
    rounds = [{part.client for part in each.contributions} for each in run.checkpoints if each.finishes_round]
    assert rounds == [{"a", "b", "c"}, {"a", "b"}, {"a", "b"}]
    reasons = sorted(drop.reason.partition(": ")[2] for drop in run.of_kind(Drop))
    assert reasons == ["RuntimeError at the site"] * 2 + ["no reply arrived in time"]
    assert [each.client for each in run.of_kind(Revocation)] == ["c"]


def test_an_app_that_wraps_nothing_sends_no_model(tmp_path):
    project = Project(tmp_path)
    project.edit("tiny.py", "strategy = WitnessStrategy(strategy, model, example=torch.randn(8, 40))", "")
    said = []
    server = project.serve(say=said.append)
    wait_until(lambda: said)
    for name in "ab":
        HandNode(Kit.open(project.fed / "kits" / name)).api.close()
    with pytest.raises(InputError, match="must wrap its strategy"):
        server.result(PATIENCE)


def test_both_sides_keep_their_state_through_a_restart():
    with open_lab({"rounds": 1, **OWN_APP}, ["a", "b"]) as lab:
        deploy_app(lab)
        lab.configure(rounds=3)
        deploy_app(lab)
        assert [site["evaluation"]["metrics"]["trained"] for site in status(lab.run)["sites"]] == [3, 3]


def test_a_repeated_round_starts_from_the_state_before_it(tmp_path):
    seen = []
    for training in (1, None, 2, 2, None, 3):
        with NodeState(tmp_path).during(training) as state:
            seen.append(state.get("count", {"n": 0})["n"])
            state["count"] = MetricRecord({"n": seen[-1] + 1})
    assert seen == [0, 1, 2, 2, 3, 4]


def test_a_simulation_resumes_unless_the_model_was_edited(tmp_path):
    project = Project(tmp_path, SIMULATED)
    simulate(project.settings, project.run)
    project.edit("pyproject.toml", "rounds = 2", "rounds = 3")
    project.edit("tiny.py", "1.01", "1.002")
    assert Evidence.open(simulate(project.settings, project.run, resume=True)).latest.round == 3
    project.edit("tiny.py", "nn.ReLU()", "nn.Sigmoid()")
    with pytest.raises(InputError, match=r"started with another tiny\.py"):
        simulate(project.settings, project.run, resume=True)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ("config.round = 3", "'round'"),
        ("[training]\nlr = 1", "remove it: training"),
        ('include = ["*.x"]', "no file"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, tables, message):
    with pytest.raises(InputError, match=message):
        Project(tmp_path, tables)
