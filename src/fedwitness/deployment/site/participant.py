"""What a site does with a message: check the copy, sign for it, then train on it or keep it."""

import logging
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict

from fedwitness.client.app import make_client_app
from fedwitness.client.site import Site
from fedwitness.deployment.common.kit import Kit
from fedwitness.deployment.common.probe import Outline, Problem, check_outline
from fedwitness.deployment.common.task import Task
from fedwitness.deployment.site.receipt_book import Page, ReceiptBook
from fedwitness.errors import InputError
from fedwitness.evidence.receipts import SignedHead
from fedwitness.files import is_disk_full, write_atomically
from fedwitness.flower._internals import ErrorCode
from fedwitness.flower.records import from_record
from fedwitness.settings.task import TrainingSettings
from fedwitness.tensors import digest, pick_device, state_of

FINAL_MODEL = "model.safetensors"
ONE_STEP = TrainingSettings.model_validate({"steps": 1})  # the real settings come with each message

logger = logging.getLogger(__name__)


class BadMessage(Exception):
    """Its text is safe to send back: it says nothing of the site's data."""


def rehearse(site: Site) -> None:
    """One training step. It finds faults, and pays for torch's slow first step, outside any round."""
    try:
        site.fit(state_of(site.model), 0, ONE_STEP)
    except Exception as error:  # the model is the user's code
        raise InputError(f"The model cannot train on this site's data: {error}") from error


class Participant:
    def __init__(
        self,
        kit: Kit,
        data: Path,
        out: Path,
        device: str = "auto",
        keep_copies: bool = False,
        say: Callable[[str], None] = logger.info,
    ) -> None:
        self.kit, self.out, self._keep_copies, self._say = kit, out, keep_copies, say
        examples, task = Task.of_site(kit).reading(data)
        self.outline = task.outline
        self.site = Site(kit.name, task.model, examples, ONE_STEP, pick_device(device))
        self._app = make_client_app(lambda _: self.site)
        self._books: dict[str, ReceiptBook] = {}
        self.final_model: Path | None = None
        self.disk_is_full = False  # as the last message found it

    def __call__(self, message: Message, context: Context) -> Message:
        try:
            reply, self.disk_is_full = self._answer(message, context), False
            return reply
        except Exception as error:
            # Other errors can quote paths or data, which stay here.
            reason = str(error) if isinstance(error, BadMessage) else f"{type(error).__name__} at the site"
            if is_disk_full(error):
                reason, self.disk_is_full = "the site's disk is full", True
            unforeseen = not isinstance(error, BadMessage | InputError | OSError)
            logger.error("Cannot answer the server: %s", error, exc_info=unforeseen)
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)

    def _answer(self, message: Message, context: Context) -> Message:
        try:
            config = message.content.config_records["config"]
            head = SignedHead.model_validate_json(str(config["head"]))
            self.site.training = TrainingSettings.model_validate_json(str(config["training"]))
            self.site.seed, wanted = int(str(config["seed"])), config["receipts-wanted"]
            if "outline" in config:  # behind a stock SuperNode, the site has had no greeting
                check_outline(Outline.model_validate_json(str(config["outline"])), self.outline)
        except Problem as problem:
            raise BadMessage(problem.what) from problem
        except (KeyError, ValueError) as error:
            raise BadMessage("the message is not from a fedwitness server of this version") from error
        book, delivery = self._take_copy(message, head), head.delivery
        if delivery.stage == "release":
            reply = Message(RecordDict(), reply_to=message)
        else:
            reply = self._app(message, context)
            loss = reply.content.metric_records["metrics"].get("loss")
            self._say(f"round {delivery.round}: {delivery.stage}" + (f", loss {loss:.4f}" if loss else ""))
        entries = [each for each in wanted if isinstance(each, int)] if isinstance(wanted, list) else []
        reply.content["site"] = ConfigRecord({"encoding": self.outline.encoding or ""})
        reply.content["receipts"] = ConfigRecord(dict(book.receipts(entries)))
        return reply

    def _take_copy(self, message: Message, head: SignedHead) -> ReceiptBook:
        state, delivery = from_record(message.content.array_records["arrays"]), head.delivery
        if not head.is_signed() or delivery.client != self.kit.name or delivery.digest != digest(state):
            raise BadMessage("the copy is not the one that the server's ledger head names for this site")
        shapes = {name: tensor.shape for name, tensor in self.site.model.state_dict().items()}
        if shapes != {name: tensor.shape for name, tensor in state.items()}:
            raise BadMessage("the site's kit has another model than the server trains")
        folder = self.out / delivery.run[:16]
        if delivery.run not in self._books:
            self._books[delivery.run] = ReceiptBook(folder)
            self._say(f"The run's public key is {delivery.run}. Its files go to {folder}")
        self.final_model = None
        if delivery.stage == "release":
            write_atomically(folder / FINAL_MODEL, safetensors.torch.save(state))
        elif self._keep_copies:
            name = f"round-{delivery.round}-line-{delivery.entry + 1}.safetensors"
            write_atomically(folder / name, safetensors.torch.save(state))
        self._books[delivery.run].keep(Page(head=head, receipt=delivery.receipt(self.kit.key)))
        if delivery.stage == "release":
            self.final_model = folder / FINAL_MODEL
        return self._books[delivery.run]
