"""The wrapper for Flower's Message API."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvgM, Result, Strategy
from torch import nn

from fedwitness.evidence.entries import Stage
from fedwitness.models.discovery import discover
from fedwitness.overrides import overridden
from fedwitness.server.exchange import window_for
from fedwitness.tensors import State, size_in_bytes
from fedwitness.wrappers.natures import has_own_code, nature_of
from fedwitness.wrappers.opening import SettingsLike, WrappedRun
from fedwitness.wrappers.summing import TIMEOUT
from fedwitness.wrappers.swap import EXAMPLES, Swap, weight_key
from fedwitness.wrappers.views import GuardedGrid, SwappingGrid
from fedwitness.wrappers.witness import Names, Witness
from fedwitness.wrappers.wrapper import Wrapper

Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]
HOOKS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
EVALUATION_CODE = ("configure_evaluate", "aggregate_evaluate", "evaluate_metrics_aggr_fn")


class WitnessStrategy(Wrapper, Strategy):
    """Wraps a strategy of Flower's Message API, so that every client gets its own marked, recorded copy.

    Call `start` as on the strategy itself. It lets go of the run folder when it ends, as `close()` does.
    Apart from marks, clipping, noise, cut claims and dropped replies, the app sees what it would unwrapped.

    Args:
        strategy: Your strategy. Make the wrapper the outermost one. The strategy's own methods can be called
            on it.
        model: Any module, whole. Messages carry its `state_dict` or a part of it, by name or in order.
        input_shape: For a classifier, in place of `example`: the shape of one input, without the batch axis.
            A real `example` gives a fainter mark.
        run: The run folder. It holds secret keys, so keep it outside the app's folder, which Flower sends to
            every node. Leave it out only where fedwitness runs the app.
        example: A batch that the model accepts: a tensor, a tuple of arguments or a dict of keywords.
        classifier: Whether a row of outputs holds class scores. By default it does for images, or with
            `input_shape`. Triggers need `True`, and the inputs' range.
        settings: A TOML file, its tables as a dict, or what `load_settings` returns. `[watermark]`,
            `[aggregation]`, `[privacy]`, `[model]`, `device` and `[metrics]` apply. The ledger records all
            but the last, and nothing about your clients' data or training.
        names: A dict or function from node id to the name that verdicts use. The default is `node-ID`, or
            `client-N` under `run_apps`.
        window: How many copies may be out at once. The default is 1 GiB's worth, and at least 4.
        resume: Go on in `run`, or start there if it holds no run. Without it, the folder must be new.
            `num_rounds` counts from the run's beginning.
    """

    def __init__(
        self,
        strategy: Strategy,
        model: nn.Module,
        input_shape: Sequence[int] | None = None,
        run: str | Path | None = None,
        *,
        example: Any = None,
        classifier: bool | None = None,
        settings: SettingsLike = None,
        names: Names = None,
        window: int | None = None,
        resume: bool = False,
    ) -> None:
        self.strategy = strategy
        self._own_start = not _inherits(strategy, Strategy.start)
        nature = nature_of(strategy, not self._own_start and weight_key(strategy) in (None, EXAMPLES))
        averages = nature.averages
        found = discover(model, input_shape, example, classifier)
        wrapped = WrappedRun(run, model, found, settings, averages)
        self._witness, self._window = Witness(strategy, nature, wrapped, names, resume), window
        self._hooks = {name: getattr(strategy, name) for name in HOOKS}
        # FedAvg's arithmetic is the engine's, so unless the app has code that sees replies, none are kept.
        shows = self._own_start or not averages or has_own_code(strategy, "train_metrics_aggr_fn")
        self._swap = Swap(
            self._witness, strategy, shows, has_own_code(strategy, "configure_train", "configure_evaluate")
        )
        # A checkpoint can hold its accuracy only if `evaluate_fn` runs before the clients' evaluation.
        # That is done only where no code of the app's would notice the order.
        self._scores_early = not self._own_start and not has_own_code(strategy, *EVALUATION_CODE)
        self._evaluate: Evaluate | None = None
        self._scored: dict[int, MetricRecord | None] = {}
        self._started = False  # the grid swaps the arrays; without `start`, the hooks have to

    def summary(self) -> None:
        self.strategy.summary()

    def start(self, grid: Grid, *arguments: Any, **options: Any) -> Result:
        """The wrapped strategy's own `start`, with the same arguments, on a grid that swaps the arrays."""
        witness, swap = self._witness, self._swap
        evaluate = _argument(self.strategy, "evaluate_fn", arguments, options)
        if evaluate:
            recalling = partial(self._evaluate_once, evaluate)
            arguments = tuple(recalling if each is evaluate else each for each in arguments)
            options = {name: recalling if each is evaluate else each for name, each in options.items()}
        try:
            with witness.hook():
                witness.announce(_argument(self.strategy, "num_rounds", arguments, options))
                witness.summing.timeout = _argument(self.strategy, "timeout", arguments, options) or TIMEOUT
                initial = _argument(self.strategy, "initial_arrays", arguments, options)
                if isinstance(initial, ArrayRecord):
                    witness.share(initial)
                swap.expect(initial)
            window = self._window or (witness.host and witness.host.window)
            window = window or window_for(size_in_bytes(witness.engine.issuer.reference))
            view = SwappingGrid(grid, lambda: witness.in_strategy, swap.outgoing, swap.incoming, window)
            with (
                overridden(self, _started=True, _evaluate=evaluate if self._scores_early else None),
                overridden(witness, kept_open=True),
                overridden(self.strategy, **{name: partial(self._intercept, name) for name in HOOKS}),
                witness.apps_code(is_hook=False),
            ):
                result = self.strategy.start(view, *arguments, **options)
            witness.refuse_if_untrained()
            return result
        finally:
            self.close()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._configure("train", server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        witness = self._witness
        with witness.hook():
            if witness.is_past(server_round):
                # Flower's own loop does nothing with the models of earlier rounds, so they are not read.
                wanted = self._own_start or server_round in (witness.done, witness.last_round)
                state = witness.model_after(server_round) if wanted else None
                metrics = self._replayed("train", server_round)
            elif witness.training_open:
                replies = list(replies) if self._started else self._swap.incoming(replies)
                # The app held the replies as they came.
                if not self._started and witness.engine.training.covered and not witness.engine.secure:
                    witness.relays.hear_updates(witness.engine.training.accepted)
                    witness.relays.record(server_round)
                witness.before_aggregating()
                edited = self._swap.were_edited(replies)
                with witness.apps_code():
                    arrays, metrics = self._hooks["aggregate_train"](server_round, replies)
                state = witness.finish_training(arrays, metrics, partial(self._score, server_round), edited)
            else:
                return None, None
            return self._swap.expect(witness.as_arrays(state)) if state else None, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._configure("evaluate", server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        with self._witness.hook():
            if self._witness.is_past(server_round, "evaluate"):
                return self._replayed("evaluate", server_round)
            replies = list(replies) if self._started else self._swap.incoming(replies)
            metrics: MetricRecord | None = None
            with self._witness.averaging_scores():
                metrics = self._hooks["aggregate_evaluate"](server_round, replies)
            self._witness.finish_evaluation(metrics)
            return metrics

    def _intercept(self, name: str, *arguments: Any, **options: Any) -> Any:
        """The strategy's `start` reaches our hooks. One of its own hooks that calls another does not."""
        hook = self._hooks[name] if self._witness.in_strategy else getattr(self, name)
        return hook(*arguments, **options)

    def _configure(
        self, stage: Stage, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        witness = self._witness
        with witness.hook():
            witness.memory.watch(f"{stage}_config", config)
            own_loop = self._own_start or not self._started
            if (model := witness.begin(number, stage, arrays, self._swap.shows, own_loop)) is None:
                return []
            self._swap.expect(model)
            if stage == "train" and isinstance(self.strategy, FedAvgM):
                self.strategy.current_arrays = model  # it keeps its own last output, which we have clipped
            guarded = (
                grid if self._started else GuardedGrid(grid, lambda: witness.in_strategy, witness.tap(grid))
            )
            with witness.apps_code():
                plain = list(self._hooks[f"configure_{stage}"](number, model, config, guarded))
            return plain if self._started else list(self._swap.outgoing(plain, grid))

    def _replayed(self, stage: Stage, number: int) -> MetricRecord | None:
        """A resumed `start` counts from round 1 again, and is told what each past round gave."""
        # Its loop may read what the skipped hooks had set, and may change that again on the way.
        self._witness.memory.restore(again=number == self._witness.done)
        metrics: MetricRecord | None = self._witness.memory.result(stage, number)
        return metrics

    def _score(self, number: int, state: State) -> MetricRecord | None:
        """The app's central evaluation, ahead of its turn so that the checkpoint can hold the accuracy."""
        if self._evaluate:
            arrays = self._witness.as_arrays(state)
            with self._witness.apps_code():
                self._scored[number] = self._evaluate(number, arrays)
            self._witness.note_central(number, self._scored[number], self._scored[number])
        return self._scored.get(number)

    def _evaluate_once(self, evaluate: Evaluate, number: int, arrays: ArrayRecord) -> MetricRecord | None:
        if number in self._scored:
            return self._scored.pop(number)
        witness, memory = self._witness, self._witness.memory
        # In a replay, Flower's own loop holds the right model only in the last round.
        missed = not memory.has("central", number) and (self._own_start or number == witness.done)
        result: MetricRecord | None = memory.result("central", number)
        if missed or not witness.is_past(number):
            result = evaluate(number, arrays)
            witness.note_central(number, result, result)
        return result


def _inherits(strategy: Strategy, method: Callable[..., Any]) -> bool:
    return getattr(getattr(strategy, method.__name__), "__func__", None) is method


def _argument(strategy: Strategy, name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """The value that `start` gets for that parameter, by the nearest definition of `start` that names it."""
    for start in (vars(kind)["start"] for kind in type(strategy).__mro__ if "start" in vars(kind)):
        after_grid = list(inspect.signature(start).parameters.values())[2:]
        for at, parameter in enumerate(after_grid):
            if parameter.name == name:
                if at < len(arguments) and parameter.kind is not parameter.KEYWORD_ONLY:
                    return arguments[at]
                return options.get(name, None if parameter.default is parameter.empty else parameter.default)
    return options.get(name)
