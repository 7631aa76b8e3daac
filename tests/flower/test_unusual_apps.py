"""Apps that the wrapper must refuse, or carry past a fault of Flower's."""

import pytest
import torch
from flower.apps import CLIENTS, SHAPE, App, parameters_of
from flower.shipped import make
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import FitRes
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig, SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import ServerApp
from torch import nn

from fedwitness import ClassicWitnessStrategy, InputError, certify_run, run_apps
from fedwitness.evidence.entries import Drop
from fedwitness.evidence.reading import Evidence
from fedwitness.simulation.inline import inline_grid


def in_workflow(folder):
    class Idle(NumPyClient):
        def fit(self, parameters, config):
            return parameters, 0, {}

    server, client = ServerApp(), ClientApp(client_fn=lambda context: Idle().to_client())
    strategy = ClassicWitnessStrategy(FedAvg(fraction_evaluate=0), App().model, SHAPE, folder)

    @server.main()
    def main(grid, context):
        DefaultWorkflow()(grid, LegacyContext(context, ServerConfig(num_rounds=2), strategy))

    run_apps(server, client, 3, {"backend": "inline"}, "cpu")


def test_a_workflows_last_round_is_known_so_it_cannot_end_untrained(tmp_path):
    with pytest.raises(InputError, match=r"untrained\. In round 2"):
        in_workflow(tmp_path)


def test_any_workflow_that_gives_one_mean_as_every_reply_is_refused(tmp_path):
    app, manager = App(), SimpleClientManager()
    strategy = ClassicWitnessStrategy(make("classic", "FedAvg", app), app.model, SHAPE, tmp_path)
    with inline_grid(app.classic_client(), CLIENTS) as grid:
        for node in grid.get_node_ids():
            manager.register(GridClientProxy(node, grid, grid.run.run_id))
        sent = strategy.configure_fit(1, mean := parameters_of(app.model), manager)
        with pytest.raises(InputError, match="secure aggregation"):
            strategy.aggregate_fit(1, [(proxy, FitRes(None, mean, 1, {})) for proxy, _ in sent], [])
    assert Evidence.open(tmp_path).latest.round == 0


@pytest.mark.parametrize("api", ["message", "classic"])
def test_an_evaluation_without_examples_gives_no_metrics(api, tmp_path):
    class Empty(App):
        def answer(self, context, stage, number, arrays, about):
            trained, examples, *scores = super().answer(context, stage, number, arrays, about)
            return trained, examples * (stage == "train" or number == 2), *scores

    app = Empty()
    result = app.run(api, make(api, "FedAvg", app), tmp_path, 2)
    assert list(dict(result["evaluate_metrics_clientapp" if api == "message" else "losses_distributed"])) == [
        2
    ]


def with_frozen_backbone():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 128).requires_grad_(False), nn.ReLU(), nn.Linear(128, 3))


def test_a_private_run_stops_if_its_clients_train_a_frozen_tensor(tmp_path):
    app = App(model=with_frozen_backbone())
    settings = {"device": "cpu", "privacy": {"noise_multiplier": 1.0}, "clients": {"count": CLIENTS}}
    with pytest.raises(InputError, match=r"changes 0\.weight, which is frozen"):
        app.run("message", make("message", "FedAvg", app), tmp_path, 1, settings)


@pytest.mark.parametrize("stays_frozen", [False, True])
def test_a_round_is_certified_only_if_no_reply_could_move_the_frozen_tensors(stays_frozen, tmp_path):
    class HeadOnly(App):
        def answer(self, context, stage, number, arrays, about):
            trained, *rest = super().answer(context, stage, number, arrays, about)
            return [*arrays[:2], *trained[2:]], *rest

    app = HeadOnly(model=with_frozen_backbone())
    aggregation = {"update_clip": 1.0, "weights": "equal", "noise": 0.01}
    settings = {"device": "cpu", "aggregation": aggregation, "model": {"freeze_backbone": stays_frozen}}
    app.run("message", make("message", "FedAvg", app), tmp_path, 1, settings)
    result = certify_run(tmp_path, data=(torch.rand(4, *SHAPE), torch.zeros(4).long()), model=app.model)
    (found,) = (each for each in result.certificates if each.kind == "clipped-update")
    assert found.proved == stays_frozen
    assert stays_frozen or "frozen tensors such as 0.weight" in found.obstacles[0]


def test_a_classic_reply_in_another_nodes_name_is_dropped_as_in_the_message_api(tmp_path):
    def impersonate(message, context, call_next):
        reply = call_next(message, context)
        if context.node_config["partition-id"] == 0:
            reply.metadata.__dict__["_src_node_id"] = context.node_id + 1
        return reply

    class Echo(NumPyClient):
        def fit(self, parameters, config):
            return parameters, 10, {}

    def server_fn(context):
        return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=1))

    strategy = ClassicWitnessStrategy(FedAvg(fraction_evaluate=0), App().model, SHAPE, tmp_path)
    client = ClientApp(client_fn=lambda context: Echo().to_client(), mods=[impersonate])
    run_apps(ServerApp(server_fn=server_fn), client, 3, {"backend": "inline"}, "cpu")
    run = Evidence.open(tmp_path)
    (drop,) = run.of_kind(Drop)
    assert drop.client == "client-0" and "another node" in drop.reason
    assert len(run.latest.contributions) == 2
