"""The public port, over real TLS on loopback, with nodes that the test drives by hand."""

import gc
import json
import shutil
import threading
import time
import tracemalloc
from base64 import b64encode
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta
from http.client import HTTPSConnection

import httpx
import numpy as np
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from deployment.federations import PATIENCE, Sandbox, in_background, wait_until
from deployment.hand_node import HandNode
from fastapi import APIRouter
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.proto.message_pb2 import (
    ConfirmMessageReceivedRequest,
    ObjectTree,
    PullObjectRequest,
)
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.superlink.main import create_app

from fedwitness.deployment.common.address import Address
from fedwitness.deployment.common.probe import (
    HELLO,
    SIGNATURE_HEADER,
    TIME_HEADER,
    Hello,
    credentials,
    trusting,
)
from fedwitness.deployment.common.roster import LiveRoster
from fedwitness.deployment.common.task import Task
from fedwitness.deployment.coordinator import gate as gate_module
from fedwitness.deployment.coordinator.gate import MAX_REQUEST_BYTES, Gate
from fedwitness.deployment.coordinator.link import Link
from fedwitness.deployment.coordinator.link_grid import MAX_DELIVERIES, LinkGrid
from fedwitness.deployment.coordinator.serving import public_port
from fedwitness.deployment.coordinator.unpacking import is_plain, reassemble
from fedwitness.deployment.provisioning.folder import provision, revoke
from fedwitness.deployment.site import supernode
from fedwitness.deployment.site.supernode import free_port
from fedwitness.errors import InputError

LIMIT = 200_000

pytestmark = pytest.mark.filterwarnings("ignore:GitWildMatchPattern")  # from Flower's bundler


def arrays(*sizes, fill=None):
    values = [np.full(size, at + 1 if fill is None else fill, np.uint8) for at, size in enumerate(sizes)]
    return RecordDict({"arrays": ArrayRecord({str(at): Array(each) for at, each in enumerate(values)})})


@contextmanager
def refused(status):
    with pytest.raises(httpx.HTTPStatusError) as caught:
        yield
    assert caught.value.response.status_code == status


@pytest.fixture
def box(tmp_path):
    box = Sandbox(tmp_path)
    box.link = Link(LiveRoster(box.federation), box.folder)
    box.grid = LinkGrid(box.link, LIMIT)
    hello = Hello(**Task.of_server(box.settings).outline.model_dump(), delivered=False)
    gate = Gate(box.link, box.grid, lambda: LIMIT, lambda _: hello)
    with ExitStack() as stack:
        stack.enter_context(public_port(gate, box.federation, Address.parse(box.address)))

        def node(site):
            made = HandNode(box.kit(site))
            stack.enter_context(made.api)
            return made

        def send(node, ttl=None):
            return box.grid.push_messages([Message(arrays(10, fill=0), node.node.node_id, "train", ttl=ttl)])

        box.node, box.send = node, send
        yield box


def post(kit, path, headers, content=b""):
    return httpx.post(
        f"https://{kit.address}{path}", headers=headers, content=content, verify=trusting(kit.authority)
    )


def test_no_route_but_the_nodes_is_public_even_to_an_admitted_site(box):
    kit = box.kit("a")
    every = {
        (method.upper(), path)
        for path, methods in create_app().openapi()["paths"].items()
        for method in methods
    }
    private = {(method, path) for method, path in every if not path.startswith("/v1/fleet/")}
    assert {path.split("/")[2] for _, path in private if path.startswith("/v1/")} >= {"control", "runtime"}
    detours = [
        "/v1/fleet/../control/start-run",
        "/v1/fleet/%2e%2e/control/start-run",
        "//v1/control/start-run",
    ]
    private |= {("POST", path) for path in detours} | {("GET", "/docs"), ("GET", "/openapi.json")}
    context, statuses = trusting(kit.authority), set()
    for method, path in private:
        connection = HTTPSConnection(*kit.address, context=context)  # which sends a path as it is written
        connection.request(method, path, headers=credentials(kit) | {"content-type": "application/protobuf"})
        statuses.add(connection.getresponse().status)
        connection.close()
    assert statuses == {404}
    assert post(kit, HELLO, credentials(kit)).status_code == 200


def test_a_route_that_flower_adds_stays_closed(box, monkeypatch):
    push = next(route for route in gate_module.router.routes if route.path.endswith("push-messages"))
    grown = APIRouter(routes=list(gate_module.router.routes))
    grown.add_api_route("/v1/fleet/push-replies", push.endpoint, methods=["POST"], response_model=None)
    monkeypatch.setattr(gate_module, "router", grown)
    kit, address = box.kit("a"), Address("127.0.0.1", free_port())
    with public_port(Gate(box.link, box.grid, lambda: LIMIT, None), box.federation, address):
        url = f"https://{address}/v1/fleet/push-replies"
        answer = httpx.post(url, headers=credentials(kit), verify=trusting(kit.authority), trust_env=False)
    assert (answer.status_code, answer.text) == (404, "Not Found")


def test_the_gate_does_not_open_if_flower_has_renamed_a_route(box, monkeypatch):
    monkeypatch.delitem(gate_module.PROTOBUF_REQUEST_TYPES, ("POST", "/v1/fleet/push-messages"))
    with pytest.raises(InputError, match="has changed /v1/fleet/push-messages"):
        Gate(box.link, box.grid, lambda: LIMIT, None)


def test_the_port_speaks_only_tls(box):
    with pytest.raises(httpx.TransportError):
        httpx.post(f"http://{box.address}{HELLO}", headers=credentials(box.kit("a")), trust_env=False)


def test_an_unknown_key_or_anothers_signature_gets_nothing(box, tmp_path):
    kit, stranger = box.kit("a"), Sandbox(tmp_path / "other").kit("a")
    borrowed = credentials(box.kit("b")) | {"flwr-public-key": credentials(kit)["flwr-public-key"]}
    for headers in ({}, credentials(stranger), borrowed):
        assert {post(kit, route, headers).status_code for route in gate_module.ROUTES} == {401}


def test_an_old_signature_is_refused(box):
    kit, then = box.kit("a"), (datetime.now(UTC) - timedelta(hours=1)).isoformat()
    signature = b64encode(kit.key.sign(then.encode(), ec.ECDSA(hashes.SHA256()))).decode()
    response = post(kit, HELLO, credentials(kit) | {TIME_HEADER: then, SIGNATURE_HEADER: signature})
    assert (response.status_code, response.text) == (401, "clock")


def test_a_revoked_site_cannot_fetch_even_a_copy_that_was_waiting_for_it(box):
    node = box.node("a")
    sent = box.send(node)
    message = node.pull()
    revoke(box.federation, ["a"])
    with refused(401):
        node.api.PullObject(
            PullObjectRequest(node=node.node, run_id=message.metadata.run_id, object_id=sent[0])
        )
    assert box.grid.pull_messages(sent)[0].has_error()
    assert not box.grid.get_nodes()


def test_a_damaged_roster_admits_nobody(box):
    (box.federation / "server/federation.json").write_text("{")
    assert post(box.kit("a"), HELLO, credentials(box.kit("a"))).status_code == 503


def test_a_waiting_node_is_answered_when_its_message_comes_and_nothing_stays_behind(box):
    node = box.node("a")
    waiting = in_background(node.pull)
    sent = box.send(node)
    node.push(Message(arrays(1000), reply_to=waiting.result(PATIENCE)))
    assert box.grid.pull_messages(sent)[0].content["arrays"]["0"].numpy().sum() == 1000
    assert len(box.link.object_store) == box.link.num_message_ins() == box.link.num_message_res() == 0


def test_a_reply_over_the_limit_is_refused_and_not_stored(box):
    node = box.node("a")
    sent = box.send(node)
    with refused(413):
        node.push(Message(arrays(LIMIT // 2, LIMIT // 2), reply_to=node.pull()))
    assert f"limit of {LIMIT} bytes" in box.grid.pull_messages(sent)[0].error.reason
    assert len(box.link.object_store) == 0


def test_one_huge_request_is_refused(box):
    kit, node = box.kit("a"), box.node("a")
    sent = box.send(node)
    node.pull()
    assert (
        post(kit, "/v1/fleet/push-object", credentials(kit), bytes(MAX_REQUEST_BYTES + 1)).status_code == 413
    )
    assert "larger than" in box.grid.pull_messages(sent)[0].error.reason


@pytest.mark.parametrize("sizes", [[LIMIT // 4] * 8, [LIMIT * 4]], ids=["same array", "same chunk"])
def test_a_small_upload_that_repeats_its_parts_counts_at_its_full_size(box, monkeypatch, sizes):
    monkeypatch.setattr("flwr.app.message.array.FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE", 10_000)
    node = box.node("a")
    sent = box.send(node)
    node.push(Message(arrays(*sizes, fill=7), reply_to=node.pull()))
    assert "more than the limit" in box.grid.pull_messages(sent)[0].error.reason


def test_an_upload_is_held_once_without_help_from_the_garbage_collector(box):
    node, size = box.node("a"), LIMIT // 8
    box.send(node)
    reply = Message(arrays(*[size] * 6), reply_to=node.pull())
    gc.disable()
    tracemalloc.start()
    try:
        node.push(reply)
        bodies = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/starlette/*")])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert not [trace for trace in bodies.traces if trace.size >= size]


def test_an_array_cannot_be_made_of_other_arrays():
    """Flower would join their data, and each level would multiply the size."""
    inner, outer = Array(np.ones(LIMIT // 2, np.uint8)), Array(np.ones(1, np.uint8))
    outer.__dict__["_chunks"] = [(inner.object_id, inner)] * 1000
    contents = {name: each.deflate() for name, each in get_all_nested_objects(outer).items()}
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="cannot be unpacked"):
            reassemble(outer.object_id, contents, contents.__getitem__, LIMIT)
        assert tracemalloc.get_traced_memory()[1] < 100 * LIMIT
    finally:
        tracemalloc.stop()


def test_a_tree_of_objects_cannot_hide_its_depth():
    def tree(name, *children):
        return ObjectTree(object_id=name, children=children)

    assert is_plain(get_object_tree(arrays(3, 3, fill=1)))
    assert not is_plain(tree("root", tree("1", tree("0")), tree("2", tree("1"))))
    assert not is_plain(tree("6", tree("5", tree("4", tree("3", tree("2", tree("1")))))))


def test_a_site_cannot_answer_for_another_or_write_as_the_server(box):
    a, b = box.node("a"), box.node("b")
    sent = box.send(a)
    for_a = a.pull()
    for forged in (Message(arrays(5), reply_to=for_a), Message(arrays(5), a.node.node_id, "train")):
        with refused(400):
            b.push(forged)
    assert box.grid.pull_messages(sent) == []
    assert not box.link.has_mail(a.node.node_id)


def test_a_site_cannot_stall_anothers_messages_by_lying_about_an_object_that_they_share(box):
    a, b = box.node("a"), box.node("b")
    box.send(a)
    lie, never_sent = Message(RecordDict(), reply_to=a.pull()), ObjectTree(object_id="0" * 64)
    shared = [arrays(20, fill=0)["arrays"].object_id, arrays(5)["arrays"].object_id]
    false_parts = [ObjectTree(object_id=each, children=[never_sent]) for each in shared]
    a.push(lie, skip=9, tree=ObjectTree(object_id=lie.object_id, children=false_parts))

    message = Message(arrays(20, fill=0), b.node.node_id, "train")
    sent = box.grid.push_messages([message])
    assert box.link.object_store.get_object_tree(sent[0]) == get_object_tree(message)
    b.push(Message(arrays(5), reply_to=b.pull()))
    assert [reply.has_content() for reply in box.grid.pull_messages(sent)] == [True]


def test_half_a_reply_holds_up_nobody_and_a_restarted_site_gets_its_message_again(box):
    node = box.node("a")
    sent = box.send(node)
    message = node.pull()
    where = {"run_id": message.metadata.run_id, "node": node.node}
    node.api.ConfirmMessageReceived(ConfirmMessageReceivedRequest(**where, message_object_id=sent[0]))
    node.push(Message(arrays(5, 5), reply_to=message), skip=1)
    assert box.grid.pull_messages(sent) == []

    restarted = box.node("a")
    again = restarted.pull()
    assert (restarted.node, again.metadata.message_id) == (node.node, sent[0])
    assert restarted.api.PullObject(PullObjectRequest(**where, object_id=sent[0])).object_available
    restarted.push(Message(arrays(5, 5), reply_to=again))
    assert len(box.grid.pull_messages(sent)[0].content["arrays"]) == 2


def test_a_message_past_its_deadline_is_not_delivered(box, monkeypatch):
    monkeypatch.setattr(gate_module, "HOLD_SECONDS", 0)
    node = box.node("a")
    sent = box.send(node, ttl=0.05)
    time.sleep(0.1)
    assert node.pull() is None
    assert box.grid.pull_messages(sent)[0].error.reason == "no reply arrived in time"
    assert len(box.link.object_store) == 0


def test_a_site_that_keeps_losing_its_copy_is_given_up(box, monkeypatch):
    monkeypatch.setattr(gate_module, "HOLD_SECONDS", 0)
    node = box.node("a")
    sent = box.send(node)
    assert [node.pull() is not None for _ in range(MAX_DELIVERIES + 1)] == [True] * MAX_DELIVERIES + [False]
    assert "lost its copy" in box.grid.pull_messages(sent)[0].error.reason


def test_a_supernode_whose_download_fails_is_sent_the_message_again_without_a_restart(box, monkeypatch):
    fetch, failures = box.link.get_object, [None]

    def fail_once_the_task_is_claimed(*arguments):
        if not failures:
            return fetch(*arguments)
        assert claimed.wait(PATIENCE)
        failures.clear()

    def receive(*arguments):
        claimed.set()
        return real_receive(*arguments)

    claimed, real_receive = threading.Event(), supernode._receive
    monkeypatch.setattr(box.link, "get_object", fail_once_the_task_is_claimed)
    monkeypatch.setattr(supernode, "_receive", receive)
    sent, replies = box.send(box.node("a")), []
    with closing(supernode.SuperNode(box.kit("a"), box.folder / "log")) as node:

        def answered():
            node.serve_one(lambda message, _: Message(arrays(3), reply_to=message))
            replies.extend(box.grid.pull_messages(sent))
            return replies

        wait_until(answered)
    assert replies[0].has_content()
    assert "Failed to receive message" in (box.folder / "log").read_text()


def checks(outcome):
    return {check["check"]: check for check in json.loads(outcome.out)["checks"]}


def test_the_doctor_passes_a_sound_site_and_server(box, cli):
    outcome = cli("doctor", box.kit("a").folder, "--data", box.data, "--json")
    expected = {"kit", "address", "TLS", "key", "clock", "versions"}
    expected |= {"code", "model", "data", "training", "output"}
    assert {name for name, check in checks(outcome).items() if check["passed"]} == expected
    assert (
        outcome.code
        == cli("doctor", box.federation).code
        == cli("doctor", box.federation, "--quick").code
        == 0
    )
    assert not box.grid.get_nodes()  # it does not pass for the site's SuperNode


def other_authority(box):
    shutil.copy(Sandbox(box.folder / "other").kit("a").authority, box.kit("a").authority)


def other_model(box):
    provision(
        box.settings.model_copy(update={"model": type(box.settings.model)(name="softmax")}), box.federation
    )


def bad_labels(box):
    np.savez(box.data, x_train=np.zeros((12, 12, 12), np.uint8), y_train=np.arange(12))


FAULTS = {
    "port": (lambda box: ["--address", f"127.0.0.1:{free_port()}"], "address", "Connection refused"),
    "name": (lambda box: ["--address", "localhost"], "TLS", "certificate is not for localhost"),
    "authority": (other_authority, "TLS", "not from this federation's authority"),
    "revoked": (lambda box: revoke(box.federation, ["a"]) and [], "key", "has revoked a"),
    "model": (other_model, "model", "not the one that the server trains"),
    "labels": (bad_labels, "data", "has label 11"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_site_that_is_set_up_wrongly_is_told_so_and_stops(box, cli, fault):
    spoil, failing, message = FAULTS[fault]
    arguments = [box.kit("a").folder, "--data", box.data, *(spoil(box) or [])]
    examined = cli("doctor", *arguments, "--json")
    failed = [check for check in checks(examined).values() if check["passed"] is False]
    assert (examined.code, [check["check"] for check in failed]) == (2, [failing])
    assert message in failed[0]["detail"]
    assert failed[0]["fix"]
    # Only an unreachable server is worth waiting for.
    started = cli("client", *arguments, "--patience", 0.6 if fault == "port" else PATIENCE)
    assert started.code == 2
    assert message in started.err.splitlines()[-1]


def test_a_port_in_use_is_named(box, cli, tmp_path):
    (tmp_path / "config.toml").write_text("[deployment]\ninput_shape = [1, 12, 12]\nclasses = 10")
    outcome = cli("server", tmp_path / "config.toml", "--federation", box.federation, "--out", box.run)
    assert (outcome.code, f"Cannot listen on {box.address}" in outcome.err) == (2, True)
