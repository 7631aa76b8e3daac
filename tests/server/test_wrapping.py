import pytest
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAdam, FedAvg
from server.wrapped import SHAPE, Net, federate
from torch import nn

from fedwitness import WitnessStrategy
from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence


class SendsASecondModel(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        messages = list(super().configure_train(server_round, arrays, config, grid))
        messages[0].content["teacher"] = arrays
        return messages


class SendsByItself(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        node = next(iter(grid.get_node_ids()))
        grid.send_and_receive([Message(RecordDict({"arrays": arrays, "config": config}), node, "train")])
        return []


class SendsWeightsAsBytes(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["teacher"] = [array.data for array in arrays.values()]
        return super().configure_train(server_round, arrays, config, grid)


class SendsWeightsAsNumbers(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["head"] = arrays["6.weight"].numpy().ravel().tolist()
        return super().configure_train(server_round, arrays, config, grid)


class Asks(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        self.answers = grid.send_and_receive([Message(RecordDict(), n, "query") for n in grid.get_node_ids()])
        return super().configure_train(server_round, arrays, config, grid)


class EditsTheModel(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        doubled = ArrayRecord({name: 2 * tensor for name, tensor in arrays.to_torch_state_dict().items()})
        return super().configure_train(server_round, doubled, config, grid)


@pytest.mark.parametrize(
    "strategy", [SendsASecondModel, SendsByItself, EditsTheModel, SendsWeightsAsBytes, SendsWeightsAsNumbers]
)
def test_a_strategy_that_would_send_unmarked_arrays_is_stopped_first(strategy, tmp_path):
    reached = []
    with pytest.raises(InputError, match="unmarked"):
        federate("message", tmp_path, lambda client, state: reached.append(client), strategy=strategy())
    assert not reached


def test_a_strategy_may_ask_the_nodes_its_own_questions(tmp_path):
    strategy = Asks(fraction_evaluate=0)
    run = federate("message", tmp_path, strategy=strategy, rounds=1)
    assert len(strategy.answers) == len(run.rounds[0].contributions) == 4


@pytest.mark.parametrize(
    ("strategy", "settings", "cause"),
    [
        (FedAdam(), {"aggregation": {"rule": "median"}}, "aggregates in its own way"),
        (FedAvg(), {"clients": {"groups": 2}}, "not for a wrapper"),
    ],
)
def test_settings_that_a_wrapper_would_ignore_are_refused(strategy, settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        WitnessStrategy(strategy, Net(), SHAPE, tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()


def test_a_model_that_cannot_be_marked_is_refused_before_round_one(tmp_path):
    with pytest.raises(InputError, match="cannot be marked"):
        WitnessStrategy(FedAvg(), Net(), (3, 6, 6), tmp_path / "run")


def test_the_run_rebuilds_a_model_whose_class_needs_no_arguments(tmp_path):
    WitnessStrategy(FedAvg(), Net(), SHAPE, tmp_path).close()
    assert repr(Evidence.open(tmp_path).architecture.build()) == repr(Net())


def test_a_model_changed_after_construction_is_not_taken_for_its_class(tmp_path, caplog):
    model = Net()
    model[2] = nn.Tanh()
    WitnessStrategy(FedAvg(), model, SHAPE, tmp_path).close()
    assert Evidence.open(tmp_path).settings.model.factory is None
    assert "--model" in caplog.text
