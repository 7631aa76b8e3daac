"""A Flower federation in which one client keeps its copies, and may cheat to raise its own mu."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from torch import nn

from fedwitness import WitnessStrategy, run_apps
from fedwitness.client.site import Site
from fedwitness.data import Dataset
from fedwitness.flower.records import from_record, to_record
from fedwitness.models import accuracy
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.settings.task import TrainingSettings
from fedwitness.simulation.nodes import client_name
from fedwitness.tensors import State, norm, state_of

LEAKER = client_name(0)
LARGEST_CLAIM = 10_000_000  # that the default settings accept
PADDING = 30.0  # times the update's norm, which is beyond any client's clip
ECHO = 3.0  # times the update's norm: a longer reply would only be clipped


@dataclass(frozen=True)
class Cheats:
    """The rounds in which the leaker does each thing."""

    claims: Sequence[int] = ()  # claim the most examples that the server accepts
    pads: Sequence[int] = ()  # lengthen the update with noise
    echoes: Sequence[int] = ()  # send back the code of the copy before the first of these rounds


HONEST = Cheats()


def tricks(rounds: int) -> dict[str, tuple[Cheats, int]]:
    """Each trick, and the round whose copy the leaker then leaks. An echo takes three rounds."""
    every, echoed = range(1, rounds + 1), rounds - max(1, rounds // 4)
    return {
        "one false claim": (Cheats(claims=[rounds]), rounds),
        "false claims throughout": (Cheats(claims=every), rounds),
        "one long update": (Cheats(pads=[rounds]), rounds),
        "padded updates throughout": (Cheats(pads=every), rounds),
        "an echo of the copy": (Cheats(echoes=every[echoed:]), echoed),
    }


@dataclass(frozen=True)
class Task:
    model: nn.Module  # holds the starting weights, and is never changed
    data: Dataset
    shares: Sequence[Dataset]
    training: TrainingSettings
    rounds: int
    seed: int

    @property
    def leaker(self) -> Leaker:
        own = self.shares[0]
        return Leaker(self.model, own.x_train, own.y_train, self.training, self.seed)

    def accuracy(self, state: State) -> float:
        """On the test split, in points."""
        return 100 * accuracy(self.leaker.holding(state), self.data.x_test, self.data.y_test)


@dataclass(frozen=True)
class Outcome:
    copies: list[State]  # the leaker's, by round
    accuracies: list[float]  # of the global model, in the last rounds


def federate(task: Task, run: Path | None, cheats: Cheats = HONEST, scored: int = 0) -> Outcome:
    """Flower's FedAvg, wrapped if there is a `run` folder. The last `scored` rounds' models are tested.

    The clients are declared stateless only if nobody cheats, since an echo is state.
    """
    server, client, outcome = ServerApp(), ClientApp(), Outcome([], [])
    scratch = copy.deepcopy(task.model)
    strategy: Strategy = FedAvg(fraction_evaluate=0, min_available_nodes=len(task.shares))
    if run:
        settings = {"device": "cpu", "watermark": {"stateless_clients": cheats == HONEST}}
        strategy = WitnessStrategy(strategy, task.model, task.data.input_shape, run, settings=settings)

    def test(number: int, arrays: ArrayRecord) -> None:
        if number > task.rounds - scored:
            outcome.accuracies.append(task.accuracy(from_record(arrays)))

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        strategy.start(grid, to_record(state_of(task.model)), task.rounds, evaluate_fn=test)

    @client.train()
    def train(message: Message, context: Context) -> Message:
        index = int(context.node_config["partition-id"])
        number = int(str(message.content.config_records["config"]["server-round"]))
        site = Site(client_name(index), scratch, task.shares[index], task.training, seed=task.seed)
        received = from_record(message.content.array_records["arrays"])
        reply, claim = site.train(received, number), len(site.data.y_train)
        if site.name == LEAKER:
            outcome.copies.append(received)
            reply = _cheated(task, cheats, outcome.copies, reply)
            claim = LARGEST_CLAIM if number in cheats.claims else claim
        content = RecordDict({"arrays": to_record(reply), "metrics": MetricRecord({"num-examples": claim})})
        return Message(content, reply_to=message)

    run_apps(server, client, len(task.shares), {"backend": "inline"}, "cpu")
    return outcome


def _cheated(task: Task, cheats: Cheats, copies: list[State], reply: State) -> State:
    number, names = len(copies), [name for name, _ in task.model.named_parameters()]
    if number in cheats.pads:
        generator = torch.Generator().manual_seed(number)
        extra, multiple = {n: torch.randn(reply[n].shape, generator=generator) for n in names}, PADDING
    elif number in cheats.echoes:
        # The leaker cannot tell its code from the model. Its copies on either side cancel most of that.
        before, echoed, after = copies[cheats.echoes[0] - 3 : cheats.echoes[0]]
        extra, multiple = {n: echoed[n] - (before[n] + after[n]) / 2 for n in names}, ECHO
    else:
        return reply
    scale = multiple * norm(reply[n] - copies[-1][n] for n in names) / norm(extra.values())
    return reply | {name: reply[name] + scale * each for name, each in extra.items()}
