"""A ClientApp that does what each message asks, and reports where it ran."""

import os
import time
from pathlib import Path

import torch
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp


def make_app():
    app = ClientApp()

    # Defined here so that Ray sends it by value: a worker cannot import the tests.
    @app.query()
    def query(message, context):
        order = message.content["order"]
        calls = context.state.setdefault("memory", ConfigRecord({"calls": 0}))
        calls["calls"] += 1
        while "until" in order and not Path(order["until"]).exists():
            time.sleep(0.01)
        if "die" in order:
            os._exit(1)
        if "fail" in order:
            raise ValueError("as asked")
        if order.get("crowded_on") == os.getpid():
            raise torch.OutOfMemoryError("CUDA out of memory")
        about = {"pid": os.getpid(), "parent": os.getppid(), "home": str(Path.home()), **calls}
        return Message(RecordDict({"about": ConfigRecord(about | context.node_config)}), reply_to=message)

    return app


def order(node, **what):
    return Message(RecordDict({"order": ConfigRecord(what)}), node, "query")


def ask(grid, node, **what):
    [reply] = grid.send_and_receive([order(node, **what)], timeout=240)
    return reply


def all_workers(grid, count, key="pid"):
    """Asks around until `count` workers have answered."""
    seen, deadline = set(), time.monotonic() + 240
    while len(seen) < count and time.monotonic() < deadline:
        replies = grid.send_and_receive(map(order, grid.get_node_ids()))
        seen |= {reply.content["about"][key] for reply in replies}
        time.sleep(0.1)
    assert len(seen) == count
    return seen
