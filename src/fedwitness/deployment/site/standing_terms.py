"""A site's own conditions. Once given they stay in force, even if a later start leaves out their flags.

They are kept twice: in the output folder, and under the site's key in the user's state folder. So neither a
fresh kit, nor another --out, nor a new container forgets them.
"""

import hashlib
import logging
import os
from pathlib import Path

from platformdirs import user_state_path
from pydantic import ValidationError

from fedwitness.client.account import Account, AccountFiles
from fedwitness.deployment.common.code import Code
from fedwitness.deployment.common.kit import MODEL_CODE, Kit
from fedwitness.deployment.common.probe import Problem
from fedwitness.deployment.site.pins import Pins
from fedwitness.deployment.site.receipt_book import works_in
from fedwitness.deployment.site.terms import Terms
from fedwitness.errors import InputError
from fedwitness.settings.aggregation import FEWEST_SITES
from fedwitness.settings.privacy import SitePrivacySettings
from fedwitness.stored import StoredFile

ACCOUNT, TERMS = "privacy-account.json", "terms.json"
OWN_APP = (
    "This kit holds its own app, which reads the data and decides what to send, so fedwitness cannot enforce "
    "a privacy budget. The app's train function can: pass its model, optimizer and loader through Opacus's "
    "PrivacyEngine.make_private_with_epsilon, keep the accountant's state_dict in a file of the site's, and "
    "send no loss or exact count. Take epsilon from context.node_config, which --node-config sets, and use "
    "--pin to hold the app to the code that you have read."
)

logger = logging.getLogger(__name__)


class StoredTerms(StoredFile):
    """A site's conditions, apart from its budget."""

    pin: Path | None = None
    min_sites: int | None = None  # of a secure sum, if the site insists on those


class StandingTerms:
    """The conditions in force at a site: those given now, over those that it has stored.

    Making one only reads, and raises InputError if the two do not go together.
    """

    def __init__(self, kit: Kit, out: Path, given: Terms) -> None:
        name = hashlib.sha256(bytes.fromhex(kit.description.public_key)).hexdigest()[:32]
        self._folders = user_state_path("fedwitness") / "sites" / name, out
        self._kit, self._out, self._given = kit, out, given
        self.account = AccountFiles([folder / ACCOUNT for folder in self._folders])
        files = filter(os.path.exists, (folder / TERMS for folder in self._folders))
        self._stored = [*map(StoredTerms.read, files)]
        self.budget, self.pins, self.min_sites = self._budget(), self._pins(), self._min_sites()

    def check_code(self, code: Code) -> None:
        """Raise InputError unless the code may run here."""
        is_pinned = self.pins is not None and self.pins.check_code(code)
        is_approved = is_pinned or self._given.amend
        if self.account.exists() and self.account.read().code != code.digest and not is_approved:
            what = "The kit's model is not the one with which this site's privacy account was opened."
            raise Problem(
                "model", what, "Its code can read the data, so read it. To approve it, add --amend."
            )

    def store(self, code: Code) -> None:
        """Pin the code, or raise InputError, and remember all but the budget."""
        if self.pins:
            self.pins.create()
            self.pins.hold_code(code)
        if self.pins or self.min_sites or self._stored:
            terms = StoredTerms(pin=self.pins.path if self.pins else None, min_sites=self.min_sites)
            for folder in self._folders:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                terms.write(folder / TERMS)

    def store_budget(self, code: Code, examples: int) -> Account:
        """Open the account, or put the stored one under this budget."""
        assert self.budget
        with self.account.locked():
            if self.account.exists():
                account = self.account.read().model_copy(update={"budget": self.budget, "code": code.digest})
            else:
                account = Account.opened(self.budget, code.digest, examples)
                self._warn_of_limits()
            self.account.write(account)
        if self.budget.delta * examples > 1:
            logger.warning("Delta is over 1 / the number of examples, which allows some to be revealed.")
        if not 0.5 < examples / account.examples < 2:
            logger.warning(
                "The site has %d examples, and its account plans for %d. It stays private, but trains worse.",
                *(examples, account.examples),
            )
        return account

    def _warn_of_limits(self) -> None:
        if "factory" in self._kit.description.model:
            logger.warning(
                "The model is the operator's code, %s in %s. The budget holds only if that is no more than a "
                "model: have it read.",
                *(self._kit.description.model["factory"], self._kit.folder / MODEL_CODE),
            )
        if earlier := sum(not work.refused for work in works_in(self._out)):
            logger.warning("The budget does not cover the %d replies that this site gave before.", earlier)

    def _budget(self) -> SitePrivacySettings | None:
        flags = {key: getattr(self._given, key) for key in SitePrivacySettings.model_fields}
        given = {key: value for key, value in flags.items() if value is not None}
        was_private = self.account.exists() or any(work.epsilon for work in works_in(self._out))
        if not (given or was_private):
            return None
        if self._kit.description.app:
            raise InputError(f"This site has a privacy account in {self._out}. " * was_private + OWN_APP)
        stored = self.account.read() if was_private else None
        try:
            budget = SitePrivacySettings(**(stored.budget.model_dump() if stored else {}) | given)
        except ValidationError as error:
            first = error.errors()[0]
            flag = f"--{first['loc'][0]}".replace("_", "-")
            problem = "give it too" if first["type"] == "missing" else first["msg"].lower()
            raise InputError(f"{flag}: {problem}.") from None
        if stored:
            self._check_change(stored, budget)
        return budget

    def _check_change(self, stored: Account, budget: SitePrivacySettings) -> None:
        is_looser = budget.epsilon > stored.budget.epsilon or budget.delta > stored.budget.delta
        if is_looser and not self._given.amend:
            raise InputError(
                f"This site's account has a stricter budget: {stored}. Start with those values, or add "
                "--amend to raise them. What is spent stays spent."
            )
        if budget != stored.budget and stored.model_copy(update={"budget": budget}).is_overdrawn:
            raise InputError(f"It is too late for so low a budget: {stored}.")

    def _pins(self) -> Pins | None:
        stored = next((each.pin for each in self._stored if each.pin), None)
        path = self._given.pin.resolve() if self._given.pin else stored
        if stored and path and not path.exists():  # a slip must not pin whatever comes next
            raise InputError(
                f"This site is pinned by {stored}, and {path} does not exist. To pin afresh, give an empty "
                "file as --pin."
            )
        return Pins(path) if path else None

    def _min_sites(self) -> int | None:
        given, stored = self._given, max((each.min_sites or 0 for each in self._stored), default=0)
        if given.secure is False and given.min_sites:
            raise InputError("--min-sites is for secure sums, so leave out --no-secure.")
        wanted = (
            0 if given.secure is False else given.min_sites or stored or FEWEST_SITES * bool(given.secure)
        )
        if wanted < stored and not given.amend:
            raise InputError(
                f"This site has insisted on secure sums of at least {stored} sites. To accept less, "
                "add --amend."
            )
        return wanted or None
