"""Rounds of the built-in loop on a tiny model, whose clients make given changes, over a tapped wire."""

import copy
from dataclasses import dataclass, field

import torch
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from fedwitness.evidence.entries import Disclosure
from fedwitness.flower._internals import simulated_run
from fedwitness.flower.records import from_record, to_record
from fedwitness.secure.messages import STEP, text_in
from fedwitness.server.federation import Federation
from fedwitness.server.opening import open_run
from fedwitness.settings import parse_settings
from fedwitness.simulation.inline import InlineGrid

WEIGHT, MEAN, VARIANCE = "0.weight", "1.running_mean", "1.running_var"
STEPS = ["train", "share", "mask lengths", "unmask lengths", "mask updates", "unmask updates"]
LOSS = 0.123456789


def step_of(message):
    step = STEP.validate_json(text) if (text := text_in(message.content)) else None
    return f"{step.step} {getattr(step, 'sum', '')}".strip() if step else "clear"


class Tapped(InlineGrid):
    """Keeps all that is said. `tamper(client, step, message, reply)` may give another reply."""

    def __init__(self, app, count, run, tamper):
        super().__init__(app, count, run)
        self.tamper, self.said = tamper, {}

    def _deliver(self, message):
        client, step = self.partitions[message.metadata.dst_node_id], step_of(message)
        reply = super()._deliver(copy.deepcopy(message))
        reply = self.tamper(client, step, message, reply) or reply
        self.said[client, step] = message, reply
        return reply


@dataclass
class Played:
    run: object
    step: dict  # from the first model to the last
    said: dict
    copies: dict = field(default_factory=dict)

    def mu(self, client):
        return sum(each.mu.get(f"client-{client}", 0) ** 2 for each in self.run.of_kind(Disclosure)) ** 0.5

    @property
    def summed(self):
        return [int(part.client.removeprefix("client-")) for part in self.run.latest.contributions]


def changes(count, size=0.01):
    generator = torch.Generator().manual_seed(0)
    return [{WEIGHT: size * torch.randn(64, 40, generator=generator)} for _ in range(count)]


def play(folder, changes, claims=None, tamper=lambda *_: None, mods=(), rounds=1, **aggregation):
    """Each change is a dict of tensors, or a function from the copy and the unmarked model to one."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 3))
    table = {"device": "cpu", "rounds": rounds, "aggregation": {"secure": True} | aggregation}
    settings, copies = parse_settings(table), {}
    issuer, app = open_run(folder, settings, model, (40,), 3), ClientApp(mods=list(mods))
    before = issuer.reference

    @app.train()
    def train(message, context):
        at = context.node_config["partition-id"]
        copies[at] = sent = from_record(message.content["arrays"])
        change = changes[at](sent, before) if callable(changes[at]) else changes[at]
        arrays = to_record({name: t + change.get(name, 0) for name, t in sent.items()})
        metrics = MetricRecord({"num-examples": claims[at] if claims else 100, "loss": LOSS * (1 + at)})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    with issuer.run, simulated_run() as run:
        grid = Tapped(app, len(changes), run, tamper)
        federation = Federation(issuer, settings, grid, lambda: grid.names)
        list(federation.rounds())
        step = {name: issuer.reference[name] - before[name] for name in before}
    played = Played(issuer.run, step, grid.said, copies)
    played.round = federation.engine.training
    return played
