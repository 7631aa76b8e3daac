"""Arrays that travel beside the model, as SCAFFOLD's control variates do."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg as ClassicAvg
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvg, FedMedian
from torch import nn

from fedwitness import ClassicWitnessStrategy, InputError, WitnessStrategy, run_apps, trace
from fedwitness.evidence.entries import Drop
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import state_of

SITES, LR = 4, 0.1
OFF = {
    "watermark": {"enabled": False},
    "aggregation": dict.fromkeys(["update_clip", "model_clip", "noise"], "off"),
}
DRAWS = torch.Generator().manual_seed(0)
Y = torch.arange(256) % 3
X = torch.rand(256, 100, generator=DRAWS) + torch.eye(3).repeat_interleave(34, 1)[Y, :100]


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(100, 96), nn.ReLU(), nn.Linear(96, 3))


NAMES = list(net().state_dict())
START = [tensor.numpy() for tensor in state_of(net()).values()]
ZEROS, COUNT = [np.zeros_like(array) for array in START], len(START)


@dataclass
class Sites:
    """SCAFFOLD's clients. `edit(site, weights, control)` gives the control that a site sends instead."""

    edit: object = None
    controls: dict = field(default_factory=dict)
    received: list = field(default_factory=list)
    trained: dict = field(default_factory=dict)

    def train(self, site, weights, mean):
        self.received.append((site, weights, mean))
        model, own = net(), self.controls.get(site, ZEROS)
        model.load_state_dict(named(weights))
        batches = torch.arange(site, len(X), SITES).split(16)
        for rows in batches:
            loss = nn.functional.cross_entropy(model(X[rows]), Y[rows])
            slopes = torch.autograd.grad(loss, model.parameters())
            for weight, slope, ours, theirs in zip(model.parameters(), slopes, own, mean, strict=True):
                weight.data -= LR * (slope + torch.tensor(theirs - ours))
        self.trained[site] = state_of(model)
        new = [tensor.numpy() for tensor in self.trained[site].values()]
        parts = zip(own, mean, weights, new, strict=True)
        self.controls[site] = [c - m + (a - b) / (LR * len(batches)) for c, m, a, b in parts]
        return new, self.edit(site, weights, self.controls[site]) if self.edit else self.controls[site]


def named(arrays, prefix=""):
    return {prefix + name: torch.tensor(array) for name, array in zip(NAMES, arrays, strict=False)}


def mean_of(lists):
    return [np.mean(each, 0) for each in zip(*lists, strict=True)]


class ClassicScaffold(ClassicAvg):
    """Keeps the control to itself, and adds it to each instruction."""

    control = ZEROS

    def configure_fit(self, server_round, parameters, client_manager):
        packed = ndarrays_to_parameters(parameters_to_ndarrays(parameters) + self.control)
        orders = super().configure_fit(server_round, parameters, client_manager)
        return [(proxy, FitIns(packed, {})) for proxy, _ in orders]

    def aggregate_fit(self, round, results, failures):
        means = mean_of(parameters_to_ndarrays(reply.parameters) for _, reply in results)
        self.control = means[COUNT:]
        return ndarrays_to_parameters(means[:COUNT]), {}


class Scaffold(FedAvg):
    """Sends the control in a record of its own."""

    control = ZEROS

    def configure_train(self, *arguments):
        messages = list(super().configure_train(*arguments))
        for message in messages:
            message.content["control"] = ArrayRecord(self.control)
        return messages

    def aggregate_train(self, round, replies):
        contents = [reply.content for reply in replies if reply.has_content()]
        weights, self.control = (
            mean_of(each[key].to_numpy_ndarrays() for each in contents) for key in ("arrays", "control")
        )
        return ArrayRecord(named(weights)), None


def classic(sites, wrap, kind, rounds):
    class Site(NumPyClient):
        def __init__(self, context):
            self.site = context.node_config["partition-id"]

        def fit(self, parameters, config):
            weights, control = sites.train(self.site, parameters[:COUNT], parameters[COUNT:])
            return weights + control, 64, {}

    seen, first = [], ndarrays_to_parameters(START + ZEROS * (kind is ClassicAvg))
    inner = kind(
        initial_parameters=first,
        min_available_clients=SITES,
        fraction_evaluate=0,
        evaluate_fn=lambda round, arrays, config: seen.append(arrays),
    )
    strategy = wrap(ClassicWitnessStrategy, inner)
    parts = ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=rounds))
    try:
        client = ClientApp(client_fn=lambda context: Site(context).to_client())
        run_apps(ServerApp(server_fn=lambda context: parts), client, SITES, {"backend": "inline"}, "cpu")
    finally:
        getattr(strategy, "close", lambda: None)()
    return seen[-1]


def message(sites, wrap, kind, rounds):
    server, client, final, apart = ServerApp(), ClientApp(), [], issubclass(kind, Scaffold)

    def records(weights, control):
        if apart:
            return {"arrays": ArrayRecord(named(weights)), "control": ArrayRecord(control)}
        return {"arrays": ArrayRecord(named(control, "control.") | named(weights))}

    @client.train()
    def train(message, context):
        arrays = message.content["arrays"].to_numpy_ndarrays()
        control = message.content["control"].to_numpy_ndarrays() if apart else arrays[:COUNT]
        reply = records(*sites.train(context.node_config["partition-id"], arrays[-COUNT:], control))
        return Message(RecordDict(reply | {"metrics": MetricRecord({"num-examples": 64})}), reply_to=message)

    @server.main()
    def main(grid, context):
        strategy = wrap(WitnessStrategy, kind(min_available_nodes=SITES, fraction_evaluate=0))
        result = strategy.start(grid, records(START, ZEROS)["arrays"], num_rounds=rounds)
        final.extend(result.arrays.to_numpy_ndarrays())

    run_apps(server, client, SITES, {"backend": "inline"}, "cpu")
    return final


def federate(kind, sites, run=None, rounds=2, **options):
    def wrap(wrapper, strategy):
        return wrapper(strategy, net(), (100,), run, **options) if run else strategy

    return (classic if issubclass(kind, ClassicAvg) else message)(sites, wrap, kind, rounds)


EVERY_FORM = pytest.mark.parametrize("kind", [ClassicAvg, ClassicScaffold, FedAvg, Scaffold])
BOTH_WAYS = pytest.mark.parametrize("kind", [FedAvg, Scaffold])


@pytest.mark.parametrize("kind", [ClassicAvg, ClassicScaffold, FedAvg, FedAdam, Scaffold])
def test_with_everything_off_the_app_gives_its_plain_weights_and_controls(kind, tmp_path):
    plain, wrapped = federate(kind, Sites()), federate(kind, Sites(), tmp_path, settings=OFF)
    for ours, theirs in zip(wrapped, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@EVERY_FORM
def test_a_site_that_corrects_its_steps_is_traced(kind, tmp_path):
    federate(kind, sites := Sites(), tmp_path)
    assert not Evidence.open(tmp_path).of_kind(Drop)
    assert all(np.abs(mean[0]).max() > 0 for _, _, mean in sites.received[SITES:])
    assert list(trace(sites.trained[1], tmp_path).accused) == ["client-1"]


@EVERY_FORM
def test_a_control_that_is_its_clients_code_frames_nobody(kind, tmp_path):
    def own_code(site, weights, control):
        return [1e3 * (a - b) for a, b in zip(weights, START, strict=True)] if site == 1 else control

    def noisy(site, weights, control):  # so that the others' controls are as long, and the clip leaves it
        return [
            np.float32(each + rng.normal(0, 0.05, each.shape)) for each in own_code(site, weights, control)
        ]

    rng = np.random.default_rng(0)
    federate(kind, sites := Sites(noisy), tmp_path, settings={"aggregation": {"update_clip": "off"}})
    heard = sites.received[-1][2]
    scale = 0.05 * np.linalg.norm(START[0]) / np.linalg.norm(heard[0])
    verdict = trace(named([a + np.float32(scale) * b for a, b in zip(START, heard, strict=True)]), tmp_path)
    victim = next(each for each in verdict.clients if each.name == "client-1")
    assert victim.score + victim.allowance > 3 * verdict.threshold
    assert not verdict.accused


@BOTH_WAYS
def test_one_huge_control_is_clipped_and_one_with_nan_is_dropped(kind, tmp_path):
    def hostile(site, weights, control):
        return [each + np.float32({0: 1e6, 1: np.nan}.get(site, 0)) for each in control]

    federate(kind, sites := Sites(hostile), tmp_path)
    assert {(each.client, "NaN" in each.reason) for each in Evidence.open(tmp_path).of_kind(Drop)} == {
        ("client-1", True)
    }
    assert max(np.abs(each).max() for each in sites.received[-1][2]) < 10


def test_a_stray_array_of_one_client_never_reaches_the_strategy(tmp_path):
    federate(ClassicScaffold, Sites(lambda site, _, control: control + ZEROS[:1] * (site == 0)), tmp_path)
    assert Evidence.open(tmp_path).latest.round == 2


@pytest.mark.parametrize("kind", [ClassicAvg, FedAvg])
def test_a_resumed_run_sends_the_controls_that_it_ended_with(kind, tmp_path):
    ended = federate(kind, Sites(), tmp_path, rounds=1)
    federate(kind, sites := Sites(), tmp_path, resume=True)
    control = ended[COUNT:] if kind is ClassicAvg else ended[:COUNT]
    assert np.abs(control[0]).max() > 0 and len(sites.received) == SITES
    assert all(np.array_equal(a, b) for a, b in zip(sites.received[0][2], control, strict=True))


@pytest.mark.parametrize(
    "control",
    [
        START,
        [np.float32(0.99 * each + 1e-3) for each in START],
        [np.concatenate([each.ravel() for each in START])],
    ],
    ids=["itself", "a moving average", "in one vector"],
)
def test_the_model_cannot_ride_beside_its_own_copy(control, tmp_path):
    with pytest.raises(InputError, match="would leave unmarked"):
        federate(type("Leaky", (Scaffold,), {"control": control}), sites := Sites(), tmp_path)
    assert not sites.received


@pytest.mark.parametrize(("kind", "aggregation"), [(FedAvg, {"rule": "median"}), (FedMedian, {})])
def test_a_robust_rule_refuses_what_would_go_round_it(kind, aggregation, tmp_path):
    with pytest.raises(InputError, match="covers the model alone"):
        federate(kind, sites := Sites(), tmp_path, settings={"aggregation": aggregation})
    assert not sites.received


def test_noise_does_not_pile_up_in_a_control_that_adds_up_changes(tmp_path):
    def error(run, **watermark):
        last, kept = {}, []

        def change(site, weights, control):
            before, last[site] = last.get(site, ZEROS), control
            return [now - then for now, then in zip(control, before, strict=True)]

        class Adding(Scaffold):
            def aggregate_train(self, *arguments):
                before, result = self.control, super().aggregate_train(*arguments)
                self.control = kept[:] = [a + b for a, b in zip(before, self.control, strict=True)]
                return result

        settings = {"watermark": watermark, "aggregation": {"noise": 0.002, "update_clip": "off"}}
        federate(Adding, Sites(change), run, rounds=12, settings=settings)
        return np.linalg.norm(kept[0] - mean_of(last.values())[0])

    # No total may be kept for clients that are said to be stateless.
    assert error(tmp_path / "totals") < error(tmp_path / "none", stateless_clients=True) / 2
