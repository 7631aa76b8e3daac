"""A simulated client that hangs, and what Ray needs from the user's home folder."""

import time

import pytest
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedwitness import run_apps
from fedwitness.simulation.ray_guard import guard_variables


@pytest.mark.parametrize(("backend", "seconds"), [("inline", 2.1), ("ray", 3600)])
def test_a_client_past_the_deadline_is_dropped_and_the_next_one_runs(backend, seconds):
    server, client, failed = ServerApp(), ClientApp(), []

    @client.query()
    def answer(message, context):
        time.sleep(seconds if message.metadata.group_id else 0)
        return Message(RecordDict(), reply_to=message)

    @server.main()
    def ask(grid, context):
        for group in ("slow", ""):
            (reply,) = grid.send_and_receive(
                [Message(RecordDict(), *grid.get_node_ids(), "query", group_id=group)]
            )
            failed.append(reply.has_error() and "round_timeout" in reply.error.reason)

    run_apps(server, client, 1, {"backend": backend, "round_timeout": 2}, "cpu")
    assert failed == [True, False]


def test_a_clusters_token_is_still_found_from_the_private_home(tmp_path, monkeypatch):
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("secret")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert guard_variables(tmp_path / ".ray")["RAY_AUTH_TOKEN_PATH"] == str(tmp_path / ".ray/auth_token")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", "elsewhere")
    assert "RAY_AUTH_TOKEN_PATH" not in guard_variables(tmp_path / ".ray")
