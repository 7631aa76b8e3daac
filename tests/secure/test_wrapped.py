"""Own apps on either API under secure sums, and apps that run Flower's own SecAgg+."""

import numpy as np
import pytest
import torch
from flower.apps import CLIENTS, SHAPE, App, parameters_of
from flower.shipped import make
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import fixedclipping_mod, secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import bytes_to_ndarray, ndarray_to_bytes
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as classic
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow, SecAggWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

import fedwitness
from fedwitness import ClassicWitnessStrategy, InputError, WitnessStrategy, run_apps
from fedwitness.evidence.entries import Drop, Relay
from fedwitness.evidence.reading import Evidence
from fedwitness.secure.mod import SecureMod
from fedwitness.simulation import inline

SECURE = {"device": "cpu", "aggregation": {"secure": True}}
EXACT = {"noise": "off", "model_clip": "off", "update_clip": 100}


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 160), nn.ReLU(), nn.Linear(160, 160), nn.ReLU(), nn.Linear(160, 3))


class Gentle(App):
    """Its clients' steps are small beside a mark, as real ones are."""

    def answer(self, context, stage, number, arrays, about):
        trained, *rest = super().answer(context, stage, number, arrays, about)
        return [old + (new - old) / 50 for old, new in zip(arrays, trained, strict=True)], *rest


def numbers(value):
    if isinstance(value, dict):
        return [n for key in sorted(value) for n in numbers(value[key])]
    return [n for each in value for n in numbers(each)] if isinstance(value, list | tuple) else [value]


@pytest.mark.parametrize("name", ["FedAvg", "FedProx", "FedAvgM", "FedYogi"])
@pytest.mark.parametrize("api", ["message", "classic"])
def test_an_app_gets_the_model_and_the_mean_metrics_that_it_gets_unwrapped(api, name, tmp_path):
    def run(*wrapping):
        app = App(down=frozenset({(1, 2)}))
        options = {"fit_metrics_aggregation_fn": mean_loss} if api == "classic" else {}
        strategy = make(api, name, app)
        vars(strategy).update(options)
        return app.run(api, strategy, *wrapping), app

    def mean_loss(results):
        return {"loss": np.average([m["train_loss"] for _, m in results], weights=[n for n, _ in results])}

    settings = SECURE | {"watermark": {"enabled": False}, "aggregation": {"secure": True, **EXACT}}
    (plain, unwrapped), (secure, wrapped) = run(), run(tmp_path, 3, settings)
    assert numbers(secure) == pytest.approx(numbers(plain), abs=2e-5)
    assert [each["config"] for each in map(wrapped.received.get, unwrapped.received)] == [
        each["config"] for each in unwrapped.received.values()
    ]


@pytest.mark.parametrize("api", ["message", "classic"])
def test_a_wrapped_apps_copies_keep_their_theorem_and_its_metrics_are_paid_for(api, tmp_path):
    app = Gentle(model=wide())
    app.run(api, make(api, "FedAvg", app), tmp_path, 2, SECURE)
    shapes = {name: t.shape for name, t in app.model.state_dict().items()}
    parts = torch.tensor(app.received[2, "train", 3]["arrays"]).split([s.numel() for s in shapes.values()])
    leak = {name: (t + 1e-4).view(shape) for (name, shape), t in zip(shapes.items(), parts, strict=True)}
    verdict = fedwitness.trace(leak, tmp_path)
    assert (verdict.accused, verdict.clients[0].basis) == (["client-3"], "proved")
    heard = next(each.heard for each in Evidence.open(tmp_path).of_kind(Relay) if each.heard)
    assert len(heard) == CLIENTS and all(64 < bits < 2000 for bits in heard.values())


class OwnMean(FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize(
    "strategy",
    [
        lambda app: make("message", "FedMedian", app),
        lambda app: make("message", "QFedAvg", app),
        lambda app: make("message", "DifferentialPrivacyServerSideFixedClipping", app),
        lambda app: make("message", "DifferentialPrivacyClientSideAdaptiveClipping", app),
        lambda app: OwnMean(),
    ],
)
def test_a_strategy_that_may_need_single_updates_is_refused_before_the_run_exists(strategy, tmp_path):
    app = App()
    with pytest.raises(InputError, match="may need each client's update"):
        WitnessStrategy(strategy(app), app.model, SHAPE, tmp_path / "run", settings=SECURE)
    assert not (tmp_path / "run").exists()


def test_on_flowers_own_nodes_only_those_with_the_mod_are_sent_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(inline, "call_app", lambda app, message, context: app(message, context))
    trained = []

    def run(folder, masking):
        def mod(message, context, app):
            has_mod = context.node_config["partition-id"] < masking
            return SecureMod()(message, context, app) if has_mod else app(message, context)

        client, model = ClientApp(mods=[mod]), App().model

        @client.train()
        def train(message, context):
            content = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 5})}
            trained.append(context.node_config["partition-id"])
            return Message(RecordDict(content), reply_to=message)

        strategy = WitnessStrategy(FedAvg(fraction_evaluate=0), model, SHAPE, folder, settings=SECURE)
        with inline.inline_grid(client, 4) as grid:
            strategy.start(grid, ArrayRecord(model.state_dict()), 1)

    with pytest.raises(InputError, match=r"Only 2 clients .* mods=\[fedwitness.SecureMod"):
        run(tmp_path / "two", 2)
    assert not trained
    run(tmp_path / "three", 3)
    assert sorted(trained) == [0, 1, 2] and len(Evidence.open(tmp_path / "three").latest.contributions) == 3


def in_workflow(
    folder, fit_workflow, mods, fit, rounds=2, around=lambda inner: inner, resume=False, **tables
):
    """`fit(site, arrays)` gives a client's arrays and count. Gives the run, and each site's last arrays."""
    held, model = {}, nn.Sequential(wide(), nn.BatchNorm1d(3))

    model.scale = nn.Parameter(torch.tensor(2.0))

    class Scripted(NumPyClient):
        def __init__(self, context):
            self.site = context.node_config["partition-id"]

        def fit(self, parameters, config):
            arrays, count = fit(self.site, parameters)
            held[self.site] = dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True))
            return arrays, count, {"loss": 0.5}

    server, client = ServerApp(), ClientApp(client_fn=lambda c: Scripted(c).to_client(), mods=mods)
    inner = classic.FedAvg(
        fraction_evaluate=0, min_available_clients=4, initial_parameters=parameters_of(model)
    )

    @server.main()
    def main(grid, context):
        options = {"settings": {"device": "cpu", **tables}, "resume": resume}
        strategy = ClassicWitnessStrategy(around(inner), model, SHAPE, folder, **options)
        DefaultWorkflow(fit_workflow)(grid, LegacyContext(context, ServerConfig(num_rounds=rounds), strategy))
        strategy.close()

    run_apps(server, client, 4, {"backend": "inline"}, "cpu")
    return Evidence.open(folder), held


def shifting(site, arrays):
    if site == 3:
        raise RuntimeError("down")
    return [np.asarray(a + 0.001 * (1 + site), a.dtype) for a in arrays], 300 * (1 + site)


@pytest.mark.parametrize(
    ("workflow", "mods", "secure"),
    [
        (SecAggPlusWorkflow(1.0, 3), [secaggplus_mod], False),
        (SecAggWorkflow(3, max_weight=200, clipping_range=16.0), [secaggplus_mod], False),
        (None, [SecureMod()], True),
    ],
)
def test_in_a_workflow_the_model_moves_by_the_mean_update_and_keeps_no_mark(workflow, mods, secure, tmp_path):
    run, held = in_workflow(tmp_path, workflow, mods, shifting, aggregation={"secure": secure, **EXACT})
    first, last = run.weights(0), run.weights(run.latest.model)
    for name in run.start.trainable:
        assert (last[name] - first[name]).allclose(torch.tensor(2 * 0.001 * 14 / 6), atol=1e-4)
    assert last["1.num_batches_tracked"] == 2
    assert (held[0]["0.2.weight"] - last["0.2.weight"]).std() > 1e-3  # a mark is far larger than that error
    assert {(p.examples, p.norm) for p in run.latest.contributions} == {(n, None) for n in (300, 600, 900)}


def test_the_users_of_flowers_secagg_are_told_its_limits_and_their_copies_trace(tmp_path, caplog):
    def private(inner):
        return classic.DifferentialPrivacyClientSideFixedClipping(inner, 0.001, 1.0, 4)

    def run(rounds):
        def fit(site, arrays):
            return shifting(site % 3, arrays)

        mods = [secaggplus_mod, fixedclipping_mod]
        return in_workflow(tmp_path, SecAggPlusWorkflow(3, 2), mods, fit, rounds, private, resume=True)

    run(1)
    evidence, held = run(2)
    assert evidence.latest.round == 2 and not evidence.latest.covered and "seeds of 32 bits" in caplog.text
    verdict = fedwitness.trace(held[2], tmp_path)
    assert (verdict.accused, verdict.clients[0].basis) == (["client-2"], "measured")
    assert not fedwitness.trace(tmp_path / "global.safetensors", tmp_path).accused


@pytest.mark.parametrize("lie", ["claim", "wrap"])
def test_no_lie_under_flowers_secagg_leaves_the_others_marks_in_the_model(lie, tmp_path):
    def lying(message, context, app):
        reply = app(message, context)
        if "fitres.num_examples" in reply.content and context.node_config["partition-id"] == 0:
            if lie == "claim":
                reply.content["fitres.num_examples"]["num_examples"] = 900
            else:  # to where a sum of values near zero lies just over or under the modulus
                masked = reply.content["secaggplus_configs"]["masked_params"]
                masked[2] = ndarray_to_bytes((bytes_to_ndarray(masked[2]) - 3 * 2**21) % 2**32)
        return reply

    with pytest.raises(InputError, match="untrained"):
        in_workflow(tmp_path, SecAggPlusWorkflow(1.0, 3), [lying, secaggplus_mod], shifting, rounds=1)
    assert "the secure sum is lost" in Evidence.open(tmp_path).of_kind(Drop)[0].reason


@pytest.mark.parametrize(
    ("aggregation", "reason"), [({"secure": True}, "as well as"), ({"rule": "median"}, "only a mean")]
)
def test_what_cannot_go_with_flowers_secagg_is_refused_before_a_copy_is_made(aggregation, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        in_workflow(tmp_path, SecAggPlusWorkflow(3, 2), [secaggplus_mod], shifting, aggregation=aggregation)
    assert not Evidence.open(tmp_path).copies


def test_a_run_whose_every_secagg_round_halts_does_not_end_as_if_it_had_trained(tmp_path):
    with pytest.raises(InputError, match="untrained"):
        in_workflow(tmp_path, SecAggWorkflow(4), [secaggplus_mod], shifting)
