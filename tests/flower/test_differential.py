"""With marks, clipping and noise off, an app cannot tell that it is wrapped."""

import math

import pytest
import torch
from flower.apps import ALL_OFF, CLIENTS, App, assert_same, flat, network
from flower.shipped import SHIPPED, make
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.server import strategy as classic
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Private
from flwr.serverapp.strategy import FedAdam, FedAvg, Result
from torch import nn

from fedwitness.evidence.reading import Evidence

# None in round 1, one in round 2, and most in round 3.
FAILING = frozenset({(1, 2), (1, 3), (2, 3), (3, 3), (4, 3)})


def compare(api, strategy, folder, settings=ALL_OFF, options=None, **app):
    """`strategy(app)` makes one. Whatever it keeps in `seen` is compared too."""
    outcomes = []
    for where in (None, folder):
        own = App(**app)
        made = strategy(own)
        try:
            result = own.run(api, made, where, settings=settings, **(options or {}))
        except ValueError as error:
            result = str(error)
        outcomes.append([result, own.received, own.evaluated, getattr(made, "seen", None)])
    assert_same(*reversed(outcomes))
    return outcomes[1]


@pytest.mark.parametrize("down", [frozenset(), FAILING], ids=["healthy", "failing"])
@pytest.mark.parametrize(("api", "name"), SHIPPED)
def test_every_shipped_strategy_gives_the_same_weights_metrics_and_messages(api, name, down, tmp_path):
    # These two draw noise for each result in turn, and Flower's threads leave that order to chance.
    noise = 0 if name.startswith("DPFedAvg") else 0.01
    result, received, evaluated, _ = compare(
        api,
        lambda app: make(api, name, app, noise),
        tmp_path,
        options={"rounds": 3 if down else 2},
        down=down,
    )

    assert len(received) >= 2 * CLIENTS and evaluated[-1][1] != evaluated[0][1]
    assert isinstance(result, dict) or (down and name == "Bulyan")  # which wants three replies
    run = Evidence.open(tmp_path)
    assert_same(flat(run.weights(run.latest.model).values()), evaluated[-1][1])


class Schedule(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] *= 0.5
        return super().configure_train(server_round, arrays, config, grid)


class ReadsReplies(FedAvg):
    def aggregate_train(self, server_round, replies):
        self.seen = [
            (
                list(reply.content),
                reply.content["notes"]["text"],
                flat(reply.content.pop("control").to_numpy_ndarrays()),
                flat(reply.content["weights"].to_numpy_ndarrays()),
            )
            if reply.has_content()
            else reply.error.reason
            for reply in replies
        ]
        return super().aggregate_train(server_round, replies)


class OwnLoop(FedAvg):
    """As in Flower's advanced example, with an argument of its own. `keep` picks replies."""

    def start(
        self, grid, initial_arrays, num_rounds=3, train_config=None, evaluate_fn=None, keep=slice(None)
    ):
        result, self.seen = Result(arrays=initial_arrays), []
        for number in range(1, num_rounds + 1):
            train_config["lr"] *= 0.5
            replies = self.exchange(grid, self.configure_train(number, result.arrays, train_config, grid))
            self.seen += [flat(reply.content["weights"].to_numpy_ndarrays()) for reply in replies]
            result.arrays, result.train_metrics_clientapp[number] = self.aggregate_train(
                number, replies[keep]
            )
            if number % 2:
                result.evaluate_metrics_serverapp[number] = evaluate_fn(number, result.arrays)
        farewell = RecordDict({"arrays": result.arrays, "config": ConfigRecord({"server-round": 0})})
        replies = self.exchange(grid, [Message(farewell, node, "evaluate") for node in grid.get_node_ids()])
        self.seen += [dict(reply.content["scores"]) for reply in replies]
        return result

    def exchange(self, grid, messages):
        return grid.send_and_receive(messages)


class PushesAndPulls(OwnLoop):
    def exchange(self, grid, messages):
        return [reply for each in grid.push_messages(messages) for reply in grid.pull_messages([each])]


def test_a_schedule_written_into_the_config_lasts(tmp_path):
    _, received, _, _ = compare("message", lambda _: Schedule(), tmp_path)
    assert [received[number, "train", 0]["config"]["lr"] for number in (1, 2, 3)] == [0.05, 0.025, 0.0125]


def test_the_central_evaluation_keeps_its_turn_where_the_app_could_tell(tmp_path):
    class Watches(FedAvg):
        def aggregate_evaluate(self, server_round, replies):
            self.seen.append(len(self.app.evaluated))

    def strategy(app):
        made = Watches()
        made.app, made.seen = app, []
        return made

    *_, seen = compare("message", strategy, tmp_path)
    assert seen == [1, 2, 3]


def test_further_records_and_failures_reach_the_strategy(tmp_path):
    extras = {"notes": ConfigRecord({"text": "x"}), "control": ArrayRecord({"c": torch.ones(2)})}
    *_, seen = compare("message", lambda _: ReadsReplies(), tmp_path, extras=extras, down=FAILING)
    assert seen.count("RuntimeError: down") == 4


@pytest.mark.parametrize("keep", [slice(None), slice(2)], ids=["all", "some"])
@pytest.mark.parametrize("kind", [OwnLoop, PushesAndPulls])
def test_a_strategys_own_start_runs_and_the_ledger_says_who_aggregated(kind, keep, tmp_path):
    compare("message", lambda _: kind(), tmp_path, options={"keep": keep})
    run = Evidence.open(tmp_path)
    assert run.latest.rule == ("fedavg" if keep == slice(None) else f"flower:{kind.__name__}")
    assert len(run.copies) == 4 * CLIENTS


def test_bounds_taken_from_part_of_a_round_are_said_and_not_passed_off_as_our_rule(tmp_path, caplog):
    App().run("message", PushesAndPulls(), tmp_path, 1, settings={"device": "cpu"})
    assert "a few at a time" in caplog.text
    assert Evidence.open(tmp_path).latest.rule == "flower:PushesAndPulls"


def test_a_metrics_function_sees_the_replies_arrays(tmp_path):
    def first_weights(contents, key):
        return MetricRecord({"w": [flat(each["weights"].to_numpy_ndarrays())[0] for each in contents]})

    compare("message", lambda _: FedAvg(train_metrics_aggr_fn=first_weights), tmp_path)


@pytest.mark.parametrize("inside_another", [False, True])
@pytest.mark.parametrize(
    "weight", [lambda site: 3 + site, lambda site: 0.1 + site / 7], ids=["whole", "part"]
)
def test_a_weight_under_the_apps_own_key_counts(inside_another, weight, tmp_path):
    def strategy(app):
        inner = FedAvg(weighted_by_key="n")
        return Private(inner, 0.01, 0.4, CLIENTS) if inside_another else inner

    compare("message", strategy, tmp_path, weight_key="n", more_metrics=lambda site: {"n": weight(site)})


@pytest.mark.parametrize(
    ("api", "metrics"),
    [
        ("classic", lambda site: {"rare": 0.2} if site == 2 else {}),
        ("classic", lambda site: {"auc": math.nan if site == 2 else 0.7}),
        ("message", lambda site: {"auc": math.nan if site == 2 else 0.7}),
    ],
)
def test_a_client_with_an_odd_metric_still_counts(api, metrics, tmp_path):
    compare(api, lambda app: make(api, "FedAvg", app), tmp_path, more_metrics=metrics)


def test_a_strategy_that_accepts_no_failure_voids_the_round(tmp_path):
    def strict(app):
        return classic.FedAvg(accept_failures=False, **app.classic_options())

    compare("classic", strict, tmp_path, down=frozenset({(1, 2)}))
    assert [each.round for each in Evidence.open(tmp_path).checkpoints] == [0, 1, 3]


@pytest.mark.parametrize("strategy", [lambda _: FedAvg(), lambda _: FedAdam(eta=0.05, tau=0.01)])
def test_running_statistics_move_as_they_do_unwrapped(strategy, tmp_path):
    compare("message", strategy, tmp_path, model=network().insert(1, nn.BatchNorm1d(32)))


@pytest.mark.parametrize("api", ["message", "classic"])
def test_marks_leave_no_trace_in_what_the_server_sees(api, tmp_path):
    class Steps(App):
        def answer(self, context, stage, number, arrays, about):
            return [array + 0.01 * number for array in arrays], 10, 1.0, {"train_loss": 1.0}

    marked = ALL_OFF | {"watermark": {"enabled": True}}
    plain, wrapped = Steps(), Steps()
    theirs = plain.run(api, make(api, "FedAdam", plain))
    assert_same(wrapped.run(api, make(api, "FedAdam", wrapped), tmp_path, settings=marked), theirs)
    assert all(copy.marked for copy in Evidence.open(tmp_path).copies)
