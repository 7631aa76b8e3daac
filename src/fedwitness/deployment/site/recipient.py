"""What every site does with a message: check it, record it, hold to its terms, and keep errors to itself."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import safetensors.torch
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict

from fedwitness.client.site import Refusal
from fedwitness.deployment.common.kit import Kit
from fedwitness.deployment.common.probe import Outline, Problem, check_outline
from fedwitness.deployment.site.receipt_book import ERRANDS, Errand, Page, ReceiptBook, append
from fedwitness.deployment.site.standing_terms import StandingTerms
from fedwitness.deployment.site.work import Work
from fedwitness.errors import InputError
from fedwitness.evidence.receipts import SignedHead
from fedwitness.files import is_disk_full, write_atomically
from fedwitness.flower._internals import ErrorCode
from fedwitness.secure.mod import SecureMod
from fedwitness.tensors import State, digest

FINAL_MODEL = "model.safetensors"
FOREIGN = "the message is not from a fedwitness server of this version"

logger = logging.getLogger(__name__)


class BadMessage(Refusal):
    """A fault in the server's message."""


class Recipient(ABC):
    """Checks and signs for each copy, and leaves the answer to a subclass."""

    outline: Outline

    def __init__(
        self, kit: Kit, terms: StandingTerms, out: Path, keep_copies: bool, say: Callable[[str], None]
    ) -> None:
        self.terms = terms
        self.kit, self.out, self._keep_copies, self._say = kit, out, keep_copies, say
        self._books: dict[str, ReceiptBook] = {}
        self.final_model: Path | None = None
        self._sums = SecureMod(terms.min_sites) if terms.min_sites else SecureMod(insist=False)
        # A secure round's secrets and update. They stay off the disk: a killed site drops out of that sum.
        self.kept = RecordDict()
        self.disk_is_full = False  # as the last message found it

    @abstractmethod
    def prepare(self) -> None:
        """Find faults, and do slow first steps, outside any round."""

    @abstractmethod
    def _answer(self, message: Message, context: Context) -> Message: ...

    def __call__(self, message: Message, context: Context) -> Message:
        try:
            reply = self._sums.answer(message, lambda: self.kept, lambda plain: self._answer(plain, context))
            self.disk_is_full = False
            return reply
        except Exception as error:
            # Other errors can quote paths or data, which stay here.
            reason = str(error) if isinstance(error, Refusal) else f"{type(error).__name__} at the site"
            if is_disk_full(error):
                reason, self.disk_is_full = "the site's disk is full", True
            unforeseen = not isinstance(error, Refusal | InputError | OSError)
            logger.error("Cannot answer the server: %s", error, exc_info=unforeseen)
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)

    def _check_outline(self, config: ConfigRecord) -> None:
        """Behind a stock SuperNode, or after the server's restart, the site has had no greeting."""
        try:
            if "outline" in config:
                check_outline(Outline.model_validate_json(str(config["outline"])), self.outline)
        except Problem as problem:
            raise BadMessage(problem.what) from problem

    def _folder_of(self, run: str) -> Path:
        return self.out / (run[:16] or "no-run")

    def _take(self, work: Work, run: str, state: State, head: SignedHead | None) -> None:
        """Record a message and any copy in it, and then raise Refusal if its work may not run here."""
        if head:
            delivery = head.delivery
            if not head.is_signed() or delivery.client != self.kit.name or delivery.digest != digest(state):
                raise BadMessage("the copy is not the one that the server's ledger head names for this site")
            if delivery.stage == "release":
                return self._keep_copy(state, head, None)
        try:
            if self.terms.pins:
                self.terms.pins.hold(work, has_model=head is not None)
            self._check_work(work, state)
        except Refusal as refusal:
            work.refused = str(refusal)
        except InputError as error:
            logger.error("%s", error)
            work.refused = "the site cannot use its own pins or privacy account"
        if head:
            self._keep_copy(state, head, work)
        else:
            append(self._folder_of(run) / ERRANDS, Errand(time=datetime.now(UTC), work=work))
        if work.refused:
            raise Refusal(work.refused)

    def _check_work(self, work: Work, state: State) -> None:
        if not self.terms.budget and self.terms.account.exists():
            raise Refusal("the site has been given a privacy budget since this process started")

    def _keep_copy(self, state: State, head: SignedHead, work: Work | None) -> None:
        delivery = head.delivery
        folder = self._folder_of(delivery.run)
        if delivery.run not in self._books:
            self._books[delivery.run] = ReceiptBook(folder)
            self._say(f"The run's public key is {delivery.run}. Its files go to {folder}")
        self.final_model = None
        if delivery.stage == "release":
            write_atomically(folder / FINAL_MODEL, safetensors.torch.save(state))
        elif self._keep_copies:
            name = f"round-{delivery.round}-line-{delivery.entry + 1}.safetensors"
            write_atomically(folder / name, safetensors.torch.save(state))
        page = Page(time=datetime.now(UTC), work=work, head=head, receipt=head.receipt(self.kit.key))
        self._books[delivery.run].keep(page)
        if delivery.stage == "release":
            self.final_model = folder / FINAL_MODEL

    def _receipts(self, head: SignedHead, wanted: object) -> ConfigRecord:
        entries = [each for each in wanted if isinstance(each, int)] if isinstance(wanted, list) else []
        return ConfigRecord(dict(self._books[head.delivery.run].receipts(entries)))
