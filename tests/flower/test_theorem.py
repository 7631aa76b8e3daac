"""Wrapped apps: whatever a client sends reaches others under noise, or is counted, or else accuses nobody."""

import math
import shutil

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as shipped
from safetensors.torch import load_file
from server import wrapped
from torch import nn

from fedwitness import WitnessStrategy, release, trace
from fedwitness.evidence.entries import Disclosure, Relay
from fedwitness.evidence.reading import Evidence
from fedwitness.simulation import run_apps
from fedwitness.tensors import norm, state_of
from fedwitness.theorem.accounts import Accounts
from fedwitness.verification.spills import SPILLED
from fedwitness.verification.statistics.scoring import view_scores
from fedwitness.verification.whitebox.reader import WeightReader

CLIENTS, HEAD = 3, "4.weight"


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(96, 128), nn.ReLU(), nn.Linear(128, 96), nn.ReLU(), nn.Linear(96, 10))


def stepped(site, round, copy):
    generator = torch.Generator().manual_seed(100 * round + site)
    return {name: t + 0.002 * torch.randn(t.shape, generator=generator) for name, t in copy.items()}


def federate(run, strategy=None, reply=stepped, *, rounds=2, says=None, start=None, **options):
    """`reply(site, round, copy)` trains, and `says(copy)` gives further records of an evaluation's reply."""
    server, client, sent, model = ServerApp(), ClientApp(), {}, network()
    model.load_state_dict(start or model.state_dict())
    inner = strategy or shipped.FedAvg(min_available_nodes=CLIENTS)
    options["settings"] = {"device": "cpu"} | options.get("settings", {})
    outer = WitnessStrategy(inner, model, (96,), run, classifier=True, **options)
    server.main()(lambda grid, context: outer.start(grid, ArrayRecord(state_of(model)), num_rounds=rounds))

    def answer(message, context, stage):
        site, round = context.node_config["partition-id"], message.content["config"]["server-round"]
        copy = sent[site, round, stage] = dict(message.content["arrays"].to_torch_state_dict())
        content = {"metrics": MetricRecord({"num-examples": 10, "loss": float(copy[HEAD].sum())})}
        if stage == "train":
            content["arrays"] = ArrayRecord(reply(site, round, copy))
        return Message(
            RecordDict(content | (says(copy) if says and stage != "train" else {})), reply_to=message
        )

    client.train()(lambda message, context: answer(message, context, "train"))
    client.evaluate()(lambda message, context: answer(message, context, "evaluate"))
    client.query()(lambda message, context: Message(RecordDict(), reply_to=message))
    run_apps(server, client, CLIENTS, {"backend": "inline"}, "cpu")
    return sent


def released(run, client):
    return load_file(release(run, client, run.parent / f"{client}.safetensors", model=network()))


def worn(state):
    return {name: tensor.half().float() for name, tensor in state.items()}


def own_round(run, round=2, client="client-1"):
    evidence = Evidence.open(run)
    return Accounts(evidence).own_round(evidence.copies.where(client=client, round=round, stage="train")[0])


@pytest.mark.parametrize("api", ["message", "classic"])
@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam", "FedMedian", "FedTrimmedAvg", "Krum"])
def test_a_shipped_strategy_sees_only_one_noised_aggregate(api, name, tmp_path, monkeypatch):
    home, seen = wrapped.message_strategies if api == "message" else wrapped.classic_strategies, []
    hook = "aggregate_train" if api == "message" else "aggregate_fit"
    plain = getattr(getattr(home, name), hook)

    def watched(self, number, replies, *rest):
        parts = (
            r.content["arrays"]["4.weight"].data if api == "message" else r[1].parameters.tensors[7]
            for r in replies
        )
        if api == "classic" or replies[0].metadata.src_node_id:  # the engine runs Flower's rules too
            seen.append(set(parts))
        return plain(self, number, replies, *rest)

    watched.__module__, watched.__qualname__ = plain.__module__, plain.__qualname__
    monkeypatch.setattr(getattr(home, name), hook, watched)

    def train(client, state):
        return state | {"4.weight": state["4.weight"] + 0.001 * int(client[-1])}, 10

    run = wrapped.federate(api, tmp_path, train, strategy=name).evidence
    assert [len(each) for each in seen] == [1, 1]
    assert not any(each.passed is None or None in each.heard.values() for each in run.of_kind(Relay))
    assert all(0 < max(each.mu.values()) < 1e4 for each in run.of_kind(Disclosure))


def test_a_servers_momentum_gets_less_noise_since_it_adds_it_up(tmp_path):
    federate(tmp_path / "plain", rounds=1)
    federate(tmp_path / "heavy", shipped.FedAvgM(min_available_nodes=CLIENTS, server_momentum=0.9), rounds=1)
    plain, heavy = (Evidence.open(tmp_path / each).latest.noise for each in ("plain", "heavy"))
    assert heavy == pytest.approx(plain / 10, rel=0.3)


class Watching(shipped.FedAvg):
    """It takes the mean, but in the round `odd` the first client's reply alone."""

    def __init__(self, odd=None):
        super().__init__(min_available_nodes=CLIENTS)
        self.odd, self.lengths = odd, []

    def configure_train(self, server_round, arrays, config, grid):
        self.before = arrays.to_torch_state_dict()[HEAD]
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        self.lengths.append(norm([replies[0].content["arrays"].to_torch_state_dict()[HEAD] - self.before]))
        return super().aggregate_train(server_round, replies[:1] if server_round == self.odd else replies)


def test_an_unknown_strategy_sees_noised_updates_until_it_has_taken_their_mean(tmp_path):
    strategy, true = Watching(odd=3), 0.002 * math.sqrt(960)
    sent = federate(tmp_path, strategy, rounds=5)
    assert [length < 1.1 * true for length in strategy.lengths] == [False, True, True, False, True]
    assert own_round(tmp_path, 1).mu > 1.5 * own_round(tmp_path, 5).mu
    verdicts = [trace(worn(sent[1, round, "train"]), tmp_path) for round in (1, 3, 4, 5)]
    assert [each.accused for each in verdicts] == [["client-1"], [], ["client-1"], ["client-1"]]


def test_a_verdict_is_conditional_if_it_needs_a_stateless_client_unless_that_is_declared(tmp_path):
    def long(site, round, copy):
        return {name: t + 4 * (stepped(site, round, copy)[name] - t) for name, t in copy.items()}

    bases = []
    for declared in (False, True):
        run, settings = tmp_path / str(declared), {"watermark": {"stateless_clients": declared}}
        settings["aggregation"] = {"noise": 0.005}
        sent = federate(run, reply=long, rounds=6, settings=settings)
        bases += [trace(worn(sent[1, round, "train"]), run) for round in (1, 6)]
    assert [each.accused for each in bases] == [["client-1"]] * 4
    assert [each.clients[0].basis for each in bases] == ["conditional", "proved", "proved", "proved"]
    assert bases[0].clients[0].assumes == "stateless"


def test_a_client_that_carries_an_early_copy_into_later_rounds_is_not_named_for_anothers_leak(tmp_path):
    first, settings = {}, {"aggregation": {"update_clip": "off", "noise": 0.01}, "watermark": {"budget": 0.3}}

    def keeps(site, round, copy):
        first.setdefault(site, copy)
        return stepped(site, round, first[site] if site == 1 else copy)

    federate(tmp_path / "run", reply=keeps, rounds=5, settings=settings)
    verdict = trace(worn(released(tmp_path / "run", "client-2")), tmp_path / "run")
    assert verdict.accused == ["client-2"]
    run = Evidence.open(tmp_path / "run")
    search, (copy,) = WeightReader(run, None), run.copies.where(client="client-1", round=1, stage="train")
    reading = search.read(search.locate(run.weights(run.latest.model), {}), 0)
    assert view_scores(run.keys, [copy], reading).max() > own_round(run.folder, 1).needs(verdict.threshold)


class WithLastStep(shipped.FedAvg):
    """It averages the arrays in its last evaluation's replies, or sends everyone their tables."""

    def aggregate_evaluate(self, server_round, replies):
        self.last = [reply.content for reply in replies]
        return MetricRecord()

    def start(self, grid, initial_arrays, num_rounds):
        result = super().start(grid, initial_arrays, num_rounds=num_rounds)
        if tuned := [each["arrays"].to_torch_state_dict() for each in self.last if "arrays" in each]:
            mean = ArrayRecord({name: sum(each[name] for each in tuned) / CLIENTS for name in tuned[0]})
            messages = self.configure_evaluate(num_rounds, mean, ConfigRecord(), grid)
            self.aggregate_evaluate(num_rounds, grid.send_and_receive(messages))
        else:
            table = RecordDict({str(at): each["table"] for at, each in enumerate(self.last)})
            grid.send_and_receive([Message(table, node, "query") for node in grid.get_node_ids()])
        return result


@pytest.mark.parametrize("form", ["arrays", "table"])
def test_an_evaluations_reply_that_reaches_others_does_not_accuse_its_sender(tmp_path, form):
    def says(copy):
        return {
            form: ArrayRecord(copy) if form == "arrays" else ConfigRecord({"": copy[HEAD].flatten().tolist()})
        }

    sent = federate(tmp_path / "run", WithLastStep(min_available_nodes=CLIENTS), says=says)
    leak = released(tmp_path / "run", "client-2")
    if form == "table":
        leak[HEAD] = sent[1, 2, "evaluate"][HEAD]
    verdict = trace(leak, tmp_path / "run")
    assert verdict.accused == ["client-2"] and any("accuses nobody" in note for note in verdict.notes)


def test_a_flood_of_metrics_that_goes_no_further_costs_a_verdict_one_bit(tmp_path):
    federate(tmp_path / "plain")
    federate(
        tmp_path / "flood", says=lambda copy: {"junk": ConfigRecord({"": copy[HEAD].flatten().tolist()})}
    )
    assert own_round(tmp_path / "flood", 1).bits == own_round(tmp_path / "plain", 1).bits < 40


def test_a_setting_that_changes_is_paid_for_by_what_the_client_said(tmp_path):
    class Schedule(shipped.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            config["lr"] = 0.9**server_round
            return super().configure_train(server_round, arrays, config, grid)

    federate(tmp_path, Schedule(min_available_nodes=CLIENTS), rounds=3)
    assert 2 * 32 < own_round(tmp_path, 1).bits < 1200 and own_round(tmp_path, 3).bits < 500


@pytest.mark.parametrize("noise", ["auto", "off"])
@pytest.mark.parametrize("second", ["new", "copied", "started"])
def test_a_release_that_its_holder_takes_into_a_second_run_does_not_accuse_it(tmp_path, second, noise):
    first, other, settings = (
        tmp_path / "first",
        tmp_path / second,
        {"aggregation": {"noise": noise, "update_clip": "off"}},
    )
    federate(first, rounds=1, settings=settings)
    own, done = released(first, "client-1"), int(second == "copied")
    if done:
        shutil.copytree(first, other)

    def reply(site, round, copy):
        return stepped(site, round, own if (site, round) == (1, done + 1) and second != "started" else copy)

    start = own if second == "started" else load_file(first / "global.safetensors")
    federate(other, reply=reply, rounds=done + 1, start=start, resume=bool(done), settings=settings)
    leak = released(other, "client-2")
    assert "client-1" in trace(leak, first).accused  # the suspect does hold its code
    verdict = trace(leak, [first, other])
    assert verdict.accused == ["client-2"]
    assert (second, noise) != ("started", "off") or SPILLED in verdict.notes  # no mu can explain it there
