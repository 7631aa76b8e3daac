import json

import pytest
from reports.pages import read_page

from fedwitness.evidence.entries import Drop
from fedwitness.evidence.recording import Recorder

HOSTILE = "<script>$\\x$</script>{{7*7}}"


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def write_metrics(run, rows, tail=""):
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\r\n" for row in rows) + tail, "utf-8-sig")


def test_the_totals_are_the_metrics(shared_run, cli, tmp_path):
    outcome = cli("report", shared_run, "--out", tmp_path / "page.html", "--json")
    (summary,), rows = json.loads(outcome.out)["runs"], metrics_of(shared_run)
    assert summary["server"]["marking"] == pytest.approx(sum(row["server"]["marking"] for row in rows))
    assert summary["clients"]["client-2"]["training"] == pytest.approx(
        sum(row["clients"]["client-2"]["training"] for row in rows)
    )
    assert summary["server"]["bytes_sent"] == 4 * summary["clients"]["client-2"]["bytes_received"] > 0
    text = read_page(tmp_path / "page.html")
    assert f"{rows[-1]['accuracy']:.1%}" in text and "client-3" in text


def test_runs_are_compared_and_users_text_stays_text(shared_run, run, cli, tmp_path):
    run = run.rename(tmp_path / "_<b>$\\x$\u202e")
    first, second, third = metrics_of(run)
    first["clients"] = {f"{HOSTILE}{number}": {"training": 0.1} for number in range(30)}
    rebuilt = {key: second[key] for key in ("round", "accuracy", "seconds")}
    with Recorder(run) as recorder:
        recorder.record(Drop(client="client-1", round=2, stage="train", reason="<img src=x onerror=y>"))
    write_metrics(run, [first, rebuilt, third], tail='{"round": 4, "accur')
    assert cli("report", shared_run, run, "--out", tmp_path / "page.html").code == 0
    text = read_page(tmp_path / "page.html")
    for shown in ("2 runs compared", f"{HOSTILE}29", "_<b>$\\x$\\u202e", "<img src=x", "cover 2 of 3 rounds"):
        assert shown in text


def test_refusals_name_their_cause_and_overwrite_nothing(run, cli, tmp_path):
    def refusal(out="page.html"):
        outcome = cli("report", run, "--out", tmp_path / out)
        assert outcome.code == 2
        return outcome.err

    assert "is not a page" in refusal(run / "ledger.jsonl")
    assert cli("ledger", "verify", run).code == 0
    write_metrics(run, [metrics_of(run)[0], {"round": "two"}])
    assert "Line 2" in refusal()
    write_metrics(run, [])
    assert "has not finished a round" in refusal()
    (run / "metrics.jsonl").unlink()
    assert "has no metrics.jsonl" in refusal()
