"""A site that trains the kit's model with the built-in loop."""

import logging
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict

from fedwitness.client.app import instruct, make_client_app
from fedwitness.client.private_site import PrivateSite
from fedwitness.client.private_training import check_private_model
from fedwitness.client.site import Site
from fedwitness.deployment.common.kit import Kit
from fedwitness.deployment.common.task import Task
from fedwitness.deployment.site.recipient import FOREIGN, BadMessage, Recipient
from fedwitness.deployment.site.standing_terms import StandingTerms
from fedwitness.deployment.site.terms import NO_TERMS, Terms
from fedwitness.deployment.site.work import Work
from fedwitness.errors import InputError
from fedwitness.evidence.programs import digests_of
from fedwitness.evidence.receipts import SignedHead
from fedwitness.flower.records import RECEIPTS, from_record
from fedwitness.settings.task import TrainingSettings
from fedwitness.tensors import State, pick_device, state_of

ONE_STEP = TrainingSettings.model_validate({"steps": 1})  # the real settings come with each message
# The keys of a message that are recorded in another form, or say nothing of how to train.
ENVELOPE = ("head", "receipts-wanted", "outline", "training", "proximal-mu", "rounds-left")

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
        terms: Terms = NO_TERMS,
    ) -> None:
        super().__init__(kit, StandingTerms(kit, out, terms), out, keep_copies, say)
        task = Task.of_site(kit, self.terms.check_code)
        if self.terms.budget:
            check_private_model(task.model, task.input_shape)
        examples, task = task.reading(data, private=bool(self.terms.budget))
        self.terms.store(task.code)
        self.outline, usual = task.outline, (kit.name, task.model, examples, ONE_STEP, pick_device(device))
        if self.terms.budget:
            self._say(f"Training privately: {self.terms.store_budget(task.code, len(examples.y_train))}.")
        self.site = PrivateSite(*usual, account=self.terms.account) if self.terms.budget else Site(*usual)
        self._app = make_client_app(lambda _: self.site)

    def prepare(self) -> None:
        # The step has no noise, and a model may keep more of it than the server's weights overwrite.
        rehearse(replace(self.site, model=deepcopy(self.site.model)) if self.terms.budget else self.site)

    def _answer(self, message: Message, context: Context) -> Message:
        try:
            config = message.content.config_records["config"]
            head = SignedHead.model_validate_json(str(config["head"]))
            self.site.training = TrainingSettings.model_validate_json(str(config["training"]))
            self.site.seed, wanted = int(str(config["seed"])), config["receipts-wanted"]
            self._round = instruct(self.site, config)
            training = self.site.training.model_dump(mode="json")  # as it will run, with any FedProx term
            self._check_outline(config)
        except (KeyError, ValueError) as error:
            raise BadMessage(FOREIGN) from error
        state, delivery = from_record(message.content.array_records["arrays"]), head.delivery
        shapes = {name: tensor.shape for name, tensor in self.site.model.state_dict().items()}
        if shapes != {name: tensor.shape for name, tensor in state.items()}:
            raise BadMessage("the site's kit has another model than the server trains")
        if delivery.stage not in ("release", message.metadata.message_type):
            raise BadMessage("the message asks for other work than the server's ledger head names")
        rest = {"config": {key: value for key, value in config.items() if key not in ENVELOPE}}
        work = Work.of(message, digests_of(self.outline.code, training), training, rest)
        self._take(work, delivery.run, state, head)
        del state  # training needs the memory
        if delivery.stage == "release":
            reply = Message(RecordDict(), reply_to=message)
        else:
            reply = self._app(message, context)
            loss = reply.content.metric_records["metrics"].get("loss")
            spent = f", {self.terms.account.read()}" if self.terms.budget else ""
            self._say(f"round {delivery.round}: {delivery.stage}{f', loss {loss:.4f}' if loss else spent}")
        epsilon = {"epsilon": work.epsilon} if work.epsilon else {}
        reply.content["site"] = ConfigRecord({"encoding": self.outline.encoding or "", **epsilon})
        reply.content[RECEIPTS] = self._receipts(head, wanted)
        return reply

    def _check_work(self, work: Work, state: State) -> None:
        super()._check_work(work, state)
        if self.terms.budget:
            budget = self.terms.account.read().budget
            work.epsilon, work.delta = budget.epsilon, budget.delta
        if work.type == MessageType.TRAIN:
            self.site.check_training(state, self._round)
        else:
            self.site.check_evaluating()
