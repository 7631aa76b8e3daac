"""A site that runs the ClientApp in its kit."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors.torch
from flwr.app import ConfigRecord, Context, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp

from fedwitness.deployment.common.code import Code
from fedwitness.deployment.common.kit import APP_CODE, Kit
from fedwitness.deployment.common.probe import Outline
from fedwitness.deployment.site.node_state import NodeState
from fedwitness.deployment.site.recipient import FOREIGN, BadMessage, Recipient
from fedwitness.deployment.site.standing_terms import StandingTerms
from fedwitness.deployment.site.terms import NO_TERMS, Terms
from fedwitness.deployment.site.work import Work
from fedwitness.errors import InputError
from fedwitness.evidence.programs import digests_of
from fedwitness.evidence.receipts import SignedHead
from fedwitness.files import write_atomically, write_files
from fedwitness.flower._internals import parse_config_args
from fedwitness.flower.app_folder import AppFolder
from fedwitness.flower.records import OUR_RECORD, carries_arrays, from_record, records_with
from fedwitness.models import adapters
from fedwitness.tensors import State, digest

ADAPTER = "adapter"  # beside the final model: the same copy, as PEFT loads it

logger = logging.getLogger(__name__)


def node_config_of(text: str | None, data: Path | None) -> UserConfig:
    """Build a ClientApp's node config from `--node-config` and `--data`."""
    try:
        config = parse_config_args([text]) if text else {}
    except Exception:  # click's, TOML's, or the file's
        config = {}
    if text and not config:
        raise InputError(
            """--node-config takes KEY=VALUE pairs, with text in quotes: 'epochs=2 path="scans"'."""
        )
    if data and not data.exists():
        raise InputError(f"{data} does not exist.")
    if data and not os.access(data, os.R_OK):
        raise InputError(f"This user may not read {data}.")
    return config | ({"data": str(data.absolute())} if data else {})


@contextmanager
def kits_app(kit: Kit) -> Iterator[tuple[AppFolder, Code]]:
    """Make the app importable from a copy of the kit's listed files, so that nothing else there can run."""
    own = AppFolder.open(kit.folder / APP_CODE)
    files = own.read(kit.description.app or ())
    with TemporaryDirectory(prefix="fedwitness-") as scratch:
        write_files(Path(scratch), files)
        with (app := AppFolder.open(Path(scratch))).importable():
            yield (
                app,
                Code.of(app.digest(files), {f"{APP_CODE}/{name}": each for name, each in files.items()}),
            )


class AppParticipant(Recipient):
    """Answers the server's messages with the kit's ClientApp."""

    def __init__(
        self,
        kit: Kit,
        app: AppFolder,
        code: Code,
        node_config: UserConfig,
        out: Path,
        keep_copies: bool = False,
        say: Callable[[str], None] = logger.info,
        terms: Terms = NO_TERMS,
    ) -> None:
        super().__init__(kit, StandingTerms(kit, out, terms), out, keep_copies, say)
        self.terms.store(code)
        self._folder, self.outline, self._node_config = app, Outline.of_app(code.digest), node_config

    def prepare(self) -> None:
        self._app = self._folder.load("clientapp", ClientApp)

    def _answer(self, message: Message, context: Context) -> Message:
        try:
            ours = message.content.config_records[OUR_RECORD]
            del message.content[OUR_RECORD]
            self._check_outline(ours)
            run, run_config = str(ours["run"]), dict(json.loads(str(ours["run-config"])))
            head = SignedHead.model_validate_json(str(ours["head"])) if carries_arrays(message) else None
            state = _copy_in(message, ours["names"], head) if head else {}
            if not re.fullmatch(r"[0-9a-f]*", run):  # it names a folder
                raise ValueError(run)
        except (KeyError, ValueError, TypeError) as error:
            raise BadMessage(FOREIGN) from error
        records = message.content.config_records
        digests = digests_of(self.outline.code, run_config, *records.values())
        self._take(Work.of(message, digests, run_config, records), run, state, head)
        if head and head.delivery.stage == "release":
            self._keep_adapter(state, message.content.config_records["config"])
            reply = Message(RecordDict(), reply_to=message)
        else:
            del state  # training needs the memory
            own = Context(context.run_id, context.node_id, dict(self._node_config), RecordDict(), run_config)
            reply = self._call_app(message, own, run, head)
        if head and reply.has_content():
            # The app may have answered with the very records that it keeps.
            reply.content = RecordDict(
                {**reply.content, OUR_RECORD: self._receipts(head, ours["receipts-wanted"])}
            )
        return reply

    def _call_app(self, message: Message, context: Context, run: str, head: SignedHead | None) -> Message:
        training = head.delivery.round if head and head.delivery.stage == "train" else None
        with NodeState(self._folder_of(run)).during(training) as records:
            context.state = records
            reply = self._app(message, context)
            if context.state is not records:
                records.clear()
                records.update(context.state)
        if head:
            self._say(f"round {head.delivery.round}: {head.delivery.stage}")
        return reply

    def _keep_adapter(self, state: State, about: ConfigRecord) -> None:
        if isinstance(config := about.get("adapter"), bytes) and self.final_model:
            folder = self.final_model.with_name(ADAPTER)
            folder.mkdir(mode=0o700, exist_ok=True)
            rest = about.get("adapter-rest")  # its tensors that no message held
            named = adapters.as_saved(
                (safetensors.torch.load(rest) if isinstance(rest, bytes) else {}) | state
            )
            write_atomically(folder / adapters.WEIGHTS, safetensors.torch.save(named))
            write_atomically(folder / adapters.CONFIG, config)


def _copy_in(message: Message, names: object, head: SignedHead) -> State:
    """The model in the message, under its own names, which the ledger's digest covers."""
    keys = dict(json.loads(str(names)))
    records = records_with(message.content, keys.values()).values()
    *others, last = ({name: each[key] for name, key in keys.items()} for each in map(from_record, records))
    return next((state for state in others if digest(state) == head.delivery.digest), last)
