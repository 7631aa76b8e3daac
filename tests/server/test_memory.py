"""What the server lets go of. Each of these is as large as the model."""

import gc
import weakref

import psutil
import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from fedwitness.models.running import forget_weights
from fedwitness.server import held_copies, rehearsal
from fedwitness.server.engine import Engine
from fedwitness.server.exchange import exchange
from fedwitness.server.opening import open_run
from fedwitness.server.rounds import Round
from fedwitness.server.rules.mean import Mean
from fedwitness.server.shelf import Shelf
from fedwitness.server.training_round import TrainingRound
from fedwitness.settings import parse_settings
from fedwitness.simulation.inline import inline_grid


@pytest.fixture
def issuer(tmp_path):
    model = nn.Sequential(nn.Linear(40, 60), nn.ReLU(), nn.Linear(60, 3))
    issuer = open_run(tmp_path / "run", parse_settings({"device": "cpu"}), model, (40,), 3)
    assert all(each.any() for each in model.parameters())  # the caller's model keeps its weights
    with issuer.run:
        yield issuer


def test_a_finished_round_holds_neither_its_aggregate_nor_its_first_model(issuer):
    round = TrainingRound(issuer, 1, Mean())
    round.accept("a", {name: t + 0.01 for name, t in round.copy_for("a").items()}, 100)
    round.flush()
    held = [weakref.ref(state["0.weight"]) for state in (issuer.reference, round.rule.finish().parameters)]
    assert round.noise and round.finish(lambda _: None) and issuer.reference
    assert [each() for each in held] == [None, None]


def test_a_copy_that_brings_no_update_is_not_kept(issuer):
    round = Round(issuer, 1, "evaluate")
    sent = weakref.ref(round.copy_for("a")["0.weight"])
    assert sent() is None and list(round.outstanding) == ["a"]


def test_a_message_is_freed_before_the_next_copy_is_marked(issuer):
    engine, sent = Engine(issuer), []

    def noted(message):
        sent.append(weakref.ref(message.content.array_records["arrays"]))
        return message

    def messages(grid):
        for node, client in grid.names.items():
            assert not any(each() for each in sent)
            plain = Message(RecordDict({"config": ConfigRecord()}), node, "evaluate")
            yield noted(engine.send(client, plain, "arrays"))

    gc.disable()
    try:
        with inline_grid(ClientApp(), 3) as grid:
            assert len(list(exchange(grid, messages(grid), None, 4))) == 3
    finally:
        gc.enable()


def test_a_reply_becomes_its_update_in_place_against_a_copy_on_the_disk(issuer, monkeypatch):
    monkeypatch.setattr(held_copies, "IN_MEMORY_BYTES", 0)
    round = TrainingRound(issuer, 1, Mean())
    reply = {name: t + 0.01 for name, t in round.copy_for("a").items()}
    round.absorb("a", reply, 100)
    round.flush()
    for state in (reply, round.rule.finish().parameters):
        torch.testing.assert_close(state, {name: torch.full_like(t, 0.01) for name, t in reply.items()})


def test_a_wide_models_trial_copy_is_traced_at_a_glance(tmp_path, monkeypatch):
    monkeypatch.delattr(rehearsal, "WeightReader")  # which reads the whole copy, in three times its size
    model = nn.Sequential(nn.Linear(4096, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3))
    with open_run(tmp_path, parse_settings({"device": "cpu"}), model, (4096,), 3).run as run:
        assert run.amplitudes


def test_forgotten_weights_take_no_memory_and_can_be_written_again():
    model = nn.Sequential(nn.Linear(4096, 4096), nn.BatchNorm1d(4096))
    model.append(model[0])
    before = psutil.Process().memory_info().rss
    forget_weights(model)
    assert before - psutil.Process().memory_info().rss > model[0].weight.nbytes / 2
    assert not model[0].weight[-1].any() and model[1].running_var.all()
    nn.init.ones_(model[0].bias)
    assert model[2].bias.all() and not model[1].bias.any()


def test_states_come_off_a_shelf_whole_and_in_any_order(tmp_path):
    def state():
        return {"turned": torch.rand(3, 5).T, "half": torch.rand(()).bfloat16(), "empty": torch.rand(0, 2)}

    shelf, states = Shelf(tmp_path), [state(), state(), {}, state()]
    places = [shelf.put(each) for each in states[:3]]
    dict(places[0])
    places.append(shelf.put(states[3]))
    for place, put in reversed(list(zip(places, states, strict=True))):
        torch.testing.assert_close(dict(place), put, rtol=0, atol=0)
