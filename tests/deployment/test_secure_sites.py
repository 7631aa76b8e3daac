"""Secure sums among provisioned sites."""

import pytest
from deployment.federations import Sandbox, coordinate, outcome_of, wait_until
from deployment.test_own_app import Project
from secure.rounds import step_of

from fedwitness.deployment.coordinator import quorum
from fedwitness.deployment.provisioning.folder import provision
from fedwitness.deployment.site.participant import Participant
from fedwitness.deployment.site.terms import Terms
from fedwitness.evidence.checking import check_everything
from fedwitness.evidence.entries import Drop, Receipt, Withheld
from fedwitness.evidence.reading import Evidence
from fedwitness.simulation import inline

pytestmark = pytest.mark.filterwarnings("ignore:GitWildMatchPattern")  # from Flower's bundler

WORKFLOW = """
import torch
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from torch import nn

from fedwitness import ClassicWitnessStrategy

FLOWERS = {flowers}


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 3))


class Shifting(NumPyClient):
    def fit(self, parameters, config):
        return [each + 0.01 for each in parameters], 500, dict()


server = ServerApp()
client = ClientApp(client_fn=lambda context: Shifting().to_client(), mods=[secaggplus_mod] * FLOWERS)


@server.main()
def main(grid, context):
    strategy = FedAvg(fraction_evaluate=0, min_available_clients=3)
    strategy = ClassicWitnessStrategy(strategy, Net(), example=torch.randn(8, 40))
    workflow = DefaultWorkflow(SecAggPlusWorkflow(3, 2) if FLOWERS else None)
    workflow(grid, LegacyContext(context, ServerConfig(num_rounds=1), strategy))
"""


def test_sites_with_budgets_restart_in_mid_round_and_no_sum_below_the_quorum_is_unmasked(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(quorum, "RETRY_SECONDS", 0)
    monkeypatch.setattr(inline, "call_app", lambda app, *arguments: app(*arguments))  # no mod but the site's
    box = Sandbox(tmp_path, "abcde", rounds=3, aggregation={"secure": True}, deployment={"min_sites": 4})
    restarts, unmasked = {("1", "a"), ("2", "a"), ("2", "b")}, []

    class Restarting(Participant):
        def __call__(self, message, context):
            place, step = (message.metadata.group_id, self.kit.name), step_of(message)
            if step == "mask updates" and place in restarts:
                restarts.remove(place)
                self.kept.clear()
            if step == "unmask updates" and self.kit.name == "e":
                unmasked.append(message.metadata.group_id)
            return super().__call__(message, context)

    terms = Terms(secure=True, epsilon=50)
    sites = [
        Restarting(box.kit(n), box.data, tmp_path / n, "cpu", keep_copies=True, terms=terms) for n in "abcde"
    ]
    assert coordinate(box, sites) == {}
    assert box.contributors() == [{*"bcde"}, {*"abcde"}, {*"abcde"}] and unmasked == ["1", "2", "3"]
    assert [(each.round, each.client) for each in box.entries(Drop)] == [(1, "a"), (2, "a"), (2, "b")]
    box.check("a")


@pytest.mark.parametrize("flowers", [False, True])
def test_a_classic_workflow_runs_over_tls_with_receipts(flowers, tmp_path):
    project = Project(tmp_path, f"[aggregation]\nsecure = {str(not flowers).lower()}\nnoise = 0", "abc")
    (tmp_path / "tiny.py").write_text(WORKFLOW.format(flowers=flowers))
    provision(project.settings, project.fed)
    server = project.serve()
    wait_until(
        lambda: server.done() or (project.run / "status.json").exists()
    )  # it has imported all it needs
    assert outcome_of(server, *map(project.join, "abc")) == {}
    run = Evidence.open(project.run)
    check_everything(run)
    assert len(run.of_kind(Receipt)) == len(run.copies) == 6 and not run.of_kind(Withheld)
    assert (run.weights(run.latest.model)["0.weight"] - run.weights(0)["0.weight"] - 0.01).abs().max() < 1e-4
