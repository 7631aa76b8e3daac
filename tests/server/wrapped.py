"""A small federation on either Flower API, around a wrapped strategy, with clients that a test scripts."""

from dataclasses import dataclass, field

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server import strategy as classic_strategies
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as message_strategies
from torch import nn

from fedwitness import ClassicWitnessStrategy, WitnessStrategy
from fedwitness.evidence.entries import Drop
from fedwitness.evidence.reading import Evidence
from fedwitness.settings.task import SimulationSettings
from fedwitness.simulation import run_apps
from fedwitness.tensors import state_of

SHAPE = (1, 6, 6)
CLIENTS = 4
EXACT = {"noise": "off", "model_clip": "off"}
CLASSIC_OPTIONS = {"fraction_train": "fraction_fit"}


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 48), nn.ReLU()
        )
        self.append(nn.Linear(48, 3))


@dataclass
class Delivery:
    client: str
    stage: str
    state: dict
    config: dict


@dataclass
class Outcome:
    evidence: Evidence = None
    deliveries: list = field(default_factory=list)

    @property
    def first(self):
        return self.evidence.weights(0)

    @property
    def final(self):
        return self.evidence.weights(self.evidence.latest.model)

    @property
    def rounds(self):
        return [checkpoint for checkpoint in self.evidence.checkpoints if checkpoint.finishes_round]

    @property
    def drops(self):
        return list(self.evidence.of_kind(Drop))


def echo(client, state):
    return state, 10


def federate(
    api, run, train=echo, *, strategy="FedAvg", rounds=2, settings=None, losses=None, frozen=(), **options
):
    """`train(client, state)` gives a client's reply: its tensors and its number of examples."""
    torch.manual_seed(0)
    model, outcome, wrappers = Net(), Outcome(), []
    names = list(model.state_dict())
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    options.setdefault("fraction_evaluate", 0.0)

    def deliver(context, stage, state, config):
        client = f"client-{context.node_config['partition-id']}"
        outcome.deliveries.append(Delivery(client, stage, {n: t.clone() for n, t in state.items()}, config))
        return train(client, state) if stage == "train" else (losses or {}).get(client, 1.0)

    def wrap(wrapper, inner):
        wrappers.append(wrapper(inner, model, SHAPE, run, settings={"device": "cpu", **(settings or {})}))
        return wrappers[0]

    if api == "message":
        server, client = ServerApp(), _message_client(deliver)
        inner = getattr(message_strategies, strategy) if isinstance(strategy, str) else strategy
        inner = inner(**options) if callable(inner) else inner

        @server.main()
        def main(grid, context):
            wrap(WitnessStrategy, inner).start(grid, ArrayRecord(state_of(model)), rounds)
    else:
        options = {CLASSIC_OPTIONS.get(name, name): value for name, value in options.items()}
        start = ndarrays_to_parameters([tensor.numpy() for tensor in state_of(model).values()])
        kind = getattr(classic_strategies, strategy) if isinstance(strategy, str) else strategy
        inner = kind(initial_parameters=start, **options)

        def server_fn(context):
            return ServerAppComponents(
                strategy=wrap(ClassicWitnessStrategy, inner), config=ServerConfig(num_rounds=rounds)
            )

        server, client = ServerApp(server_fn=server_fn), _classic_client(deliver, names)
    try:
        run_apps(server, client, CLIENTS, SimulationSettings(backend="inline"))
    finally:
        for wrapper in wrappers:
            wrapper.close()
    outcome.evidence = Evidence.open(run)
    return outcome


def _message_client(deliver):
    app = ClientApp()

    def receive(message, context, stage):
        state = dict(message.content["arrays"].to_torch_state_dict())
        return deliver(context, stage, state, dict(message.content["config"]))

    @app.train()
    def train(message, context):
        state, examples = receive(message, context, "train")
        metrics = MetricRecord({"num-examples": examples})
        return Message(RecordDict({"arrays": ArrayRecord(state), "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        metrics = MetricRecord({"num-examples": 10, "loss": receive(message, context, "evaluate")})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def _classic_client(deliver, names):
    class Scripted(NumPyClient):
        def __init__(self, context):
            self.node = context

        def receive(self, stage, parameters, config):
            return deliver(
                self.node, stage, dict(zip(names, map(torch.tensor, parameters), strict=True)), config
            )

        def fit(self, parameters, config):
            state, examples = self.receive("train", parameters, config)
            return [tensor.numpy() for tensor in state.values()], examples, {}

        def evaluate(self, parameters, config):
            return self.receive("evaluate", parameters, config), 10, {}

    def client_fn(context):
        return Scripted(context).to_client()

    return ClientApp(client_fn=client_fn)
