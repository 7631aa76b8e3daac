"""Three clients of a wrapped FedAvg, each of which takes a step on the example."""

import copy

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from models.zoo import run_on

from fedwitness import WitnessStrategy, run_apps
from fedwitness.models.outputs import predictions_in


def whole(model):
    return model.state_dict()


def load(model, state):
    assert not model.load_state_dict(state, strict=False).unexpected_keys


def record(state):
    return ArrayRecord({n: t.float() if t.dtype == torch.bfloat16 else t for n, t in state.items()})


def step(model, example, rate=1e-3):
    optimiser = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], rate)
    optimiser.zero_grad()
    predicted = predictions_in(run_on(model.train(), example))[0]
    (predicted - torch.randn_like(predicted)).float().square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()


def no_training(model, example):
    pass


def federate(model, example, run, shared=whole, load=load, rounds=2, train=step, make=None, **options):
    """What each client last received, and its model after training on that."""
    server, client, received = ServerApp(), ClientApp(), {}
    own = [make() if make else copy.deepcopy(model) for _ in range(3)]

    @client.train()
    def _(message, context):
        site = context.node_config["partition-id"]
        received[site] = dict(message.content["arrays"].to_torch_state_dict())
        load(own[site], dict(received[site]))
        train(own[site], example)
        content = {"arrays": record(shared(own[site])), "metrics": MetricRecord({"num-examples": 4})}
        return Message(RecordDict(content), reply_to=message)

    @server.main()
    def _(grid, context):
        plain = FedAvg(fraction_evaluate=0, min_available_nodes=3)
        strategy = WitnessStrategy(plain, model, run=run, example=example, **options)
        strategy.start(grid, record(shared(model)), rounds)

    run_apps(server, client, 3, {"backend": "inline"}, "cpu")
    return received, own
