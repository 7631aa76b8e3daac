"""The run identity that Flower needs before a `Message` can be built."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.supercore.constant import NOOP_FEDERATION_ID
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedwitness.simulation.overrides import overridden

TASK_ID = 1


@contextmanager
def simulated_run() -> Iterator[Run]:
    """Make this process the server of a new run."""
    run = Run.create_empty(run_id=1 + secrets.randbits(62))
    run.primary_task_id, run.federation_id = TASK_ID, NOOP_FEDERATION_ID
    with overridden(TaskIdentity, _run_id=run.run_id, _node_id=SUPERLINK_NODE_ID, _task_id=TASK_ID):
        yield run
