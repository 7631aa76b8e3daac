"""A site that trains the kit's model with the built-in loop."""

import logging
from collections.abc import Callable
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict

from fedwitness.client.app import make_client_app
from fedwitness.client.site import Site
from fedwitness.deployment.common.kit import Kit
from fedwitness.deployment.common.task import Task
from fedwitness.deployment.site.recipient import FOREIGN, BadMessage, Recipient
from fedwitness.errors import InputError
from fedwitness.evidence.receipts import SignedHead
from fedwitness.flower.records import RECEIPTS, from_record
from fedwitness.settings.task import TrainingSettings
from fedwitness.tensors import pick_device, state_of

ONE_STEP = TrainingSettings.model_validate({"steps": 1})  # the real settings come with each message

logger = logging.getLogger(__name__)


def rehearse(site: Site) -> None:
    """Train for one step, and raise InputError if the model cannot take the site's data."""
    try:
        site.fit(state_of(site.model), 0, ONE_STEP)
    except Exception as error:  # the model is the user's code
        raise InputError(f"The model cannot train on this site's data: {error}") from error


class Participant(Recipient):
    """Answers the server's messages with the built-in training loop."""

    def __init__(
        self,
        kit: Kit,
        data: Path,
        out: Path,
        device: str = "auto",
        keep_copies: bool = False,
        say: Callable[[str], None] = logger.info,
    ) -> None:
        super().__init__(kit, out, keep_copies, say)
        examples, task = Task.of_site(kit).reading(data)
        self.outline = task.outline
        self.site = Site(kit.name, task.model, examples, ONE_STEP, pick_device(device))
        self._app = make_client_app(lambda _: self.site)

    def prepare(self) -> None:
        rehearse(self.site)

    def _answer(self, message: Message, context: Context) -> Message:
        try:
            config = message.content.config_records["config"]
            head = SignedHead.model_validate_json(str(config["head"]))
            self.site.training = TrainingSettings.model_validate_json(str(config["training"]))
            self.site.seed, wanted = int(str(config["seed"])), config["receipts-wanted"]
            self._check_outline(config)
        except (KeyError, ValueError) as error:
            raise BadMessage(FOREIGN) from error
        state, delivery = from_record(message.content.array_records["arrays"]), head.delivery
        shapes = {name: tensor.shape for name, tensor in self.site.model.state_dict().items()}
        if shapes != {name: tensor.shape for name, tensor in state.items()}:
            raise BadMessage("the site's kit has another model than the server trains")
        self._take_copy(state, head)
        del state  # training needs the memory
        if delivery.stage == "release":
            reply = Message(RecordDict(), reply_to=message)
        else:
            reply = self._app(message, context)
            loss = reply.content.metric_records["metrics"].get("loss")
            self._say(f"round {delivery.round}: {delivery.stage}" + (f", loss {loss:.4f}" if loss else ""))
        reply.content["site"] = ConfigRecord({"encoding": self.outline.encoding or ""})
        reply.content[RECEIPTS] = self._receipts(head, wanted)
        return reply
