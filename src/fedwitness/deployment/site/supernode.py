"""Flower's SuperNode, with this process as its executor.

In Flower's default mode every message starts a new process, which imports torch and reads the data again.
Under `--isolation process`, any process with the secret may claim the node's tasks, and we stay for all.
"""

import secrets
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
from flwr.app import Context, Message

from fedwitness.deployment.common import child
from fedwitness.deployment.common.kit import Kit
from fedwitness.flower._internals import (
    ACQUIRE_TASK,
    AcquireTaskRequest,
    HeartbeatSender,
    Node,
    ObjectPullError,
    ObjectPushError,
    PullAppMessagesRequest,
    PullTaskInputRequest,
    PushTaskOutputRequest,
    RuntimeHttpClient,
    RuntimeTokenHttpInterceptor,
    SendTaskHeartbeatRequest,
    SubStatus,
    SuperExecAuthHttpInterceptor,
    TaskType,
    context_from_proto,
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
    pull_and_inflate_object_from_tree,
    push_message,
    replace_transport,
    set_message_id,
)

LOOPBACK = "127.0.0.1"
MESSAGE_SECONDS = 5.0


class NodeLost(Exception):
    """The SuperNode has ended, or is in a state that only a new one gets out of."""


class LoopbackClient(RuntimeHttpClient):
    """A client of the SuperNode's runtime routes on this machine."""

    def __init__(self, port: int, interceptors: Sequence[Any]) -> None:
        super().__init__(f"http://{LOOPBACK}:{port}", interceptors=interceptors, verify=False)
        # Without the environment's settings, so that no copy goes to a web proxy.
        replace_transport(self, httpx.Client(verify=False, trust_env=False, timeout=120))


def free_port() -> int:
    """Find a loopback port that is not in use."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


class SuperNode:
    """Starts Flower's SuperNode as a child, and runs its tasks in this process."""

    def __init__(self, kit: Kit, log: Path) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="fedwitness-")
        self._port, secret = free_port(), secrets.token_bytes(32)
        secret_file = Path(self._home.name) / "secret"
        secret_file.write_bytes(secret)
        options = {
            "--superlink": kit.address,
            "--root-certificates": kit.authority.absolute(),
            "--auth-supernode-private-key": kit.key_file.absolute(),
            "--isolation": "process",
            "--superexec-auth-secret-file": secret_file,
            "--host": LOOPBACK,
            "--port": self._port,
        }
        arguments = [part for option in options.items() for part in option]
        self.process = child.start("flower-supernode", arguments, log, {"FLWR_HOME": self._home.name})
        guard = SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=[ACQUIRE_TASK])
        self._tasks = LoopbackClient(self._port, [guard])

    def close(self) -> None:
        child.stop(self.process)
        self._tasks.close()
        self._home.cleanup()

    def serve_one(self, app: Callable[[Message, Context], Message]) -> bool:
        """Answer a message, if one is waiting."""
        if self.process.poll() is not None:
            raise NodeLost(f"it exited with code {self.process.returncode}")
        try:
            task = self._tasks.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]))
        except httpx.HTTPError:
            return False  # it is still starting, or the next call finds that it has ended
        if not task.token:
            return False
        try:
            with LoopbackClient(self._port, [RuntimeTokenHttpInterceptor(task.token)]) as client:
                _run_task(client, app)
        except (httpx.HTTPError, ObjectPullError, ObjectPushError) as error:
            if not _was_abandoned(error):
                raise NodeLost(f"a transfer failed: {type(error).__name__}") from error
        return True


def _was_abandoned(error: Exception) -> bool:
    """The node ends a task itself when the download fails, as after a restart of the server, and goes on."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code == httpx.codes.UNAUTHORIZED
    return isinstance(error, ObjectPullError)


def _run_task(client: RuntimeHttpClient, app: Callable[[Message, Context], Message]) -> None:
    def beat() -> bool:
        with suppress(httpx.HTTPError):  # the task's next call fails too
            client.SendTaskHeartbeat(SendTaskHeartbeatRequest())
        return True

    context = context_from_proto(client.PullTaskInput(PullTaskInputRequest()).context)
    heartbeat = HeartbeatSender(beat)
    heartbeat.start()
    try:
        push_message(client, app(_receive(client, context), context), context)
    finally:
        heartbeat.stop()
    client.PushTaskOutput(PushTaskOutputRequest(sub_status=SubStatus.COMPLETED))


def _receive(client: RuntimeHttpClient, context: Context) -> Message:
    # The node offers a task just before it stores the message, and long before the content has come.
    until = time.monotonic() + MESSAGE_SECONDS
    while not (trees := client.PullMessages(PullAppMessagesRequest()).message_object_trees):
        if time.monotonic() > until:
            raise NodeLost("a task came without its message")
        time.sleep(0.05)
    node = Node(node_id=context.node_id)
    message = pull_and_inflate_object_from_tree(
        trees[0],
        make_pull_object_fn_protobuf(client.PullObject, node, context.run_id),
        make_confirm_message_received_fn_protobuf(client.ConfirmMessageReceived, node, context.run_id),
        return_type=Message,
        max_time=None,
        max_tries_per_object=None,
        initial_backoff=0.05,
        backoff_cap=0.5,
    )
    set_message_id(message, trees[0].object_id)
    return message
