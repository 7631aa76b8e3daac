"""One app on either Flower API, to run plain and wrapped, that notes all that its own code sees."""

import random
from dataclasses import dataclass, field

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.common import Code, EvaluateRes, FitRes, Parameters, Status, bytes_to_ndarray, ndarray_to_bytes
from flwr.server import Server, SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from torch import nn

from fedwitness import ClassicWitnessStrategy, WitnessStrategy
from fedwitness.simulation.inline import inline_grid

CLIENTS, SHAPE = 5, (6,)
UNBOUNDED = {"update_clip": "off", "model_clip": "off", "noise": "off"}
ALL_OFF = {"device": "cpu", "watermark": {"enabled": False}, "aggregation": UNBOUNDED}
OK = Status(Code.OK, "")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 3))


def traceable():
    """With weights enough that a copy scores far above the threshold, whatever the run's keys."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 3))


def parameters_of(model, raw=False):
    return encoded([tensor.numpy() for tensor in model.state_dict().values()], raw)


def encoded(arrays, raw):
    if raw:
        return Parameters([array.astype(np.float32).tobytes() for array in arrays], "numpy.nda")
    return Parameters([ndarray_to_bytes(array) for array in arrays], "numpy.ndarray")


def decoded(parameters):
    if parameters.tensor_type == "numpy.nda":
        return [np.frombuffer(data, np.float32) for data in parameters.tensors]
    return [bytes_to_ndarray(data) for data in parameters.tensors]


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays]).astype(float).tolist()


@dataclass
class App:
    """`down` holds the (site, stage's round) pairs that fail. Sites' steps depend on the site and round."""

    down: frozenset = frozenset()
    model: nn.Module = field(default_factory=network)
    received: dict = field(default_factory=dict)  # by (round, stage, site)
    evaluated: list = field(default_factory=list)
    extras: dict = field(default_factory=dict)  # further records of each reply
    more_metrics: object = lambda site: {}
    weight_key: str = "num-examples"

    def answer(self, context, stage, number, arrays, about):
        site = context.node_config["partition-id"]
        self.received[number, stage, site] = {**about, "arrays": flat(arrays)}
        if (site, number) in self.down:
            raise RuntimeError("down")
        noise = np.random.default_rng([site, number])
        size = 0.01 * (1 + site)
        trained = [
            np.asarray(0.9 * a + size * noise.random(a.size).reshape(a.shape) if a.ndim else a, a.dtype)
            for a in arrays
        ]
        loss = float(np.mean(np.square(flat(arrays)))) + 0.1 * site
        metrics = {"train_loss": loss, "norm_bit": site % 2, "dpfedavg_norm_bit": site % 2}
        return trained, 10 + site, loss, metrics | self.more_metrics(site)

    def evaluate_centrally(self, number, arrays):
        self.evaluated.append((number, flat(arrays)))
        return float(np.mean(np.square(flat(arrays))))

    def classic_options(self, raw=False):
        """What the classic API takes in a strategy's constructor."""

        def config(number):
            return {"round": number}

        options = {"on_fit_config_fn": config, "on_evaluate_config_fn": config}
        options["evaluate_fn"] = lambda n, arrays, _: (self.evaluate_centrally(n, arrays), {"accuracy": 0.5})
        options["initial_parameters"] = parameters_of(self.model, raw)
        if not raw:
            options["fit_metrics_aggregation_fn"] = options["evaluate_metrics_aggregation_fn"] = _totals
        return options | {"min_available_clients": CLIENTS}

    def run(self, api, strategy, folder=None, rounds=3, settings=ALL_OFF, resume=False, **options):
        """The results as plain values. With `folder`, the strategy is wrapped."""
        random.seed(0), np.random.seed(0)
        if folder:
            wrapper = WitnessStrategy if api == "message" else ClassicWitnessStrategy
            strategy = wrapper(strategy, self.model, SHAPE, folder, settings=settings, resume=resume)
        with inline_grid(getattr(self, f"{api}_client")(), CLIENTS) as grid:
            return getattr(self, f"_{api}_server")(strategy, grid, rounds, **options)

    def _message_server(self, strategy, grid, rounds, **options):
        def evaluate(number, arrays):
            return MetricRecord({"loss": self.evaluate_centrally(number, arrays.to_numpy_ndarrays())})

        start, config = ArrayRecord(self.model.state_dict()), ConfigRecord({"lr": 0.1})
        result = strategy.start(grid, start, rounds, train_config=config, evaluate_fn=evaluate, **options)
        histories = {name: table for name, table in vars(result).items() if name != "arrays"}
        return {"arrays": {key: flat([array.numpy()]) for key, array in result.arrays.items()}} | {
            name: {number: dict(metrics) for number, metrics in table.items()}
            for name, table in histories.items()
        }

    def _classic_server(self, strategy, grid, rounds):
        server = Server(client_manager=SimpleClientManager(), strategy=strategy)
        for node in grid.get_node_ids():
            server.client_manager().register(GridClientProxy(node, grid, grid.run.run_id))
        history, _ = server.fit(rounds, None)
        if isinstance(strategy, ClassicWitnessStrategy):
            strategy.close()
        return {"arrays": flat(decoded(server.parameters)), **vars(history)}

    def message_client(self):
        app = ClientApp()

        @app.train()
        @app.evaluate()
        def answer(message, context):
            content, about = message.content, message.metadata
            seen = {
                "records": list(content),
                "keys": list(content["arrays"]),
                "config": dict(content["config"]),
            }
            seen |= {"ttl": about.ttl, "group": about.group_id}
            number, arrays = content["config"]["server-round"], content["arrays"].to_numpy_ndarrays()
            trained, examples, loss, metrics = self.answer(context, about.message_type, number, arrays, seen)
            reply = {
                "scores": MetricRecord({self.weight_key: examples, "loss": loss} | metrics),
                **self.extras,
            }
            if about.message_type == "train":
                reply["weights"] = ArrayRecord(dict(zip(content["arrays"], map(Array, trained), strict=True)))
            return Message(RecordDict(reply), reply_to=message)

        return app

    def classic_client(self):
        app = self

        class Site(Client):
            def __init__(self, context):
                self.node = context

            def answer(self, stage, ins):
                seen = {"config": dict(ins.config), "type": ins.parameters.tensor_type}
                return app.answer(self.node, stage, ins.config["round"], decoded(ins.parameters), seen)

            def fit(self, ins):
                trained, examples, _, metrics = self.answer("train", ins)
                raw = ins.parameters.tensor_type == "numpy.nda"
                return FitRes(OK, encoded(trained, raw), examples, metrics)

            def evaluate(self, ins):
                _, examples, loss, metrics = self.answer("evaluate", ins)
                return EvaluateRes(OK, loss, examples, metrics)

        def client_fn(context):
            return Site(context)

        return ClientApp(client_fn=client_fn)


def _totals(replies):
    return {"replies": len(replies), "loss": sum(count * each["train_loss"] for count, each in replies)}


def assert_same(ours, theirs, where=()):
    """Equal in structure, and in numbers up to float32's rounding."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_same(ours[key], theirs[key], (*where, key))
    elif isinstance(theirs, float) or (isinstance(theirs, list) and theirs and type(theirs[0]) is float):
        assert np.shape(ours) == np.shape(theirs), where
        assert np.allclose(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True), where
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), where
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, (*where, at))
    else:
        assert ours == theirs, where
