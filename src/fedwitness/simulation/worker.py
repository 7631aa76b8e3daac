"""The Ray actor that runs a ClientApp for one node at a time."""

import os
import sys

import ray
import torch
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedwitness.flower._internals import SIMULATED_TASK_ID, set_identity, telemetry
from fedwitness.simulation.nodes import call_app, reply_for_exception


class Worker:
    """Loads a ClientApp once, and answers any node's messages with it."""

    app: ClientApp

    def load(self, app: list[ray.ObjectRef], import_path: list[str], variables: dict[str, str]) -> None:
        """Load the app. It comes in a list, so that Ray leaves it pickled until its modules can be found."""
        telemetry.FLWR_TELEMETRY_ENABLED = "0"
        os.environ.update(variables)
        sys.path += [entry for entry in import_path if entry not in sys.path]
        self.app = ray.get(app[0])

    def ping(self) -> None:
        pass

    def answer(self, message: Message, context: Context) -> tuple[Message, Context, bool]:
        """The reply, the node's context after it, and whether the GPU ran out of memory."""
        set_identity(context.run_id, context.node_id, SIMULATED_TASK_ID)
        try:
            return call_app(self.app, message, context), context, False
        except Exception as error:
            return reply_for_exception(message, error), context, isinstance(error, torch.OutOfMemoryError)
