"""A wrapped run that stops, for whatever cause, goes on as if it had not."""

import json
import random
import shutil
from collections import defaultdict, deque
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
from flower.apps import ALL_OFF, CLIENTS, SHAPE, App, assert_same, network, traceable
from flower.shipped import make
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import NeighboringRelation, PrivacyConfig, RdpAccountant, SamplingMethod
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Private
from flwr.serverapp.strategy import FedAdam, FedAvg, Result
from hypothesis import given
from hypothesis import strategies as st
from runs import small_settings

from fedwitness import EvidenceError, InputError, WitnessStrategy, release, simulate, trace
from fedwitness.evidence import paths
from fedwitness.evidence.reading import Evidence
from fedwitness.simulation.inline import inline_grid
from fedwitness.wrappers.packing import pack, pack_attribute, restored, unpack

BOTH_APIS = pytest.mark.parametrize("api", ["message", "classic"])
MARKED = ALL_OFF | {"watermark": {"enabled": True}}


def failing(strategy, hook, at):
    """The strategy, with a hook that raises in that round."""
    inner = getattr(strategy, hook)

    def raising(server_round, *arguments, **options):
        if server_round == at:
            raise ZeroDivisionError("a bug of the app's")
        return inner(server_round, *arguments, **options)

    setattr(strategy, hook, raising)
    return strategy


def interrupted(api, strategy, folder, hook, at=3):
    """Four rounds, plain and with a restart. The second half's app and strategy are new objects."""
    plain, first, second = App(), App(), App()
    expected = plain.run(api, strategy(plain), rounds=4)
    with pytest.raises(ZeroDivisionError) as raised:
        first.run(api, failing(made := strategy(first), hook, at), folder, 4, resume=True)
    [note] = raised.value.__notes__
    assert f"wrapped strategy, {type(made).__name__}" in note and "resume=True" in note
    result = second.run(api, strategy(second), folder, 4, resume=True)
    assert_same(first.received | second.received, plain.received)
    return expected, result, second


@BOTH_APIS
@pytest.mark.parametrize("name", ["FedAdam", "FedAvgM", "DifferentialPrivacyServerSideAdaptiveClipping"])
def test_a_server_optimiser_goes_on_from_its_state(api, name, tmp_path):
    hook = "aggregate_train" if api == "message" else "aggregate_fit"
    expected, result, second = interrupted(api, lambda app: make(api, name, app, noise=0), tmp_path, hook)

    if api == "classic":  # Flower's own loop fills its history only from the rounds that it runs
        expected, result = (
            {key: each[key] for key in ("arrays", "losses_centralized")} for each in (expected, result)
        )
    assert_same(result, expected)
    assert (
        {number for number, _, _ in second.received} == {number for number, _ in second.evaluated} == {3, 4}
    )
    assert [each.round for each in Evidence.open(tmp_path).checkpoints] == [0, 1, 2, 3, 4]
    assert [path.name for path in (tmp_path / paths.STRATEGY).iterdir()] == ["000004.safetensors"]


class Plateau(FedAvg):
    """Its rate depends on the config's past, on an earlier evaluation and on its own generator."""

    def __init__(self):
        super().__init__()
        self.losses, self.coins = [], random.Random(1)

    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] *= 0.5 + self.coins.random() + sum(self.losses)
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round, replies):
        metrics = super().aggregate_evaluate(server_round, replies)
        self.losses.append(metrics["loss"])
        return metrics


class OwnLoop(FedAdam):
    def start(self, grid, initial_arrays, num_rounds, train_config, evaluate_fn):
        result, self.sizes = Result(arrays=initial_arrays), []
        for number in range(1, num_rounds + 1):
            train_config["lr"] *= 0.5 + sum(self.sizes)
            replies = grid.send_and_receive(self.configure_train(number, result.arrays, train_config, grid))
            result.arrays, result.train_metrics_clientapp[number] = self.aggregate_train(number, replies)
            self.sizes.append(evaluate_fn(number, result.arrays)["loss"])
        return result


@pytest.mark.parametrize(
    ("kind", "hook"),
    [(Plateau, "aggregate_train"), (Plateau, "aggregate_evaluate"), (OwnLoop, "configure_train")],
)
def test_the_apps_own_state_and_schedule_go_on(kind, hook, tmp_path):
    expected, result, _ = interrupted("message", lambda _: kind(), tmp_path, hook)
    assert_same(result, expected)


class Phase(Enum):
    EARLY, LATE = 0.5, 0.9


@dataclass(frozen=True)
class Momentum:
    velocity: dict
    phase: Phase


class Stepper:
    def __init__(self):
        self.weights = {
            name: tensor.clone().requires_grad_() for name, tensor in network().state_dict().items()
        }
        self.optimisers = [torch.optim.SGD(self.weights.values(), lr=1, momentum=0.9)]


class OwnOptimiser(FedAvg):
    """A torch optimiser inside an object of the app's, and after it momentum in a record made in round 1."""

    def __init__(self):
        super().__init__()
        self.stepper, self.momentum = Stepper(), None

    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        self.replies, weights = iter(replies), self.stepper.weights  # it cannot be stored, and is never read
        before = self.momentum or Momentum(dict.fromkeys(weights, 0), Phase.EARLY)
        for name, value in mean.to_torch_state_dict().items():
            weights[name].grad = before.phase.value * before.velocity[name] + weights[name].detach() - value
        self.momentum = Momentum({name: each.grad.clone() for name, each in weights.items()}, Phase.LATE)
        self.stepper.optimisers[0].step()
        return ArrayRecord({name: each.detach() for name, each in weights.items()}), metrics


def test_an_own_optimiser_goes_on_wherever_it_keeps_its_state(tmp_path):
    expected, result, _ = interrupted("message", lambda _: OwnOptimiser(), tmp_path, "aggregate_train")
    assert_same(result, expected)


def test_a_resume_stops_where_it_needs_what_cannot_be_built_again(tmp_path):
    class Lazy(FedAvg):
        optimiser = None

        def configure_train(self, server_round, arrays, config, grid):
            self.optimiser = self.optimiser or torch.optim.Adam(network().parameters())
            return super().configure_train(server_round, arrays, config, grid)

    App().run("message", Lazy(), tmp_path, 1)
    with pytest.raises(InputError, match=r"cannot resume without strategy\.optimiser"):
        App().run("message", Lazy(), tmp_path, 2, resume=True)
    assert Evidence.open(tmp_path).latest.round == 1


def test_a_replay_shows_an_own_loop_the_attributes_that_the_skipped_hooks_set(tmp_path):
    class Counts(OwnLoop):
        def aggregate_train(self, server_round, replies):
            self.replied = len(replies)
            return super().aggregate_train(server_round, replies)

        def start(self, grid, initial_arrays, num_rounds, train_config, evaluate_fn):
            def logging(number, arrays):
                assert self.replied == CLIENTS
                return evaluate_fn(number, arrays)

            return super().start(grid, initial_arrays, num_rounds, train_config, logging)

    expected, result, _ = interrupted("message", lambda _: Counts(), tmp_path, "configure_train")
    assert_same(result, expected)


def test_a_wrapped_run_of_format_1_goes_on(tmp_path, caplog):
    """The first release made this run. If the test fails, mend the code, never the fixture."""
    stored = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "stored")
    run, app = stored / "run", App(model=traceable())
    app.run("message", FedAdam(), run, 2, {"aggregation": {"update_clip": "off"}}, resume=True)
    assert {number for number, stage, _ in app.received if stage == "train"} == {2}
    assert "momentum starts afresh" in caplog.text and Evidence.open(run).latest.round == 2
    assert list(trace(stored / "leak.safetensors", run).accused) == ["client-1"]


def test_flowers_privacy_accountant_forgets_no_release(tmp_path):
    config = PrivacyConfig(
        1e-5, CLIENTS, NeighboringRelation.ADD_OR_REMOVE_ONE, SamplingMethod.NO_AMPLIFICATION
    )
    for rounds in (2, 3):
        strategy = Private(FedAvg(), 1.0, 0.1, CLIENTS, accountant=RdpAccountant(config))
        App(more_metrics=lambda _: {"num-examples": 10}).run(
            "message", strategy, tmp_path, rounds, resume=True
        )
    assert strategy.privacy_spent().num_releases == 3


def test_a_changed_argument_counts_and_what_cannot_be_restored_is_named(tmp_path, caplog):
    App().run("message", FedAdam(eta=0.1), tmp_path, 1)
    strategy = FedAdam(eta=0.2)
    strategy.writer = object()
    App().run("message", strategy, tmp_path, 2, resume=True)
    assert strategy.eta == 0.2 and "cannot restore strategy.writer." in caplog.text


@BOTH_APIS
def test_a_finished_run_sends_nothing_more_and_old_copies_trace_after_a_longer_one(api, tmp_path):
    run, leak, results = tmp_path / "run", tmp_path / "leak.safetensors", []
    for rounds in (1, 1, 2):
        app = App(model=traceable())
        results.append(app.run(api, make(api, "FedAvg", app), run, rounds, MARKED, resume=True))
        assert len(app.received) == (0 if len(results) == 2 else 2 * CLIENTS)
        if len(results) == 1:
            release(run, "client-1", leak, model=app.model)
    assert_same(results[1]["arrays"], results[0]["arrays"])
    assert list(trace(leak, run).accused) == ["client-1"]


def test_a_run_does_not_go_on_with_another_strategy_other_settings_or_damaged_state(tmp_path):
    App().run("message", FedAdam(), tmp_path, 1)
    with pytest.raises(InputError, match="already holds a run"):
        App().run("message", FedAdam(), tmp_path, 2)
    with pytest.raises(InputError, match="started with FedAdam, and cannot go on with FedAvg"):
        App().run("message", FedAvg(), tmp_path, 2, resume=True)
    with pytest.raises(InputError, match=r"watermark\.enabled"):
        App().run("message", FedAdam(), tmp_path, 2, MARKED, resume=True)
    with pytest.raises(InputError, match="started by a strategy wrapper"):
        simulate(small_settings(), tmp_path, resume=True)
    state = tmp_path / paths.strategy_file(1)
    content = state.read_bytes()
    for damaged in (content[:-1] + bytes([content[-1] ^ 1]), content[:100]):
        state.write_bytes(damaged)
        with pytest.raises(EvidenceError, match="damaged"):
            App().run("message", FedAdam(), tmp_path, 2, resume=True)
    state.write_bytes(content)
    assert App().run("message", FedAdam(), tmp_path, 2, resume=True)["arrays"]


@pytest.mark.parametrize("retry", ["same wrapper", "new wrapper", "resume, with other settings"])
@pytest.mark.parametrize(("size", "reason"), [(3, "hold 0 weights"), (977, "arrays")])
def test_a_refused_start_does_not_block_the_retry(retry, size, reason, tmp_path):
    app = App()
    strategy = WitnessStrategy(FedAvg(), app.model, SHAPE, tmp_path, settings=MARKED)
    with inline_grid(app.message_client(), CLIENTS) as grid, pytest.raises(InputError, match=reason):
        strategy.start(grid, ArrayRecord({"only": torch.ones(size)}))
    if retry == "same wrapper":
        app.run("message", strategy, rounds=1)
    else:
        app.run("message", FedAvg(), tmp_path, 1, resume=retry != "new wrapper")
    assert Evidence.open(tmp_path).latest.round == 1


@BOTH_APIS
def test_the_ledger_and_status_claim_only_what_the_run_did(api, tmp_path, cli):
    reports = []

    class Watched(App):
        def evaluate_centrally(self, number, arrays):
            if number == 2:
                reports.append(cli("status", tmp_path).out)
            return 0.0

    app, unused = Watched(), {"training": {"lr": 0.5}, "clients": {"count": 99}, "seed": 7}
    app.run(api, make(api, "FedAvg", app), tmp_path, 2, ALL_OFF | unused)

    recorded = Evidence.open(tmp_path).start.settings
    assert recorded.keys() == {"version", "device", "model", "watermark", "aggregation", "privacy"}
    assert "1 of 2 rounds are finished.\nThe server is running." in reports[0]
    assert "2 of 2 rounds are finished.\nNo server is running." in cli("status", tmp_path).out
    assert {site["state"] for site in json.loads(cli("status", tmp_path, "--json").out)["sites"]} == {
        "unknown"
    }


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


@given(
    st.recursive(
        SCALARS | st.frozensets(st.integers()) | st.just(Path("a/b")),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(SCALARS, inner),
        max_leaves=8,
    )
)
def test_plain_values_come_back_equal(value):
    tensors = {}
    assert unpack(json.loads(json.dumps(pack(value, tensors))), tensors) == value


def test_objects_are_restored_in_place():
    def objects():
        weight = torch.nn.Parameter(torch.ones(2))
        generators = [np.random.default_rng(0), np.random.RandomState(0), torch.Generator().manual_seed(0)]
        return [
            weight,
            torch.optim.Adam([weight]),
            defaultdict(int),
            deque(maxlen=1),
            ConfigRecord(),
            *generators,
        ]

    def step(weight, optimiser, counts, recent, config, modern, legacy, generator):
        weight.grad = torch.rand(2, generator=generator) * modern.random() * legacy.rand()
        optimiser.step()
        counts[1] += 1
        recent.append(np.float32(counts[1]))
        return weight.tolist(), dict(counts), list(recent)

    used, tensors = objects(), {}
    step(*used)
    packed = json.loads(json.dumps([pack_attribute(each, tensors) for each in used]))
    fresh = [restored(*pair, tensors) for pair in zip(objects(), packed, strict=True)]
    assert step(*fresh) == step(*used)
