"""The Message API's messages, with the global model swapped for marked copies and replies swapped back."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from flwr.app import Array, ArrayRecord, Message, MessageType, Metadata, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedwitness.errors import InputError
from fedwitness.flower._internals import make_message
from fedwitness.flower.records import carries_arrays, records_with
from fedwitness.secure.messages import text_in
from fedwitness.server.exchange import arrays_in, metrics_in
from fedwitness.server.secure_round import SecureRound
from fedwitness.wrappers.memory import strategies_in
from fedwitness.wrappers.riders import apart
from fedwitness.wrappers.witness import Witness

EXAMPLES = "num-examples"


class Swap:
    """Swaps the model for marked copies in messages, and screens the replies.

    `shows` says that the app could read the arrays of the replies, `chooses` that it picks the nodes.
    """

    def __init__(self, witness: Witness, strategy: object, shows: bool, chooses: bool) -> None:
        self._witness, self._name = witness, type(strategy).__name__
        self.shows, self._chooses = shows, chooses
        self._known_key = weight_key(strategy)
        self._weight_key = self._known_key or EXAMPLES
        self.shows |= self._weight_key != EXAMPLES  # only the strategy can average with fractional weights
        self._model: dict[str, bytes] = {}
        self._arrays_key = "arrays"
        self._questions: list[Metadata] = []  # messages without arrays, whose replies pass untouched
        self._places: dict[str, dict[str, tuple[str, str]]] = {}  # of each reply's riders in further records
        self._handed: list[list[Any]] = []
        self._tap = witness.tap(None)

    def expect(self, model: ArrayRecord) -> ArrayRecord:
        """Name the global model: every message with arrays must hold it."""
        own = self._witness.riders.split(model)[0] if isinstance(model, ArrayRecord) else ArrayRecord()
        self._model = {key: array.data for key, array in own.items()}
        return model

    def outgoing(self, messages: Iterable[Message], grid: Grid) -> Iterator[Message]:
        """Yield the messages to push, each with its client's marked copy in place of the model."""
        batch = list(messages)
        with self._witness.hook():
            self._witness.engine.programs.follow(grid)
            if self._witness.training_open and self._witness.engine.secure and batch:
                batch = self._admitted(batch, grid)
            self._tap = self._witness.tap(grid)
            keys = [self._key_of_model(each.content) if carries_arrays(each) else None for each in batch]
            self._tap.outgoing(batch, self._chooses or None in keys)
            models = [(each.content, key) for each, key in zip(batch, keys, strict=True) if key is not None]
            if models:
                self._witness.riders.leaving(_in_one(*each, but=self._model) for each in models)
        for message, key in zip(batch, keys, strict=True):
            with self._witness.hook():
                swapped = self._marked(message, key, grid)
            yield swapped

    def _admitted(self, batch: list[Message], grid: Grid) -> list[Message]:
        """The messages to nodes that mask their updates."""
        witness, sent = self._witness, [message.metadata for message in batch]
        names = [witness.name_of(each.dst_node_id, grid) for each in sent]
        nodes = {name: (each.dst_node_id, each.message_type) for name, each in zip(names, sent, strict=True)}
        admitted = witness.summing.admit(witness.engine, grid, nodes)
        return [message for name, message in zip(names, batch, strict=True) if name in admitted]

    def _marked(self, message: Message, key: str | None, grid: Grid) -> Message:
        witness, engine = self._witness, self._witness.engine
        if key is None:
            self._questions.append(message.metadata)
            return message
        arrays = message.content.array_records[key]
        client = witness.name_of(message.metadata.dst_node_id, grid)
        if not witness.training_open and not witness.evaluation_open:
            if message.metadata.message_type.partition(".")[0] == MessageType.TRAIN:
                raise InputError(
                    f"{self._name} has clients train without a call of self.configure_train. Their marks "
                    "would settle in the global model, so it cannot be wrapped."
                )
            witness.begin_aside(client, apart(arrays, {*self._model})[0])
        self._arrays_key = key
        sent = engine.send(client, message, key)
        if len(arrays) > len(self._model):  # riders share the record
            sent.content[key] = ArrayRecord({**arrays, **sent.content.array_records[key]})
        return sent

    def _key_of_model(self, content: RecordDict) -> str:
        for key, arrays in records_with(content, self._model).items():
            if self._model and all(arrays[k].data == data for k, data in self._model.items()):
                return key
        raise self._witness.unmarked("arrays")

    def incoming(self, replies: Iterable[Message]) -> list[Message]:
        """The replies as the app is to see them. Strays, and second replies to one copy, are left out."""
        engine, shown, accepted = self._witness.engine, [], {}
        with self._witness.hook():
            if self._witness.training_open and engine.secure:
                return self._summed(engine.secure, replies)
            for reply in replies:
                if client := engine.receive(reply):
                    if client not in engine.round.dropped:
                        with engine.screening(client):
                            accepted[client] = self._accepted(client, reply)
                    failure = reply if reply.has_error() else None
                    shown.append(
                        accepted[client][0] if client in accepted else failure or engine.refusal(client)
                    )
                    self._tap.incoming(client, shown[-1])
                elif asked := self._question_of(reply):
                    shown.append(reply)
                    self._tap.incoming(self._tap.name_of(asked.dst_node_id), reply)
            claims = {client: self._weight_in(reply) for client, (reply, _) in accepted.items()}
            for client, (arrays, weight) in self._witness.as_shown(claims).items():
                reply, key = accepted[client]
                if arrays is not None:
                    for name, (record, inner) in self._places.pop(client).items():
                        if name in arrays:
                            reply.content.array_records[record][inner] = arrays.pop(name)
                    reply.content[key] = arrays
                for name, metrics in reply.content.metric_records.items():
                    if weight is not claims[client] and self._weight_key in metrics:
                        reply.content[name] = MetricRecord({**metrics, self._weight_key: weight})
                if self._witness.training_open:
                    self._handed.append(self._parts(reply))
        return shown

    def _summed(self, round: SecureRound, replies: Iterable[Message]) -> list[Message]:
        """Take the replies' offers, get the sums, and give each summed client's reply as the mean of all."""
        engine, given = self._witness.engine, dict[str, Message]()
        for reply in replies:
            if client := engine.receive(reply):
                given[client] = reply
                if client not in round.dropped:
                    with engine.screening(client):
                        round.offer(client, text_in(reply.content))
        weights = self._witness.sum_up()
        shown = {c: r if r.has_error() else engine.refusal(c) for c, r in given.items() if c not in weights}
        for client, failure in shown.items():
            self._tap.incoming(client, failure)
        for client, (arrays, weight) in self._witness.as_shown(weights).items():
            metrics = {name: MetricRecord({**each}) for name, each in round.means.items()}
            metrics.setdefault(next(iter(metrics), "metrics"), MetricRecord())[EXAMPLES] = weight
            content = RecordDict({self._arrays_key: arrays or ArrayRecord(), **metrics})
            shown[client] = make_message(given[client].metadata, content)
            self._handed.append(self._parts(shown[client]))
        return list(shown.values())

    def were_edited(self, replies: list[Message]) -> bool:
        """Whether the app aggregates other updates or weights than those that it was handed."""
        handed, self._handed = self._handed, []
        given = [self._parts(reply) for reply in replies if reply.has_content()]
        return sorted([*map(id, parts)] for parts in given) != sorted([*map(id, parts)] for parts in handed)

    def _accepted(self, client: str, reply: Message) -> tuple[Message, str]:
        """The reply without the model's arrays, and the key that they had. Raises BadReply."""
        witness, content, weight = self._witness, reply.content, self._weight_in(reply)
        is_count = self._weight_key == EXAMPLES if weight is not None else self._known_key is not None
        if not witness.training_open:
            records = [*content.metric_records.values()][::-1]  # the first to have a name counts
            metrics = {
                name: value for each in records for name, value in each.items() if name != self._weight_key
            }
            is_count &= witness.evaluation_open
            witness.accept_evaluation(client, weight, metrics, is_count)
            return make_message(reply.metadata, RecordDict({**content})), ""
        if not self.shows:  # FedAvg can use no other form
            arrays_in(content), metrics_in(content)
        arrays = content.array_records
        models = records_with(content, witness.engine.keys) or arrays
        key = self._arrays_key if self._arrays_key in arrays else next(iter(models), "")
        # Where no riders leave, further records are the app's own business.
        self._places[client] = places = _further(content, key) if witness.riders.sent else {}
        given = ArrayRecord(_in_one(content, key)) if places else arrays[key] if key else arrays_in(content)
        witness.accept_update(client, given, weight, is_count)
        emptied = {record: ArrayRecord() for record in (key, *(record for record, _ in places.values()))}
        return make_message(reply.metadata, RecordDict({**content, **emptied})), key

    def _question_of(self, reply: Message) -> Metadata | None:
        """The question that this is the first reply to, if any."""
        answered = reply.metadata.reply_to_message_id
        at = next((at for at, sent in enumerate(self._questions) if sent.message_id == answered), None)
        return self._questions.pop(at) if answered and at is not None else None

    def _weight_in(self, reply: Message) -> Any:
        records = reply.content.metric_records.values()
        return next((each[self._weight_key] for each in records if self._weight_key in each), None)

    def _parts(self, reply: Message) -> list[Any]:
        models = records_with(reply.content, self._witness.engine.keys).values()
        return [self._weight_in(reply), *next(iter(models), ArrayRecord()).values()]


def weight_key(strategy: object) -> str | None:
    """The metric by which the strategy, or one inside it, weighs replies."""
    keys = (getattr(each, "weighted_by_key", None) for _, each in strategies_in(strategy))
    return next(filter(None, keys), None)


def _further(content: RecordDict, models: str) -> dict[str, tuple[str, str]]:
    """A name for each array outside the record `models`, with its record and its key there."""
    records = ((record, arrays) for record, arrays in content.array_records.items() if record != models)
    return {f"{record}\0{key}": (record, key) for record, arrays in records for key in arrays}


def _in_one(content: RecordDict, models: str, but: Container[str] = ()) -> dict[str, Array]:
    """The arrays of the record `models` but for some keys, and those of all further records."""
    records = content.array_records
    further = {name: records[record][key] for name, (record, key) in _further(content, models).items()}
    return {key: array for key, array in records[models].items() if key not in but} | further
