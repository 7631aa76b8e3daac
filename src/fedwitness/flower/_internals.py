"""All that we use of Flower beyond its public API. tests/flower/test_contracts.py pins each part."""

import importlib
import inspect
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from flwr.app import Message
from flwr.app.message.arraychunk import ArrayChunk
from flwr.app.message.message import make_message
from flwr.common.constant import (
    HEARTBEAT_DEFAULT_INTERVAL,
    NOOP_FLWR_AID,
    SUPERLINK_NODE_ID,
    SYSTEM_TIME_TOLERANCE,
    TIMESTAMP_TOLERANCE,
    ErrorCode,
    SubStatus,
)
from flwr.common.serde import context_from_proto, recorddict_from_proto, recorddict_to_proto
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node, NodeInfo
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
from flwr.supercore import telemetry
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, NodeStatus, TaskType
from flwr.supercore.fab import Fab
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_body,
    get_object_head_values_from_object_content,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedwitness.overrides import overridden

# Imported on first use: these modules take seconds to load, and each process needs only a few.
ON_DEMAND = {
    "cli.build": "build_fab_from_files",
    "common.config": "flatten_dict parse_config_args",
    "common.secure_aggregation.crypto.shamir": "combine_shares create_shares",
    "common.secure_aggregation.crypto.symmetric_encryption": "decrypt encrypt generate_shared_key",
    "common.secure_aggregation.secaggplus_utils": "share_keys_plaintext_concat share_keys_plaintext_separate",
    "proto.runtime_pb2": "AcquireTaskRequest PullAppMessagesRequest PullTaskInputRequest "
    "PushTaskOutputRequest SendTaskHeartbeatRequest",
    "server.superlink.linkstate": "LinkStateFactory",
    "server.superlink.linkstate.in_memory_linkstate": "InMemoryLinkState",
    "supercore.error": "http_error_translator",
    "supercore.heartbeat": "HeartbeatSender",
    "supercore.inflatable.inflatable_protobuf_utils": "make_confirm_message_received_fn_protobuf "
    "make_pull_object_fn_protobuf",
    "supercore.inflatable.inflatable_utils": "ObjectPullError ObjectPushError inflate_object_from_contents "
    "pull_and_inflate_object_from_tree",
    "supercore.interceptors": "RuntimeTokenHttpInterceptor SuperExecAuthHttpInterceptor",
    "supercore.object_store": "NoObjectInStoreError ObjectStoreFactory",
    "supercore.object_store.in_memory_object_store": "InMemoryObjectStore",
    "supercore.primitives.asymmetric": "bytes_to_private_key bytes_to_public_key generate_key_pairs "
    "private_key_to_bytes public_key_to_bytes",
    "supercore.protobuf.translation": "PROTOBUF_REQUEST_TYPES ProtobufTranslationMiddleware",
    "supercore.runtime": "RuntimeHttpClient",
    "superlink.federation": "NoOpFederationManager",
    "superlink.main": "create_app",
    "superlink.routers.fleet.node_auth": "NodeAuthMiddleware",
    "superlink.routers.fleet.router": "router",
    "supernode.runtime.run_clientapp": "push_message",
}
# The routes that a SuperNode calls, each with the type of its request.
FLEET_ROUTES = {
    "/v1/fleet/activate-node": "ActivateNodeRequest",
    "/v1/fleet/confirm-message-received": "ConfirmMessageReceivedRequest",
    "/v1/fleet/deactivate-node": "DeactivateNodeRequest",
    "/v1/fleet/get-fab": "GetFabRequest",
    "/v1/fleet/get-run": "GetRunRequest",
    "/v1/fleet/pull-messages": "PullMessagesRequest",
    "/v1/fleet/pull-object": "PullObjectRequest",
    "/v1/fleet/push-messages": "PushMessagesRequest",
    "/v1/fleet/push-object": "PushObjectRequest",
    "/v1/fleet/register-node": "RegisterNodeFleetRequest",
    "/v1/fleet/send-node-heartbeat": "SendNodeHeartbeatRequest",
    "/v1/fleet/unregister-node": "UnregisterNodeFleetRequest",
}
ACQUIRE_TASK = "/flwr.proto.Runtime/AcquireTask"  # the method that a SuperNode guards with its secret
SECAGG = "flwr.server.workflow.secure_aggregation.secaggplus_workflow"
SIMULATED_TASK_ID = 1  # any will do: a simulated run has one task


def __getattr__(name: str) -> Any:
    for module, names in ON_DEMAND.items():
        if name in names.split():
            return getattr(importlib.import_module(f"flwr.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def set_message_id(message: Message, name: str) -> str:
    """Give a message its id, as a grid does when it is pushed."""
    message.metadata.__dict__["_message_id"] = name  # Flower's own grids set it this way
    return name


def set_identity(run: int, node: int, task: int) -> None:
    """Say who this process is. Until then, Flower builds no `Message`."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run, node, task


@contextmanager
def simulated_run() -> Iterator[Run]:
    """Make this process the server of a new run, for the length of the block."""
    run_id = 1 + secrets.randbits(62)
    run = Run.create_empty(run_id=run_id)
    run.primary_task_id, run.federation_id = SIMULATED_TASK_ID, NOOP_FEDERATION_ID
    with overridden(TaskIdentity, _run_id=run_id, _node_id=SUPERLINK_NODE_ID, _task_id=SIMULATED_TASK_ID):
        yield run


def classic_rounds(server_app: Any) -> int | None:
    """Give the number of rounds that the `server_fn` of a running classic ServerApp asked for."""
    return server_app._config and server_app._config.num_rounds


def calling_rounds() -> int | None:
    """How many rounds the classic loop that made this call is to run. Flower tells a strategy nothing."""
    if names := _caller("flwr.server.server", "Server.fit"):
        return int(names["num_rounds"])
    names = _caller("flwr.server.workflow.default_workflows", "DefaultWorkflow.__call__")
    return int(names["context"].config.num_rounds) if names else None


def is_called_by_secagg() -> bool:
    """Whether this call comes from Flower's SecAgg+ workflow, or from SecAgg's, which is built on it."""
    return _caller(SECAGG, "SecAggPlusWorkflow.setup_stage") is not None


@dataclass(frozen=True)
class SecAggSum:
    """How that workflow made a mean. Each reply was multiplied by its weight, clamped, and rounded."""

    weight: float  # of all replies, as the sum itself has it
    max_weight: float  # the examples that have a weight of 1
    clipping_range: float
    steps: int  # of the rounding, over twice that range

    def weight_of(self, examples: int) -> float:
        return round(examples / self.max_weight * self.steps) / self.steps


def secagg_sum() -> SecAggSum | None:
    """Give the sum that the calling workflow has just unmasked, if this call comes from there."""
    if (names := _caller(SECAGG, "SecAggPlusWorkflow.unmask_stage")) is None:
        return None
    state, steps = names["state"], names["state"].quantization_range
    return SecAggSum(int(names["q_total_ratio"]) / steps, state.max_weight, state.clipping_range, steps)


def _caller(module: str, function: str) -> dict[str, Any] | None:
    """The local names of that function, if this thread is inside it."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_qualname) != (module, function):
        frame = frame.f_back
    return frame.f_locals if frame else None


def replace_transport(client: Any, transport: object) -> None:
    """Give a `RuntimeHttpClient` another `httpx.Client`."""
    client._client.close()
    client._client = transport
