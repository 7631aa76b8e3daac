"""The round engine. Simulations, deployments and both strategy wrappers send and receive through it."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, Metadata, RecordDict

from fedwitness.certify.mean_scores import mean_scores
from fedwitness.certify.notices import NO_NOISE
from fedwitness.certify.recorded_rules import bounds_of
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Stage
from fedwitness.evidence.evaluations import Evaluation, record_evaluation
from fedwitness.flower._internals import ErrorCode, make_message
from fedwitness.flower.records import OUR_RECORD, RECEIPTS, from_record, to_record
from fedwitness.models.sharing import keys_by_name
from fedwitness.privacy.ballots import CHOSEN, SIGNS
from fedwitness.server.issuer import Issuer
from fedwitness.server.rounds import Round
from fedwitness.server.rules.base import Rule
from fedwitness.server.rules.table import rule_for
from fedwitness.server.screening import BadReply, Misfit
from fedwitness.server.signatures import Signatures
from fedwitness.server.training_round import TrainingRound
from fedwitness.tensors import State, digest
from fedwitness.watermark.coverage import coverage, coverage_warning

logger = logging.getLogger(__name__)


class Engine:
    """One stage of one round at a time: begin it, `send`, `receive`, `accept`, and finish the round.

    Arrays that it puts in a message are that client's marked copy, and are in the ledger by then.
    """

    def __init__(self, issuer: Issuer) -> None:
        self.issuer, self.run = issuer, issuer.run
        self._keys = {name: name for name in self.run.start.tensors}  # each tensor's key in messages
        self.begin(self.run.latest.round, "evaluate")

    def begin(self, number: int, stage: Stage) -> Round:
        """Begin a stage that leaves the model as it is."""
        self.round = Round(self.issuer, number, stage)
        self._sent: dict[str, Metadata] = {}
        return self.round

    def begin_training(
        self, number: int, rule: Rule | None = None, gain: float = 1.0, may_differ: bool = False
    ) -> TrainingRound:
        """`rule` takes the place of the one that the settings name. `TrainingRound` explains the rest."""
        if not hasattr(self, "training") and (layout := self.run.layout):
            # Printed, since a log's INFO lines are usually off.
            if not self.run.settings.clients.group:  # the groups' layouts are all alike
                print(f"fedwitness: {coverage(layout, self.run.interface)}", file=sys.stderr)
            if warning := coverage_warning(layout):
                logger.warning("%s", warning)
            if self.run.settings.watermark.has_code and not bounds_of(self.run).covers:
                logger.warning("%s", NO_NOISE)
        rule = rule or rule_for(self.issuer)
        self.round = self.training = TrainingRound(self.issuer, number, rule, gain, may_differ)
        self._sent = {}
        return self.training

    def claim(self, client: str) -> None:
        if not self.round.claim(client):
            raise InputError(f'Two nodes or messages of one round share the name "{client}".')

    def copy_for(self, client: str) -> ArrayRecord:
        return self.as_arrays(self.round.copy_for(client))

    def send(self, client: str, plain: Message, key: str) -> Message:
        """What to push in place of `plain`: the same, with the client's copy as the record `key`."""
        self.claim(client)
        content = RecordDict({**plain.content, key: self.copy_for(client)})
        added = ConfigRecord(dict(self.round.request))
        if (stamp := self.stamp(client)) and self.run.wrapped:
            content[OUR_RECORD] = stamp
        elif stamp:
            added.update(stamp)
        if added:
            config = next(iter(plain.content.config_records), "config")
            content[config] = ConfigRecord({**content.config_records.get(config, {}), **added})
        self._sent[client] = plain.metadata  # the grid writes the id into it when the message is pushed
        return make_message(plain.metadata, content)

    def receive(self, reply: Message) -> str | None:
        """The client whose first reply this is, by our own record of what was sent. None for any other.

        Receipts are recorded. A failure is dropped, and so is a reply in another node's name.
        """
        answered = reply.metadata.reply_to_message_id
        client = next((c for c in self.round.outstanding if self._sent[c].message_id == answered), None)
        if client is None or not answered:
            return None
        if reply.has_error():
            self.round.drop(client, f"error {reply.error.code}: {reply.error.reason}")
        elif reply.metadata.src_node_id != self._sent[client].dst_node_id:
            self.round.drop(client, "the reply claims to come from another node")
        else:
            self.collect_receipts(client, reply.content)
        return client

    def stamp(self, client: str) -> ConfigRecord | None:
        """What a provisioned site needs to check its latest copy and sign for it."""
        if not self._signs(client):
            return None
        stamp = self.signatures.ask(client)
        if self.run.wrapped:
            stamp["names"] = json.dumps(self._keys)
        return stamp

    def collect_receipts(self, client: str, reply: RecordDict) -> None:
        if self._signs(client):
            given = reply.pop(OUR_RECORD if self.run.wrapped else RECEIPTS, None)
            self.signatures.collect(client, given if isinstance(given, ConfigRecord) else ConfigRecord())

    def finish_evaluation(self, aloud: bool = True) -> None:
        """Keep what the clients reported. A private run keeps nothing, since those figures have no noise."""
        self.round.drop_unanswered()
        if not self.round.scores or self.run.settings.privacy:
            return
        evaluation = Evaluation(round=self.round.number, clients=self.round.scores)
        record_evaluation(self.run, evaluation)
        means = mean_scores(self.run, evaluation)
        self.issuer.tracker.log_sites(means, evaluation.clients, evaluation.round)
        if aloud and means:
            figures = ", ".join(f"{name} {value:.4g}" for name, value in means.items())
            print(
                f"round {evaluation.round}: {len(self.round.scores)} sites report {figures}", file=sys.stderr
            )

    @contextmanager
    def screening(self, client: str) -> Iterator[None]:
        """A BadReply in the block drops the client's reply, and the round goes on."""
        try:
            yield
        except BadReply as reason:
            self.round.drop(client, str(reason))
            if isinstance(reason, Misfit):
                self.round.misfits.add(client)

    def accept(self, client: str, arrays: ArrayRecord, examples: object, counted: bool = True) -> None:
        """Add the client's update to the training round, or raise BadReply."""
        names = {key: name for name, key in self._keys.items()} | {CHOSEN: CHOSEN, SIGNS: SIGNS}
        if stray := arrays.keys() - names.keys():
            raise Misfit(f"tensor {min(stray)!r:.80} is not part of the model")
        try:
            tensors = from_record(arrays)
        except ValueError as error:
            raise BadReply(str(error)) from error
        self.training.accept(client, {names[key]: each for key, each in tensors.items()}, examples, counted)

    def refusal(self, client: str) -> Message:
        """A dropped reply, in the form in which Flower reports a client's failure."""
        error = Error(ErrorCode.UNKNOWN, f"fedwitness dropped the reply: {self.round.dropped[client]}")
        return Message(error, reply_to=make_message(self._sent[client], RecordDict()))

    def adopt(self, arrays: ArrayRecord) -> None:
        """Take these keys for the messages. Weights that are new go on record, so that copies trace."""
        state, self._keys = self.as_state(arrays), self._keys_of(arrays)
        if digest(state) != self.run.latest.digest:
            watermark = self.run.settings.watermark
            if watermark.enabled and watermark.common_mark:
                state = self.issuer.with_common_mark(state)
            self.run.commit(state, round=self.run.latest.round, rule="external")

    def as_arrays(self, state: State) -> ArrayRecord:
        return to_record({key: state[name] for name, key in self._keys.items() if name in state})

    def as_state(self, arrays: ArrayRecord) -> State:
        """A whole model from the server's own code, under the model's names, shapes and dtypes."""
        tensors, keys, reference = from_record(arrays), self._keys_of(arrays), self.issuer.reference
        sizes = {name: tensors[key].numel() for name, key in keys.items()}
        if len(tensors) != len(reference) or sizes != {name: t.numel() for name, t in reference.items()}:
            raise InputError(
                f"The strategy sends {len(tensors)} arrays that are not the {len(reference)} tensors with "
                "which the run began, in that order."
            )
        return {name: tensors[keys[name]].to(t.dtype).reshape(t.shape) for name, t in reference.items()}

    def holds_model(self, arrays: ArrayRecord) -> bool:
        return arrays.keys() == set(self._keys.values())

    @cached_property
    def signatures(self) -> Signatures:
        return Signatures(self.run)

    def _signs(self, client: str) -> bool:
        """Whether the client is a provisioned site, which has a key to sign receipts with."""
        return self.run.clients[client].public_key is not None

    def _keys_of(self, arrays: ArrayRecord) -> dict[str, str]:
        """By the model's or PEFT's names, or by the keys in use, or else by position."""
        if named := keys_by_name(self._keys, arrays):
            return named
        if self.holds_model(arrays):
            return self._keys
        return dict(zip(self.run.start.tensors, arrays, strict=False))
