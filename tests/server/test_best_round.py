"""An app's own metrics: kept under any name, shown, and used to pick a round."""

import json

import pytest
from server.wrapped import federate

from fedwitness import release
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Choice
from fedwitness.evidence.evaluations import Evaluation, record_evaluation
from fedwitness.evidence.run_folder import RunFolder
from fedwitness.server.best_round import best_round
from fedwitness.theorem.accounts import Account, Accounts

HOSTILE = "<script>\x1b[2J$x$\n"
CENTRAL = {"val/mAP@0.5": [0.1, 0.7, 0.3], "dice_loss": [3.0, 2.0, 1.0], HOSTILE: [1e308, -1e308, 0.0]}


@pytest.fixture(scope="module")
def app_run(tmp_path_factory):
    def evaluate(number, *_):
        return [9.0, 0.2, 0.4, 0.2][number], {name: values[number - 1] for name, values in CENTRAL.items()}

    run, pooled = tmp_path_factory.mktemp("app") / "run", iter([0.9, 0.5, 0.6])
    options = {"evaluate_metrics_aggregation_fn": lambda _: {"pooled AUC": next(pooled)}}
    federate("classic", run, rounds=3, evaluate_fn=evaluate, fraction_evaluate=1.0, **options)
    return run


@pytest.mark.parametrize(
    ("metric", "direction", "expected"),
    [
        ("val/mAP@0.5", None, ("central/val/mAP@0.5", 2)),
        ("loss", None, ("central/loss", 3)),  # of equal rounds, the latest
        ("loss", "highest", ("central/loss", 2)),  # the starting model is no round's
        ("dice_loss", "lowest", ("central/dice_loss", 3)),
        ("evaluate/pooled AUC", "highest", ("evaluate/pooled AUC", 1)),
    ],
)
def test_the_best_round_follows_the_named_metric(app_run, metric, direction, expected):
    best = best_round(RunFolder.open(app_run), metric, direction)
    assert (best.metric, best.round) == expected


@pytest.mark.parametrize(
    ("metric", "direction", "message"),
    [
        (None, None, "Say which metric.*'central/dice_loss'"),
        ("dice_loss", None, "highest or the lowest"),
        ("f1", None, "no metric 'f1'"),
        ("loss", "up", '"highest" or "lowest"'),
    ],
)
def test_what_would_take_a_guess_is_refused(app_run, metric, direction, message):
    with pytest.raises(InputError, match=message):
        best_round(RunFolder.open(app_run), metric, direction)


def test_status_and_report_show_any_name_as_text(app_run, cli, tmp_path):
    page = tmp_path / "report.html"
    for outcome in cli("status", app_run), cli("report", app_run, "--out", page):
        assert outcome.code == 0 and "\x1b" not in outcome.out
        assert all(
            name in outcome.out for name in ("central/val/mAP@0.5", "evaluate/pooled AUC", "<script>_")
        )
    assert "<script>" not in page.read_text() and "0.7 in round 2" in page.read_text()
    history = json.loads(cli("status", app_run, "--json").out)["history"]
    assert [each["metrics"]["central/dice_loss"] for each in history] == CENTRAL["dice_loss"]


def test_the_built_in_loop_goes_by_the_servers_accuracy(run, tmp_path, cli):
    evidence = RunFolder.open(run)
    record_evaluation(evidence, Evaluation(round=1, clients={"client-0": {"accuracy": 1.0, "examples": 5}}))
    best = max(evidence.checkpoints[1:], key=lambda each: (each.accuracy, each.round))
    outcome = cli(
        "release", run, "--client", "client-0", "--out", tmp_path / "c.safetensors", "--round", "best"
    )
    assert f"Round {best.round} is the best: its central/accuracy" in outcome.out
    assert RunFolder.open(run).copies[-1].model == best.model
    assert not RunFolder.open(run).of_kind(Choice)


def test_a_pick_by_the_sites_word_is_paid_for_once_by_the_copies_before_it(run, tmp_path):
    before = RunFolder.open(run)
    for number, loss in enumerate([0.5, 0.1, 0.3], start=1):
        record_evaluation(
            before, Evaluation(round=number, clients={"client-0": {"loss": loss, "examples": 5}})
        )
    for client in ("client-1", "client-2"):
        release(run, client, tmp_path / "c.safetensors", round="best", metric="loss")
    after = RunFolder.open(run)
    assert [(each.round, each.bits) for each in after.of_kind(Choice)] == [(2, 2)]
    trained = before.copies[0]
    assert Accounts(after).whole(trained).bits == Accounts(before).whole(trained).bits + 2
    assert Accounts(after).whole(after.copies[-1]) == Account()


def test_damaged_metrics_pick_nothing(run):
    (run / "evaluations.jsonl").write_text('{"round": 2, "cli\n')
    with pytest.raises(InputError, match="damaged"):
        best_round(RunFolder.open(run))
