"""Flower's own FedAvg, unmarked and unrecorded, with the model, data and training of a deployment."""

import json
import os
from pathlib import Path

from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fedwitness.client.app import make_client_app
from fedwitness.client.site import Site
from fedwitness.data import load_local
from fedwitness.deployment.apps import CONFIG, FEDERATION, RUN
from fedwitness.deployment.common.kit import Kit
from fedwitness.deployment.common.roster import LiveRoster
from fedwitness.deployment.common.task import Task
from fedwitness.evidence import paths
from fedwitness.models import accuracy
from fedwitness.settings import load_settings

server_app = ServerApp()


@server_app.main()
def average(grid: Grid, context: Context) -> None:
    settings, (roster, _) = (
        load_settings(os.environ[CONFIG]),
        LiveRoster(Path(os.environ[FEDERATION])).current(),
    )
    task, out = Task.of_server(settings), Path(os.environ[RUN])
    out.mkdir()

    def score(round: int, arrays: ArrayRecord) -> MetricRecord:
        assert task.test_data is not None
        task.model.load_state_dict(arrays.to_torch_state_dict())
        result = accuracy(task.model, task.test_data.x_test, task.test_data.y_test)
        if round:
            with (out / paths.METRICS).open("a", encoding="utf-8") as file:
                file.write(json.dumps({"round": round, "accuracy": result}) + "\n")
        return MetricRecord({"accuracy": result})

    count = len(roster.active)
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=count, min_available_nodes=count)
    strategy.start(grid, ArrayRecord(task.model.state_dict()), settings.rounds, evaluate_fn=score)


def _site(context: Context) -> Site:
    kit = Kit.open(Path(str(context.node_config["kit"])))
    task = Task.of_site(kit)
    data = load_local(str(context.node_config["data"]), task.input_shape, task.classes)
    return Site(kit.name, task.model, data, load_settings(os.environ[CONFIG]).training)


client_app = make_client_app(_site)
