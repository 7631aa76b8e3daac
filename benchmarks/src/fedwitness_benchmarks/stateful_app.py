"""A Flower app with state on both sides, for a deployment to lose: FedAvgM, and a count at each site."""

from collections.abc import Callable

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvgM
from torch import nn

from fedwitness import WitnessStrategy
from fedwitness.models.builtin import mlp

SHAPE, CLASSES, STEPS, BATCH = (1, 12, 12), 10, 20, 32


def counting(message: Message, context: Context, call_next: Callable[..., Message]) -> Message:
    """A mod that keeps the rounds in which its site has trained, and fails if it finds one twice."""
    kept = context.state.metric_records.get("trained", MetricRecord())
    number = str(message.content.config_records["config"]["server-round"])
    if message.metadata.message_type == "train":
        if number in kept:
            raise RuntimeError(f"a repeated round {number} started from the state that it had left")
        context.state["trained"] = kept = MetricRecord({**kept, number: 1})
    reply = call_next(message, context)
    reply.content.metric_records["metrics"]["trained"] = len(kept)
    return reply


server_app, client_app = ServerApp(), ClientApp(mods=[counting])


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    model = mlp(SHAPE, CLASSES)
    strategy = WitnessStrategy(FedAvgM(server_momentum=0.3), model, SHAPE)
    strategy.start(grid, ArrayRecord(model.state_dict()), int(context.run_config["rounds"]))


@client_app.train()
@client_app.evaluate()
def work(message: Message, context: Context) -> Message:
    model = mlp(SHAPE, CLASSES)
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    with np.load(str(context.node_config["data"])) as arrays:
        x, y = torch.tensor(arrays["x_train"]) / 255, torch.tensor(arrays["y_train"])
    content = RecordDict()
    if message.metadata.message_type == "train":
        optimiser = torch.optim.SGD(model.parameters(), 0.05)
        for batch in torch.randint(len(y), (STEPS, BATCH)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimiser.step()
        content["arrays"] = ArrayRecord(model.state_dict())
    accuracy = float((model(x).argmax(1) == y).float().mean())
    content["metrics"] = MetricRecord({"accuracy": accuracy, "num-examples": len(y)})
    return Message(content, reply_to=message)
