"""What we rely on in Flower beyond its public API. A failure here means that Flower has changed."""

import ast
import inspect
import re
from pathlib import Path

import httpx
import pytest
from flwr.app import Array, Message, RecordDict
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.supercore import constant

import fedwitness
from fedwitness.deployment.common import probe
from fedwitness.flower import _internals as flower

PUBLIC = {"app", "clientapp", "common", "server", "server.client_proxy", "server.strategy", "serverapp"}
PUBLIC |= {"serverapp.strategy"}
SIGNATURES = {
    "HeartbeatSender": "heartbeat_fn",
    "InMemoryLinkState": "federation_manager object_store",
    "InMemoryLinkState.activate_node": "self node_id heartbeat_interval",
    "InMemoryLinkState.acknowledge_node_heartbeat": "self node_id heartbeat_interval",
    "InMemoryLinkState.create_run": "self fab_id fab_version fab_hash override_config federation_id "
    "federation_config flwr_aid primary_task_type",
    "InMemoryLinkState.delete_messages": "self message_ins_ids",
    "InMemoryLinkState.delete_node": "self owner_aid node_id",
    "InMemoryLinkState.get_message_res": "self message_ids run_id",
    "InMemoryLinkState.store_message_ins": "self message",
    "InMemoryObjectStore.delete": "self object_id",
    "InMemoryObjectStore.get": "self object_id",
    "InMemoryObjectStore.put": "self object_id object_content",
    "LinkStateFactory": "database federation_manager objectstore_factory",
    "build_fab_from_files": "files",
    "combine_shares": "share_list",
    "create_shares": "secret threshold num",
    "share_keys_plaintext_concat": "src_node_id dst_node_id b_share sk_share",
    "generate_shared_key": "private_key public_key",
    "flatten_dict": "raw_dict",
    "inflate_object_from_contents": "object_id object_contents",
    "make_confirm_message_received_fn_protobuf": "confirm_message_received_protobuf node run_id",
    "make_message": "metadata content error",
    "make_pull_object_fn_protobuf": "pull_object_protobuf node run_id",
    "parse_config_args": "config",
    "push_message": "client message context",
}


def test_only_one_module_reaches_past_flowers_public_api():
    offences = []
    for path in Path(fedwitness.__file__).parent.rglob("*.py"):
        text = path.read_text()
        if path == Path(flower.__file__) or not re.search(r"flwr|_internals", text):
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [getattr(node, "module", None) or alias.name for alias in node.names]
                offences += [(path.name, m) for m in modules if m[:5] == "flwr." and m[5:] not in PUBLIC]
        offences += [(path.name, found) for found in re.findall(r"""__dict__|["']/?flwr\.\w+""", text)]
    assert not offences


@pytest.mark.parametrize("module", flower.ON_DEMAND)
def test_every_name_is_where_we_look_for_it(module):
    assert all(getattr(flower, name) is not None for name in flower.ON_DEMAND[module].split())


@pytest.mark.parametrize("name", SIGNATURES)
def test_what_we_call_or_override_takes_the_same_arguments(name):
    owner, _, method = name.partition(".")
    target = getattr(getattr(flower, owner), method) if method else getattr(flower, owner)
    parameters, expected = list(inspect.signature(target).parameters.values()), SIGNATURES[name].split()
    assert [each.name for each in parameters[: len(expected)]] == expected
    assert all(each.default is not each.empty for each in parameters[len(expected) :])


def test_the_link_state_keeps_the_tables_that_we_write_to():
    objects = flower.ObjectStoreFactory()
    state = flower.InMemoryLinkState(flower.NoOpFederationManager(), objects.store())
    for table in ("nodes", "node_public_key_to_node_id", "message_ins_store", "task_token_store"):
        assert getattr(state, table) == {}
    factory = flower.LinkStateFactory(flower.FLWR_IN_MEMORY_DB_NAME, flower.NoOpFederationManager(), objects)
    factory.state_instance = state
    assert factory.state() is state


def test_the_gate_knows_every_route_of_the_nodes_and_its_request():
    types = flower.PROTOBUF_REQUEST_TYPES
    served = {r.path: types[method, r.path].__name__ for r in flower.router.routes for method in r.methods}
    assert served == flower.FLEET_ROUTES


def test_nodes_sign_in_the_headers_that_the_gate_reads():
    assert probe.KEY_HEADER == constant.FLEET_HTTP_PUBLIC_KEY_HEADER
    assert probe.SIGNATURE_HEADER == constant.FLEET_HTTP_SIGNATURE_HEADER


def test_a_message_takes_the_identity_and_the_id_that_we_set():
    with flower.simulated_run() as run:
        message = Message(RecordDict(), 7, "train")
    flower.set_message_id(message, "name")
    reply = Message(RecordDict(), reply_to=message).metadata
    assert (reply.run_id, reply.dst_node_id) == (run.run_id, flower.SUPERLINK_NODE_ID)
    assert reply.reply_to_message_id == "name"
    assert flower.make_message(message.metadata, RecordDict()).metadata is message.metadata


def test_a_runtime_client_sends_through_the_transport_that_we_give_it():
    paths = []

    def answer(request):
        paths.append(request.url.path)
        return httpx.Response(200, headers={"content-type": "application/protobuf"})

    with flower.RuntimeHttpClient("http://127.0.0.1:1") as client:
        flower.replace_transport(client, httpx.Client(transport=httpx.MockTransport(answer)))
        client.AcquireTask(flower.AcquireTaskRequest())
    assert len(paths) == 1


def test_telemetry_reads_the_switch_that_we_turn_off():
    assert "FLWR_TELEMETRY_ENABLED" in inspect.getsource(flower.telemetry.create_event)


def test_an_array_is_four_fields_and_a_classic_proxy_sends_on_its_grid():
    assert list(Array.__dataclass_fields__) == ["dtype", "shape", "stype", "data"]
    assert "self.grid.send_and_receive(" in inspect.getsource(GridClientProxy)
