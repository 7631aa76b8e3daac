"""What both wrappers do around someone else's strategy, whichever API it speaks."""

import json
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from flwr.app import ArrayRecord

from fedwitness.defences.recorded_rules import bounds_of
from fedwitness.errors import FedwitnessError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.entries import Checkpoint, Drop, Stage
from fedwitness.evidence.evaluations import EXAMPLES, numbers_in
from fedwitness.files import write_atomically
from fedwitness.flower.records import from_record
from fedwitness.overrides import overridden
from fedwitness.server.budget import is_exhausted
from fedwitness.server.engine import Engine
from fedwitness.server.rehearsal import rehearse
from fedwitness.server.screening import BadReply, screen_examples
from fedwitness.tensors import State, digest
from fedwitness.wrappers.memory import Memory, strategies_in
from fedwitness.wrappers.natures import Nature
from fedwitness.wrappers.opening import WrappedRun
from fedwitness.wrappers.relays import Relays, Tap
from fedwitness.wrappers.rider_replies import RiderReplies
from fedwitness.wrappers.riders import Riders, apart
from fedwitness.wrappers.showing import Showing
from fedwitness.wrappers.summing import NOT_A_MEAN, OURS, SECAGG, Summing

NO_RIDERS = (
    "{} sends arrays beside the global model. A robust rule, a privacy guarantee or a secure sum covers the "
    "model alone, and a client could go round it through those. Leave out the arrays, or the rule."
)

Names = Mapping[int, str] | Callable[[int], str] | None

logger = logging.getLogger(__name__)


class Witness:
    """Runs a wrapped strategy's stages on the engine, and keeps its state for a resume."""

    def __init__(self, strategy: object, nature: Nature, run: WrappedRun, names: Names, resume: bool) -> None:
        self._run, self.host = run, run.host
        resume = resume or bool(self.host and self.host.resume)
        self._strategy, self._nature, self._names, self._resume = strategy, nature, names, resume
        self._averages = nature.averages
        if run.aggregation.secure and not nature.sums:
            raise InputError(NOT_A_MEAN.format(type(strategy).__name__))
        self.summing = Summing(self.host)
        self._took_the_mean = False  # in the last round
        self.last_round = self._run.rounds
        self.memory = Memory(strategy)
        self.in_strategy = False  # one of the strategy's hooks is running
        self.training_open = False  # a training round has begun, and has not been aggregated
        self.evaluation_open = False
        self.kept_open = False  # the caller closes the run, whatever a hook raises
        self._rider_replies: RiderReplies | None = None  # of the open round
        self._own_error: BaseException | None = None
        self._open(resume)

    def _open(self, resume: bool) -> None:
        self.engine, self._closed = Engine(self._run.open(resume), not self._run.bounded), False
        self.relays = Relays(self.engine.issuer)
        nature = self._nature
        is_guarded = nature.private or nature.robust_rule or not self._run.takes_plain_mean
        is_guarded = is_guarded or self._run.aggregation.secure or not self._run.bounded
        refusal = NO_RIDERS.format(type(self._strategy).__name__) if is_guarded else None
        self.riders = Riders(self.engine, self.relays, refusal)
        self.memory.watch("riders", self.riders.held)
        self.done = self.engine.run.latest.round if self._resume else 0  # rounds that are only replayed
        self.exhausted = self.training_open = self.evaluation_open = False
        with self.hook(watch=False):
            if self.host:
                self.host.welcome(self)
            if checkpoint := self._checkpoint_of(self.done):
                self.memory.load(self.engine.run, checkpoint.digest)

    def close(self) -> None:
        self.engine.run.close()
        self._closed = True

    def share(self, arrays: ArrayRecord) -> None:
        """Start the run afresh if the app's first arrays are another part of the model than was assumed."""
        run = self.engine.run
        if self.engine.holds_model(arrays):
            return
        if run.copies or run.latest.round:  # the rounds that a resume replays must give the app's keys too
            return self.engine.take_keys(self.riders.split(arrays)[0])
        if (names := self._run.names_of(from_record(arrays))) != run.start.tensors:
            self.close()
            self._run.discard_if_unused()
            with self._run.sharing(names):
                self._open(resume=False)

    def expect_secagg(self) -> None:
        """Go on with an app that runs Flower's SecAgg+, in a run that promises no theorem, or refuse it."""
        run, aggregation = self.engine.run, self._run.aggregation
        if not self._run.bounded:
            return
        if aggregation.secure:
            raise InputError(f"The app runs Flower's SecAgg+ as well as aggregation.secure. {OURS}")
        if not self._run.takes_plain_mean or aggregation.sizes or aggregation.weights == "equal":
            raise InputError(
                "Flower's SecAgg+ gives the server only a mean, by the clients' own weights. Leave out "
                "[privacy], and the rule, weights and sizes of [aggregation]."
            )
        if bounds_of(run).covers and (run.copies or run.latest.round):
            raise InputError(f"{run.folder} was started without Flower's SecAgg+. Start a new run.")
        logger.warning("%s", SECAGG)
        self._run.bounded = False
        self.close()
        self._open(resume=not self._run.discard_if_unused())

    def sum_up(self) -> dict[str, int]:
        """Get the secure sums of the open round, and give the weight of each client that is in them."""
        return self.summing.sum_up(self.engine, self.relays, self.before_aggregating)

    def announce(self, rounds: int | None) -> None:
        """Tell `status` how many rounds the app means to run. The ledger makes no such promise."""
        self.last_round = rounds
        if self.host:
            self.host.announced = rounds
        content = json.dumps({"rounds": rounds, "running": False})
        write_atomically(self.engine.run.folder / paths.ACTIVITY, content.encode())

    @contextmanager
    def hook(self, watch: bool = True) -> Iterator[None]:
        """Guard a call from the app. A failure lets go of the run folder, so that it can be resumed."""
        try:
            if self._closed:
                self._open(resume=True)
            for path, each in strategies_in(self._strategy) if watch else ():
                self.memory.watch(path, vars(each))
            yield
        except BaseException as error:
            self._own_error = error if self.kept_open else None
            if not self.kept_open:
                self.close()
            raise

    @contextmanager
    def apps_code(self, is_hook: bool = True) -> Iterator[None]:
        """Guard the strategy's own code. Its exceptions keep their type, and say whose they are."""
        try:
            with overridden(self, in_strategy=is_hook):
                yield
        except Exception as error:
            if not isinstance(error, FedwitnessError) and error is not self._own_error:
                note = (
                    f"This came from the wrapped strategy, {type(self._strategy).__name__}, or from a "
                    f"function that it calls. {self.engine.run.folder} is whole up to round "
                    f"{self.engine.run.latest.round}: wrap with resume=True to go on from there."
                )
                if note not in getattr(error, "__notes__", ()):
                    error.add_note(note)
                    logger.error("%s: %s. %s", type(error).__name__, error, note)  # Flower prints no notes
            raise

    def unmarked(self, what: str) -> InputError:
        """Give the error for a strategy that sends other weights than the model, as `what`."""
        return InputError(
            f"{type(self._strategy).__name__} sends {what} other than the global model. They would leave "
            "unmarked, so it cannot be wrapped."
        )

    def name_of(self, node: int, grid: object) -> str:
        """Give the name that verdicts use for a node."""
        if self.host and (name := self.host.name_of(node)):
            return name
        if callable(self._names):
            return self._names(node)
        names = self._names or getattr(grid, "names", {})  # our simulated grids name their nodes
        return names.get(node, f"node-{node}")

    def tap(self, grid: object) -> Tap:
        """Counts the questions that the strategy's hooks put to nodes by themselves, and the answers."""
        return Tap(lambda: self.relays, lambda: self.engine.round.number, partial(self.name_of, grid=grid))

    def is_past(self, number: int, stage: Stage = "train") -> bool:
        """Whether a resumed run has this stage behind it."""
        return number < self.done or (number == self.done > 0 and (stage == "train" or self.memory.evaluated))

    def model_after(self, number: int) -> State | None:
        """Give the model that the round ended with, unless it has none or that was pruned."""
        checkpoint, run = self._checkpoint_of(number), self.engine.run
        return run.weights(checkpoint.model) if checkpoint and not run.is_pruned(checkpoint.model) else None

    def _checkpoint_of(self, number: int) -> Checkpoint | None:
        finished = (each for each in reversed(self.engine.run.checkpoints) if each.finishes_round)
        return next((each for each in finished if each.round == number), None)

    def begin(
        self, number: int, stage: Stage, arrays: ArrayRecord, shows: bool = True, own_loop: bool = False
    ) -> ArrayRecord | None:
        """Begin a stage, and return the global model to give the strategy. None if it is not to run.

        `shows` says that the app could read the arrays of the replies, so they have to be kept. `own_loop`
        says that it is the app's code which calls the hooks.
        """
        self.share(arrays)
        engine, run = self.engine, self.engine.run
        if self.is_past(number, stage):
            return None
        self.memory.restore()
        arrays = self.riders.hold(arrays)
        if self.training_open and digest(engine.as_state(arrays)) != run.latest.digest:
            raise InputError(
                f"{type(self._strategy).__name__} changed the model without a call of self.aggregate_train, "
                "so the round would escape the ledger, the clipping and the noise."
            )
        engine.round.drop_unanswered()
        self.training_open, self.evaluation_open = False, stage == "evaluate"
        if stage == "train":
            self.exhausted = self.exhausted or is_exhausted(run)
            if self.exhausted:
                return None
            if self.host:
                self.host.before_training(number)
                if (rounds := self.host.rounds) and rounds != self.last_round:
                    self.announce(rounds)
        self._adopt(arrays)
        if stage == "train":
            self._begin_training(number, shows, own_loop)
        else:
            engine.begin(number, stage)
        return self.as_arrays(engine.issuer.reference)

    def as_arrays(self, state: State) -> ArrayRecord:
        """Give a model as the app's global arrays, with their riders."""
        return self.riders.joined(self.engine.as_arrays(state))

    def begin_aside(self, client: str, arrays: ArrayRecord) -> None:
        """Make room for a copy that the app sends between stages. It is recorded as an evaluation's."""
        engine = self.engine
        if engine.round.stage == "train" or client in engine.round.costs.clients:
            engine.round.drop_unanswered()
            engine.begin(engine.run.latest.round, "evaluate")
        if not engine.round.costs.clients and not self.done:
            self._adopt(arrays)

    def _adopt(self, arrays: ArrayRecord) -> None:
        self.engine.adopt(arrays)
        with torch.random.fork_rng(devices=[]):  # a seeded app must draw the same numbers as unwrapped
            rehearse(self.engine.issuer)

    def _begin_training(self, number: int, shows: bool, own_loop: bool) -> None:
        # Under any other rule the app cannot change the result, since it is stopped if it tries.
        trusted = self._took_the_mean and self.engine.run.latest.rule != "external"
        trusted |= not self._run.takes_plain_mean
        may_differ = own_loop or not self._nature.takes_weights
        self._showing = Showing(
            self.engine,
            self.relays,
            self._nature,
            number,
            shows=shows,
            trusted=trusted,
            may_differ=may_differ,
            has_riders=self.riders.travel,
        )
        self._is_mean, self.training_open = self._averages, True
        self._shows, self._rider_replies = shows, None

    def accept_update(self, client: str, arrays: ArrayRecord, weight: object, is_count: bool = True) -> None:
        """Add an update or raise BadReply. Unless `is_count`, the weight may be a fraction, or None."""
        if self.riders.sent or not self._nature.takes_weights:
            arrays, riders = apart(arrays, self.engine.keys)
            self._replied_riders().take(client, riders)
        if is_count or (self._averages and not self._run.takes_plain_mean):
            return self.engine.accept(client, arrays, weight)
        is_fraction = isinstance(weight, float) and 0 < weight < math.inf and not weight.is_integer()
        counted = weight is not None and not is_fraction
        count = math.ceil(weight) if isinstance(weight, float) and is_fraction else weight
        self.engine.accept(client, arrays, 1 if weight is None else count, counted)
        self._is_mean &= counted

    def _replied_riders(self) -> RiderReplies:
        if self._rider_replies is None:
            pools = self._nature.on_aggregate or not self._shows
            sent = from_record(self.riders.held["arrays"]) if pools else self.riders.sent
            self._rider_replies = RiderReplies(self.engine, self.relays, sent, self.riders.totals, pools)
        return self._rider_replies

    def accept_evaluation(
        self, client: str, examples: object, metrics: Mapping[str, object], is_count: bool = True
    ) -> None:
        """Count the client as having answered, or raise BadReply. Only its loss must be finite."""
        if is_count and examples != 0:  # a client may have nothing to evaluate on
            screen_examples(examples, self.engine.run.settings.aggregation.max_examples)
        if isinstance(loss := metrics.get("loss"), float) and not math.isfinite(loss):
            raise BadReply("the loss is NaN or infinite")
        self.engine.round.settle(client)
        count = math.ceil(examples) if isinstance(examples, int | float) and _is_positive(examples) else 0
        self.engine.round.scores[client] = numbers_in(metrics) | {EXAMPLES: count}

    def before_aggregating(self) -> None:
        if self.host and self.training_open:
            self.host.before_aggregating(self.engine.training)

    def as_shown(self, claims: Mapping[str, Any]) -> dict[str, tuple[ArrayRecord | None, Any]]:
        """For each accepted reply, the arrays and the weight that the strategy is to see in it.

        `Showing` chooses the arrays of a training round. None leaves a reply's own.
        """
        round = self.engine.round
        arrays = self._shown_arrays(claims) if self.training_open else {}
        self.relays.record(round.number)
        if self.training_open and not self._averages:
            return {
                client: (arrays[client], self._showing.weight(client) or n) for client, n in claims.items()
            }
        counts = {client: math.ceil(n) for client, n in claims.items() if _is_positive(n)}
        cut = {client: n for client, n in round.metric_weights(counts).items() if n != counts[client]}
        return {client: (arrays.get(client), cut.get(client, n)) for client, n in claims.items()}

    def _shown_arrays(self, clients: Collection[str]) -> dict[str, ArrayRecord]:
        riders = self._rider_replies.shown(clients) if self._rider_replies else {}
        arrays = self._showing.arrays(clients)
        for client, each in riders.items() if self._shows else ():
            arrays[client].update(each)
        if riders and not self._shows:  # FedAvg's arithmetic is the engine's
            self.riders.vouch_for(next(iter(riders.values())))
        return arrays

    def finish_training(
        self, arrays: ArrayRecord | None, metrics: Any, score: Callable[[State], Any], edited: bool = False
    ) -> State | None:
        """Commit the round, given what the strategy returned. None if the model stays as it was.

        `score` gives the app's metrics for a model. `edited` says that the app changed the replies.
        """
        engine, round = self.engine, self.engine.training
        self.training_open = False
        self.memory.note("train", round.number, metrics)
        round.refuse_if_all_misfit()
        is_its_own = edited or round.piecemeal or not self._is_mean
        if is_its_own and not self._run.takes_plain_mean:
            raise InputError(
                f"{type(self._strategy).__name__} changes the replies before it aggregates them, which "
                "aggregation.rule and [privacy] cannot follow. Leave those out."
            )
        # Under [privacy] a round ends in the same way whoever fails, or that would tell of them.
        if arrays is None and not engine.run.settings.privacy:
            round.drop_unanswered()
            self._refuse_if_last(round.number)
            return None
        if arrays is not None and self._shows:
            arrays = self.riders.hold(arrays)
            if self._nature.on_aggregate:
                self.riders.vouch_for(self.riders.held["arrays"])
        if arrays is not None:
            self._showing.conclude(partial(engine.as_state, arrays), is_its_own)
            self._took_the_mean = self._showing.took_the_mean or not is_its_own

        def score_and_save(state: State) -> float | None:
            accuracy = (score(state) or {}).get("accuracy")
            self.memory.save(engine.run, round.number, digest(state))  # first, so no round is without it
            return accuracy if isinstance(accuracy, float) and 0 <= accuracy <= 1 else None

        state = round.finish(score_and_save, last=round.number == self.last_round)
        engine.issuer.tracker.log("train", metrics, round.number)
        if self.host and state:
            self.host.on_round(engine.run.latest)
        self.memory.tidy(engine.run)
        self._refuse_if_last(round.number)
        return state

    def _refuse_if_last(self, number: int) -> None:
        if number == self.last_round:
            self.refuse_if_untrained()

    def refuse_if_untrained(self) -> None:
        """Raises InputError if clients were asked to train, and no update has ever reached the model."""
        run = self.engine.run
        if any(each.contributions for each in run.checkpoints) or not run.copies.where(stage="train"):
            return
        drop = next((each for each in reversed(run.of_kind(Drop)) if each.stage == "train"), None)
        why = (
            f"In round {drop.round}, {drop.client}: {drop.reason}" if drop else "The strategy gave no model."
        )
        raise InputError(f"No round gave a usable update, so the model is untrained. {why}")

    @contextmanager
    def averaging_scores(self) -> Iterator[None]:
        """Guard the strategy's mean of an evaluation, which has none if no client had an example."""
        with self.apps_code():
            try:
                yield
            except ZeroDivisionError:
                if {scores[EXAMPLES] for scores in self.engine.round.scores.values()} != {0}:
                    raise

    def note_central(self, number: int, result: Any, metrics: Mapping[str, object] | None) -> None:
        """Keep the `result` of the app's own evaluation at the server, and log its `metrics`."""
        self.memory.note("central", number, result)
        self.engine.issuer.tracker.log("central", metrics, number)

    def finish_evaluation(self, metrics: Any) -> None:
        """End an evaluation, and keep the strategy's `metrics` for a resume."""
        run, round = self.engine.run, self.engine.round
        self.engine.finish_evaluation(aloud=self.host is not None)
        self.evaluation_open = False
        self.memory.note("evaluate", round.number, metrics)
        loss, named = metrics if isinstance(metrics, tuple) else (None, metrics)  # the classic API's pair
        self.engine.issuer.tracker.log("evaluate", {"loss": loss, **(named or {})}, round.number)
        checkpoint = self._checkpoint_of(round.number)
        if checkpoint and round.costs.clients and round.number == run.latest.round:
            self.memory.save(run, round.number, checkpoint.digest, evaluated=True)


def _is_positive(weight: object) -> bool:
    return isinstance(weight, int | float) and 0 < weight < math.inf
