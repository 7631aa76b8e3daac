"""The round engine. Simulations, deployments and both strategy wrappers send and receive through it."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, Metadata, RecordDict

from fedwitness.defences.mean_scores import mean_scores
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Stage
from fedwitness.evidence.evaluations import Evaluation, record_evaluation
from fedwitness.flower._internals import ErrorCode, make_message
from fedwitness.flower.records import OUR_RECORD, RECEIPTS, from_record, to_record
from fedwitness.models.sharing import keys_by_name
from fedwitness.privacy.ballots import CHOSEN, SIGNS
from fedwitness.server.exchange import failure_in
from fedwitness.server.issuer import Issuer
from fedwitness.server.programs import Programs
from fedwitness.server.rounds import Round
from fedwitness.server.rules.base import Rule
from fedwitness.server.rules.table import rule_for
from fedwitness.server.screening import BadReply, Misfit
from fedwitness.server.secure_round import SecureRound
from fedwitness.server.signatures import Signatures
from fedwitness.server.summed_round import SecAggRound
from fedwitness.server.training_round import TrainingRound
from fedwitness.tensors import LazyState, State, digest


class Engine:
    """Sends marked copies and takes replies.

    One stage of one round at a time: begin it, `send`, `receive`, `accept`, and finish the round. Arrays that
    it puts in a message are that client's marked copy, and are in the ledger by then.
    """

    def __init__(self, issuer: Issuer, under_secagg: bool = False) -> None:
        """`under_secagg` says that the app runs Flower's secure aggregation."""
        self.issuer, self.run = issuer, issuer.run
        own_kind = SecureRound if self.run.settings.aggregation.secure else TrainingRound
        self.under_secagg, self._kind = under_secagg, SecAggRound if under_secagg else own_kind
        self.programs = Programs(self.run)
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
        """Begin a training round. `rule` replaces the settings' one, and `TrainingRound` has the rest."""
        training = self._kind(
            self.issuer, number, rule or rule_for(self.issuer), gain, may_differ, self._keys
        )
        if not hasattr(self, "training"):
            training.announce()
        self.round, self.training, self._sent = training, training, {}
        return training

    @property
    def secure(self) -> SecureRound | None:
        """The present stage, if it takes offers in place of updates, and has to be summed up."""
        return self.round if isinstance(self.round, SecureRound) else None

    @property
    def nodes(self) -> dict[str, tuple[int, str]]:
        """The node and the type of message with which each of this stage's copies was posted."""
        return {client: (sent.dst_node_id, sent.message_type) for client, sent in self._sent.items()}

    def claim(self, client: str) -> None:
        """Reserve the client's name for one copy in this stage, or raise InputError."""
        if not self.round.claim(client):
            raise InputError(f'Two nodes or messages of one round share the name "{client}".')

    def copy_for(self, client: str) -> ArrayRecord:
        """Mark and record the copy of a client that was claimed."""
        copy = self._under_keys(self.round.copy_for(client))
        return to_record(LazyState(list(copy), copy.pop))  # each tensor goes once it is in the record

    def send(self, client: str, plain: Message, key: str) -> Message:
        """Give the message to push in place of `plain`: it has the client's copy as the record `key`."""
        self.claim(client)
        self.programs.note(self.round, *plain.content.config_records.values(), self.round.request)
        content = RecordDict({**plain.content, key: self.copy_for(client)})
        _add_to_config(content, self.round.request_of(client))
        return self.post(client, make_message(plain.metadata, content))

    def post(self, client: str, message: Message) -> Message:
        """Note that `message` carries the client's copy. A site also gets the ledger's head to sign for."""
        if self._signs(client) and self.run.wrapped:
            names = json.dumps(self._keys)
            message.content[OUR_RECORD] = ConfigRecord({**self.signatures.ask(client), "names": names})
        elif self._signs(client):
            _add_to_config(message.content, self.signatures.ask(client))
        self._sent[client] = message.metadata  # the grid writes the id into it when the message is pushed
        return message

    def is_unposted_copy(self, client: str, arrays: ArrayRecord) -> bool:
        """Whether these are the client's copy, which Flower's workflow has put in a message by itself."""
        if client in self._sent or client not in self.round.outstanding or not self.holds_model(arrays):
            return False
        return digest(self.as_state(arrays)) == self.run.copies.where(client=client)[-1].digest

    def receive(self, reply: Message) -> str | None:
        """Find the client whose first reply this is, by our own record of what was sent. None for any other.

        Receipts are recorded. A failure is dropped, and so is a reply in another node's name.
        """
        answered = reply.metadata.reply_to_message_id
        awaited = (client for client in self.round.outstanding if client in self._sent)
        client = next((c for c in awaited if self._sent[c].message_id == answered), None)
        if client is None or not answered:
            return None
        if failure := failure_in(reply, self._sent[client]):
            self.round.drop(client, failure)
        elif self._signs(client):
            given = reply.content.pop(OUR_RECORD if self.run.wrapped else RECEIPTS, None)
            self.signatures.collect(client, given if isinstance(given, ConfigRecord) else ConfigRecord())
        return client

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
        """Drop the client's reply if the block raises BadReply, and let the round go on."""
        try:
            yield
        except BadReply as reason:
            self.round.drop(client, str(reason))
            if isinstance(reason, Misfit):
                self.round.misfits.add(client)

    def accept(self, client: str, arrays: ArrayRecord, examples: object, counted: bool = True) -> None:
        """Add the client's update to the training round, or raise BadReply.

        The record is emptied to save memory, unless it is an app's, whose code may want it again.
        """
        names = {key: name for name, key in self._keys.items()} | {CHOSEN: CHOSEN, SIGNS: SIGNS}
        if stray := arrays.keys() - names.keys():
            raise Misfit(f"tensor {min(stray)!r:.80} is not part of the model")
        try:
            take = arrays.__getitem__ if self.run.wrapped else arrays.pop
            reply = {names[key]: from_record({key: take(key)})[key] for key in list(arrays)}
        except ValueError as error:
            raise BadReply(str(error)) from error
        self.training.absorb(client, self.run.interface.as_pairs(reply), examples, counted)

    def refusal(self, client: str) -> Message:
        """Give a dropped reply in the form in which Flower reports a client's failure."""
        error = Error(ErrorCode.UNKNOWN, f"fedwitness dropped the reply: {self.round.dropped[client]}")
        return Message(error, reply_to=make_message(self._sent[client], RecordDict()))

    def take_keys(self, arrays: ArrayRecord) -> None:
        """Take these keys for the messages, if there is one for each tensor."""
        self._keys = self._keys_of(arrays) if len(arrays) == len(self._keys) else self._keys

    def adopt(self, arrays: ArrayRecord) -> None:
        """Take these keys for the messages. Weights that are new go on record, so that copies trace."""
        state, self._keys = self.as_state(arrays), self._keys_of(arrays)
        if digest(state) != self.run.latest.digest:
            watermark = self.run.settings.watermark
            if watermark.enabled and watermark.common_mark:
                state = self.issuer.with_common_mark(state)
            self.run.commit(state, round=self.run.latest.round, rule="external")

    def as_arrays(self, state: State) -> ArrayRecord:
        """Convert a state to a record, under the keys that the run's messages use."""
        return to_record(self._under_keys(state))

    def _under_keys(self, state: State) -> State:
        state = self.run.interface.as_complex(state)
        return {key: state[name] for name, key in self._keys.items() if name in state}

    def as_state(self, arrays: ArrayRecord) -> State:
        """A whole model from the server's own code, under the model's names, shapes and dtypes."""
        tensors, keys, reference = from_record(arrays), self._keys_of(arrays), self.issuer.reference
        state = self.run.interface.as_pairs({name: tensors[key] for name, key in keys.items()})
        sizes = {name: tensor.numel() for name, tensor in state.items()}
        if len(tensors) != len(reference) or sizes != {name: t.numel() for name, t in reference.items()}:
            raise InputError(
                f"The strategy sends {len(tensors)} arrays that are not the {len(reference)} tensors with "
                "which the run began, in that order."
            )
        return {name: state[name].to(t.dtype).reshape(t.shape) for name, t in reference.items()}

    def holds_model(self, arrays: ArrayRecord) -> bool:
        """Whether the record has just the keys of the run's messages."""
        return arrays.keys() == self.keys

    @property
    def keys(self) -> set[str]:
        """The keys of the model's arrays in messages."""
        return set(self._keys.values())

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


def _add_to_config(content: RecordDict, values: Mapping[str, Any]) -> None:
    """Add values to a copy of the first config record: a strategy's messages share the original."""
    if values:
        key = next(iter(content.config_records), "config")
        content[key] = ConfigRecord({**content.config_records.get(key, {}), **values})
