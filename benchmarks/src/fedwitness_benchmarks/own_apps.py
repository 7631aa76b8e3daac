"""An ordinary Flower app with its own model, loss and optimiser, to run plain and wrapped."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedwitness import WitnessStrategy, run_apps
from fedwitness.models.adapters import adapters_of
from fedwitness.models.evaluation import evaluating
from fedwitness.models.outputs import main_scores
from fedwitness.tensors import State
from fedwitness_benchmarks import settings_log
from fedwitness_benchmarks.extras import needs

Examples = tuple[Tensor, Tensor]
Measure = Callable[[Tensor, Tensor], Tensor]  # of outputs and targets: a mean over the examples


def share_correct(scores: Tensor, labels: Tensor) -> Tensor:
    return 100 * (scores.argmax(1) == labels).float().mean()


@dataclass(frozen=True)
class OwnApp:
    """`model` holds the starting weights, and is never changed. `shares` are each site's rows of `train`."""

    model: nn.Module
    train: Examples
    test: Examples
    shares: Sequence[Tensor]
    optimiser: Callable[[Iterator[nn.Parameter]], torch.optim.Optimizer]
    loss: Measure = cross_entropy
    metric: Measure = share_correct
    to_figure: Callable[[float], float] = float  # of the metric's mean, as a root or an exponential
    batch_size: int = 32

    def fit(self, model: nn.Module, rows: Tensor, seed: int, speed: float = 1.0) -> None:
        """One epoch, at `speed` times the app's learning rate."""
        (x, y), optimiser = self.train, self.optimiser(p for p in model.parameters() if p.requires_grad)
        optimiser.param_groups[0]["lr"] *= speed
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for batch in rows[torch.randperm(len(rows))].split(self.batch_size):
                optimiser.zero_grad()
                self.loss(main_scores(model.train()(x[batch])), y[batch]).backward()
                optimiser.step()
        optimiser.zero_grad()

    def score(self, model: nn.Module, limit: int | None = None) -> float:
        x, y = (part[:limit] for part in self.test)
        with evaluating(model):
            batches = zip(x.split(4 * self.batch_size), y.split(4 * self.batch_size), strict=True)
            total = sum(len(y) * float(self.metric(main_scores(model(x)), y)) for x, y in batches)
        return self.to_figure(total / len(y))

    def holding(self, state: State, model: nn.Module | None = None) -> nn.Module:
        """`model`, or else a new one, with the shared tensors of `state`."""
        model = model or copy.deepcopy(self.model)
        if adapters_of(model):
            needs("peft").set_peft_model_state_dict(model, dict(state))
        else:
            model.load_state_dict(state)
        return model


def shared_by(model: nn.Module) -> State:
    """What the app's messages hold."""
    state = needs("peft").get_peft_model_state_dict(model) if adapters_of(model) else model.state_dict()
    return {name: tensor.detach().clone() for name, tensor in state.items()}


@dataclass
class Federated:
    models: list[State] = field(default_factory=list)  # the unmarked ones of the last two rounds
    received: dict[int, State] = field(default_factory=dict)  # by each site, in the last round


def federate_app(app: OwnApp, rounds: int, seed: int, **wrapping: Any) -> Federated:
    """Flower's FedAvg, wrapped if there are `wrapping` arguments. `seed` fixes the sites' batches."""
    server, client, outcome = ServerApp(), ClientApp(), Federated()
    local = copy.deepcopy(app.model)
    strategy: Strategy = FedAvg(fraction_evaluate=0, min_available_nodes=len(app.shares))
    settings_log.note({"rounds": rounds, "clients": {"count": len(app.shares)}})
    if isinstance(table := wrapping.get("settings"), dict):
        settings_log.note(table)
    if wrapping:
        strategy = WitnessStrategy(strategy, app.model, **wrapping)

    def keep(number: int, arrays: ArrayRecord) -> None:
        outcome.models = [*outcome.models[-1:], dict(arrays.to_torch_state_dict())]

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        strategy.start(grid, ArrayRecord(shared_by(app.model)), rounds, evaluate_fn=keep)

    @client.train()
    def train(message: Message, context: Context) -> Message:
        site = int(context.node_config["partition-id"])
        number = int(str(message.content.config_records["config"]["server-round"]))
        outcome.received[site] = dict(message.content.array_records["arrays"].to_torch_state_dict())
        app.fit(
            app.holding(outcome.received[site], local), app.shares[site], hash((seed, number, site)) % 2**32
        )
        metrics = MetricRecord({"num-examples": len(app.shares[site])})
        return Message(
            RecordDict({"arrays": ArrayRecord(shared_by(local)), "metrics": metrics}), reply_to=message
        )

    run_apps(server, client, len(app.shares), {"backend": "inline"}, "cpu")
    return outcome
