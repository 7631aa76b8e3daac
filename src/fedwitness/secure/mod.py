"""A site's side of a secure round, as a Flower mod."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MessageType, MetricRecord, RecordDict
from pydantic import ValidationError

from fedwitness.errors import InputError
from fedwitness.flower._internals import ErrorCode, make_message
from fedwitness.flower.records import OUR_RECORD, RECEIPTS, carries_arrays, from_record, to_record
from fedwitness.secure import terms
from fedwitness.secure.messages import (
    KEY,
    STEP,
    SUMS,
    Greet,
    Mask,
    Offer,
    Refusal,
    Revealed,
    Share,
    Shared,
    Sum,
    Train,
    Unmask,
    Wire,
    text_in,
)
from fedwitness.secure.protocol import OUT_OF_TURN, Party
from fedwitness.settings.aggregation import FEWEST_SITES, MOST_DEMANDED

# What a site keeps from its training to the end of the round, as records of its state.
KEPT = SECRETS, VOTES, UPDATE, METRICS = [f"{KEY}.{n}" for n in ("secrets", "votes", "update", "metrics")]
PLAIN_RECORDS = (OUR_RECORD, RECEIPTS, "site")  # a provisioned site's receipts, which say nothing of its data
# The count of examples in a reply of either API, and the other records of a classic one.
COUNT, CLASSIC_COUNT = "num-examples", "num_examples"
CLASSIC_METRICS, CLASSIC_STATUS = "fitres.metrics", "fitres.status"
INSISTS = "this site sends updates only in secure sums, and the server must set aggregation.secure = true"

Answer = Callable[[Message], Message]

logger = logging.getLogger(__name__)
# While a mod that masks the reply runs the app: its `min_sites`, and those of any mod further in.
_demands: ContextVar[list[int] | None] = ContextVar("demands", default=None)


class _Secrets(Wire):
    parties: dict[Sum, Party]
    min_sites: int


@dataclass(frozen=True)
class SecureMod:
    """Makes a `ClientApp` of either API send its updates only as terms of secure sums.

    Put it first in `mods`, where Flower's own SuperNodes run the app. Simulations and `fedwitness client`
    need none. A server that follows the protocol then learns nothing of an update but through sums.

    Args:
        min_sites: The fewest sites, this one included, in any sum that it takes part in.
        insist: Refuse to train, or to send any array, in the clear.
    """

    min_sites: int = FEWEST_SITES
    insist: bool = True

    def __post_init__(self) -> None:
        if not 2 <= self.min_sites <= MOST_DEMANDED:
            raise InputError(f"A site can demand sums of 2 to {MOST_DEMANDED} sites, not {self.min_sites}.")

    def __call__(
        self, message: Message, context: Context, call_next: Callable[[Message, Context], Message]
    ) -> Message:
        return self.answer(message, lambda: context.state, lambda plain: call_next(plain, context))

    def answer(self, message: Message, state: Callable[[], RecordDict], app: Answer) -> Message:
        """Answer a message. `state` gives the records that last until the next, and `app` trains."""
        try:
            if (demands := _demands.get()) is not None:
                demands.append(self.min_sites)
                return app(message)
            if (text := text_in(message.content)) is None:
                return self._in_the_clear(message, app)
            try:
                step = STEP.validate_json(text)
            except ValidationError as error:
                raise Refusal("the secure sum is not of this version of fedwitness") from error
            if isinstance(step, Greet):
                return Message(step.as_content(), reply_to=message)
            # Only a step that succeeds puts them back, so no secret serves twice.
            kept = {name: state().pop(name) for name in KEPT if name in state()}
            if isinstance(step, Train):
                return self._train(step, message, state, app)
            return Message(_take(step, RecordDict(kept), state()), reply_to=message)
        except Refusal as reason:
            logger.warning("Refused the server's message: %s.", reason)
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(reason)), reply_to=message)

    def _in_the_clear(self, message: Message, app: Answer) -> Message:
        if self.insist and message.metadata.message_type.partition(".")[0] == MessageType.TRAIN:
            raise Refusal(INSISTS)
        reply = app(message)
        if self.insist and carries_arrays(reply):
            raise Refusal("this site sends no arrays in the clear")
        return reply

    def _train(self, step: Train, message: Message, state: Callable[[], RecordDict], app: Answer) -> Message:
        """Run the app and keep its update. Of the app's reply, only its count of examples may leave."""
        sent = ArrayRecord(dict(_model_in(message.content)))  # an app may empty the record that it gets
        content = RecordDict({**message.content})
        for name, config in message.content.config_records.items():
            content[name] = ConfigRecord({each: value for each, value in config.items() if each != KEY})
        demands = [self.min_sites]
        token = _demands.set(demands)
        try:
            reply = app(make_message(message.metadata, content))
        finally:
            _demands.reset(token)
        if reply.has_error():
            return reply
        given, is_classic = reply.content, CLASSIC_STATUS in reply.content
        if is_classic and given.config_records[CLASSIC_STATUS]["code"]:
            raise Refusal("the client reported a failure")
        arrays = _model_in(given)
        if is_classic and len(arrays) != len(sent):
            raise Refusal(f"the reply holds {len(arrays)} tensors, not {len(sent)}")
        update, votes = terms.update_of(from_record(sent), from_record(arrays), step)
        count, metrics = _reported(given, is_classic)
        parties = {each: Party.fresh() for each in SUMS}
        for name, blocks in ((VOTES, votes), (UPDATE, update), (METRICS, terms.metrics_of(metrics))):
            state()[name] = to_record(blocks)
        state()[SECRETS] = _record_of(_Secrets(parties=parties, min_sites=max(demands)))
        keys = {name: party.public for name, party in parties.items()}
        offer = Offer(keys=keys, min_sites=max(demands), examples=count if step.wants_count else None)
        return Message(_with_offer(given, offer, is_classic), reply_to=message)


def _take(step: Share | Mask | Unmask, kept: RecordDict, state: RecordDict) -> RecordDict:
    """Take a step after the training, and put what the next one needs into the `state`."""
    if SECRETS not in kept:
        raise Refusal(f"{OUT_OF_TURN}, or has restarted since it trained")
    secrets = _Secrets.model_validate_json(str(kept.config_records[SECRETS][KEY]))
    if isinstance(step, Share):
        sealed = {name: secrets.parties[name].share(step.rolls[name], secrets.min_sites) for name in SUMS}
        content = Shared(sealed=sealed).as_content()
    elif isinstance(step, Unmask):
        content = Revealed(shares=secrets.parties[step.sum].reveal(step.summed)).as_content()
        if step.sum == "updates":
            return content
    else:
        if UPDATE not in kept:
            raise Refusal(OUT_OF_TURN)
        if step.sum == "lengths":
            term = {name: vote.numpy() for name, vote in from_record(kept.array_records[VOTES]).items()}
        else:
            metrics = terms.metric_words(from_record(kept.array_records[METRICS]), step.share)
            term = terms.words_of(from_record(kept.array_records[UPDATE]), step) | metrics
            del kept[UPDATE], kept[METRICS]
        secrets.parties[step.sum].mask(step.sealed, term)
        content = RecordDict({KEY: to_record({name: torch.from_numpy(each) for name, each in term.items()})})
    state.update({**kept, SECRETS: _record_of(secrets)})
    return content


def _record_of(value: Wire) -> ConfigRecord:
    return value.as_content().config_records[KEY]


def _model_in(content: RecordDict) -> ArrayRecord:
    records = list(filter(None, content.array_records.values()))
    if len(records) != 1:
        raise Refusal(f"secure sums carry one record of arrays, the model, and not {len(records)}")
    return records[0]


def _reported(reply: RecordDict, is_classic: bool) -> tuple[float | None, dict[str, dict[str, object]]]:
    """The count of examples that the app claims, and its other metrics by record."""
    records: dict[str, dict[str, object]] = {name: {**each} for name, each in reply.metric_records.items()}
    counts = [each.pop(CLASSIC_COUNT if is_classic else COUNT, None) for each in records.values()]
    if is_classic:
        records[CLASSIC_METRICS] = {**reply.config_records[CLASSIC_METRICS]}
    return next((count for count in counts if isinstance(count, int | float)), None), records


def _with_offer(reply: RecordDict, offer: Offer, is_classic: bool) -> RecordDict:
    """The `offer` in place of the reply. Flower must be able to read a classic one as a result."""
    content = RecordDict({name: each for name, each in reply.config_records.items() if name in PLAIN_RECORDS})
    content[CLASSIC_METRICS if is_classic else KEY] = _record_of(offer)
    if is_classic:
        content[CLASSIC_STATUS] = ConfigRecord({"code": 0, "message": ""})
        content["fitres.parameters"] = ArrayRecord()
        content["fitres.num_examples"] = MetricRecord({CLASSIC_COUNT: 0})
    return content
