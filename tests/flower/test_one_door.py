"""Strategies that try the ways round the marking, the ledger and the memory bound."""

import tracemalloc

import pytest
import torch
from flower.apps import ALL_OFF, CLIENTS, SHAPE, App, flat, network, parameters_of, traceable
from flower.shipped import make
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import FitIns
from flwr.server import Server, SimpleClientManager
from flwr.server import strategy as classic
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Private
from flwr.serverapp.strategy import FedAdam, FedAvg
from safetensors.torch import load_file
from torch import nn

from fedwitness import ClassicWitnessStrategy, InputError, WitnessStrategy, release, trace
from fedwitness.evidence.entries import Drop
from fedwitness.evidence.reading import Evidence
from fedwitness.server import backlog
from fedwitness.server.issuer import Issuer
from fedwitness.simulation.inline import inline_grid
from fedwitness.wrappers import spool

MARKED = ALL_OFF | {"watermark": {"enabled": True}}


def loop(body):
    class Own(FedAvg):
        def start(self, grid, initial_arrays, num_rounds, train_config, evaluate_fn):
            body(self, grid, initial_arrays, train_config)

    return Own()


def sends_another_model(self, grid, arrays, config):
    other = ArrayRecord({key: Array(array.numpy() + 1) for key, array in arrays.items()})
    grid.push_messages([Message(RecordDict({"arrays": other}), next(iter(grid.get_node_ids())), "query")])


def trains_past_the_hooks(self, grid, arrays, config):
    grid.send_and_receive(FedAvg.configure_train(self, 1, arrays, config, grid))


def edits_the_messages(self, grid, arrays, config):
    messages = self.configure_train(1, arrays, config, grid)
    messages[0].content["arrays"]["0.bias"] = Array(torch.zeros(32))
    grid.send_and_receive(messages)


@pytest.mark.parametrize("body", [sends_another_model, trains_past_the_hooks, edits_the_messages])
def test_an_own_start_gets_no_unmarked_array_out(body, tmp_path):
    app = App()
    with pytest.raises(InputError, match="cannot be wrapped"):
        app.run("message", loop(body), tmp_path, settings=MARKED)
    assert not app.received


def test_an_own_start_cannot_finish_a_round_past_the_engine(tmp_path):
    def body(self, grid, arrays, config):
        replies = grid.send_and_receive(self.configure_train(1, arrays, config, grid))
        self.configure_train(2, FedAvg.aggregate_train(self, 1, replies)[0], config, grid)

    with pytest.raises(InputError, match="escape the ledger"):
        App().run("message", loop(body), tmp_path)


def test_privacy_refuses_a_start_that_picks_its_replies(tmp_path):
    def body(self, grid, arrays, config):
        self.aggregate_train(1, grid.send_and_receive(self.configure_train(1, arrays, config, grid))[:2])

    private = {"privacy": {"noise_multiplier": 1.0}, "clients": {"count": CLIENTS}}
    with pytest.raises(InputError, match="changes the replies"):
        App().run("message", loop(body), tmp_path, settings=private)


def test_a_classic_strategy_cannot_send_through_a_proxy(tmp_path):
    class Direct(classic.FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            client_manager.sample(1)[0].fit(FitIns(parameters, {"round": 1}), None, 1)

    app = App()
    with pytest.raises(InputError, match="unmarked"):
        app.run("classic", Direct(), tmp_path, settings=MARKED)
    assert not app.received


def test_a_failure_to_mark_stops_a_classic_run_and_is_not_blamed_on_a_client(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Issuer, "issue", full)
    app = App()
    with pytest.raises(OSError, match="No space"):
        app.run("classic", make("classic", "FedAvg", app), tmp_path)
    assert not app.received and not Evidence.open(tmp_path).of_kind(Drop)


@pytest.mark.parametrize("api", ["message", "classic"])
def test_the_hooks_mark_and_rebase_in_a_loop_of_the_apps_own(api, tmp_path):
    class Echo(App):
        def answer(self, context, stage, number, arrays, about):
            super().answer(context, stage, number, arrays, about)
            return arrays, 10, 0.0, {"train_loss": 0.0}

    app, run = Echo(), tmp_path / "run"
    wrapper = WitnessStrategy if api == "message" else ClassicWitnessStrategy
    strategy = wrapper(make(api, "FedMedian", app), app.model, SHAPE, run, settings=MARKED)
    with inline_grid(getattr(app, f"{api}_client")(), CLIENTS) as grid:
        if api == "message":
            messages = strategy.configure_train(1, ArrayRecord(app.model.state_dict()), ConfigRecord(), grid)
            replies = grid.send_and_receive(messages)
            strategy.aggregate_train(1, replies + replies)
        else:  # as Flower's workflows do, which read the instructions and never call the proxies
            manager = SimpleClientManager()
            for node in grid.get_node_ids():
                manager.register(GridClientProxy(node, grid, grid.run.run_id))
            sent = strategy.configure_fit(1, parameters_of(app.model), manager)
            results = [(proxy, manager.all()[proxy.cid].fit(ins, None, 1)) for proxy, ins in sent]
            strategy.aggregate_fit(1, results + results, [])
    strategy.close()

    evidence, unmarked = Evidence.open(run), flat(app.model.state_dict().values())
    assert len(evidence.latest.contributions) == len(evidence.copies) == CLIENTS
    assert all(each["arrays"] != unmarked for each in app.received.values())
    assert flat(evidence.weights(1).values()) == unmarked


def test_a_dropped_reply_voids_the_round_of_flowers_private_strategy(tmp_path):
    app = App(more_metrics=lambda site: {"num-examples": -1} if site == 2 else {})
    with pytest.raises(InputError, match=r"untrained\. In round 1, client-2: the example count -1"):
        app.run("message", Private(FedAvg(fraction_evaluate=0), 1.0, 0.1, CLIENTS), tmp_path, rounds=1)
    assert Evidence.open(tmp_path).latest.round == 0


@pytest.mark.parametrize("api", ["message", "classic"])
def test_clients_that_change_nothing_stop_only_the_strategy_that_divides_by_zero(api, tmp_path):
    class Echo(App):
        def answer(self, context, stage, number, arrays, about):
            return arrays, 10, 0.0, {"train_loss": 0.0}

    app, name = Echo(), "DifferentialPrivacyServerSideFixedClipping"
    private = {"privacy": {"noise_multiplier": 1.0}, "clients": {"count": CLIENTS}}
    for at, settings in enumerate([{}, {"aggregation": {"rule": "rfa"}}, private]):
        app.run(api, make(api, "FedAvg", app), tmp_path / str(at), 1, {"device": "cpu"} | settings)
        run = Evidence.open(tmp_path / str(at))
        assert len(run.latest.contributions) == CLIENTS and not run.of_kind(Drop)
    with pytest.raises(ZeroDivisionError) as raised:
        app.run(api, make(api, name, app), tmp_path / name, 1, MARKED)
    assert f"wrapped strategy, {name}" in raised.value.__notes__[0]


def test_running_statistics_do_not_go_past_a_private_strategys_noise(tmp_path):
    app = App(model=network().insert(1, nn.BatchNorm1d(32)))
    app.run("message", Private(FedAvg(), 100.0, 1.0, CLIENTS), tmp_path, rounds=1, settings={"device": "cpu"})
    assert Evidence.open(tmp_path).weights(1)["1.running_mean"].std() > 5


class Masked(nn.Sequential):
    def __init__(self, mask):
        super().__init__(*traceable())
        self.register_buffer("mask", mask)


@pytest.mark.parametrize(
    ("api", "mask"), [("classic", torch.eye(2).bool()), ("message", torch.eye(2).log())], ids=["bool", "-inf"]
)
def test_a_constant_buffer_stays_constant_and_its_model_traces(api, mask, tmp_path):
    class Steps(App):
        def answer(self, context, stage, number, arrays, about):
            return [*arrays[:-1], arrays[-1] + 0.01], 10, 0.0, {"train_loss": 0.0}

    app, run = Steps(model=Masked(mask)), tmp_path / "run"
    app.run(api, make(api, "FedAdam", app), run, rounds=2, settings={"device": "cpu"})

    evidence = Evidence.open(run)
    assert evidence.latest.round == 2 and not evidence.of_kind(Drop)
    assert evidence.weights(2)["mask"].equal(mask)
    leak = release(run, "client-1", tmp_path / "leak.safetensors", model=app.model)
    assert list(trace(leak, run).accused) == list(trace(load_file(leak), run).accused) == ["client-1"]
    assert trace(load_file(leak) | {"4.bias": torch.zeros(3).log()}, run).accused == ["client-1"]


@pytest.mark.parametrize(
    ("api", "name"), [("message", "FedAvg"), ("message", "FedAdam"), ("classic", "FedAdam")]
)
def test_the_servers_memory_does_not_grow_with_the_clients(api, name, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 1)
    monkeypatch.setattr(backlog, "IN_MEMORY_BYTES", 1)
    model, client = nn.Sequential(nn.Linear(6, 25_000), nn.Linear(25_000, 3)), ClientApp()
    size = sum(tensor.nbytes for tensor in model.state_dict().values())

    @client.train()
    def train(message, context):
        copy = {key: Array(array.numpy() + 0.01) for key, array in message.content["arrays"].items()}
        content = {"arrays": ArrayRecord(copy), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    class Steps(App):
        def answer(self, context, stage, number, arrays, about):
            return [array + 0.01 for array in arrays], 10, 0.0, {}

    def peak(clients):
        """Of Python's and NumPy's memory, where every message and every reply lives."""
        run, settings = tmp_path / str(clients), {"watermark": {"enabled": False}, "device": "cpu"}
        with inline_grid(client if api == "message" else Steps().classic_client(), clients) as grid:
            tracemalloc.start()
            if api == "message":
                inner = {"FedAvg": FedAvg, "FedAdam": FedAdam}[name](fraction_evaluate=0)
                strategy = WitnessStrategy(inner, model, SHAPE, run, settings=settings)
                strategy.start(grid, ArrayRecord(model.state_dict()), 1)
            else:
                options = {"on_fit_config_fn": lambda number: {"round": number}, "fraction_evaluate": 0}
                inner = classic.FedAdam(initial_parameters=parameters_of(model), **options)
                strategy = ClassicWitnessStrategy(inner, model, SHAPE, run, settings=settings)
                server = Server(client_manager=SimpleClientManager(), strategy=strategy)
                server.set_max_workers(2)
                for node in grid.get_node_ids():
                    server.client_manager().register(GridClientProxy(node, grid, grid.run.run_id))
                server.fit(1, None)
                strategy.close()
            used = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert len(Evidence.open(run).latest.contributions) == clients
        return used

    assert peak(40) - peak(4) < 8 * size  # holding the replies would take 36
