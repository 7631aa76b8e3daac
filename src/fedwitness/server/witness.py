"""The core that both of Flower's APIs wrap someone else's strategy around."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedwitness.errors import InputError
from fedwitness.models.evaluation import evaluating
from fedwitness.models.rebuilding import settings_that_rebuild
from fedwitness.server.opening import open_run
from fedwitness.server.rounds import Round
from fedwitness.server.rules.base import Rule, Update
from fedwitness.server.rules.delegated import Delegated
from fedwitness.server.rules.table import rule_for
from fedwitness.server.screening import BadReply, screen_examples
from fedwitness.settings import Settings, load_settings, parse_settings
from fedwitness.tensors import State, digest

SettingsLike = Settings | Mapping[str, Any] | str | Path | None
Names = Mapping[int, str] | Callable[[int], str] | None

logger = logging.getLogger(__name__)


class Witness:
    def __init__(
        self,
        model: nn.Module,
        input_shape: Sequence[int],
        run: str | Path,
        settings: SettingsLike,
        names: Names,
        averages: bool,
    ) -> None:
        """`averages` says that the strategy aggregates as FedAvg does, so our own rules can stand in."""
        if isinstance(settings, str | Path):
            settings = load_settings(settings)
        elif not isinstance(settings, Settings):
            settings = parse_settings(settings or {})
        if settings.attack or settings.clients.groups > 1:
            raise InputError("[attack] and clients.groups are for `fedwitness simulate`, not for a wrapper.")
        if not averages and settings.aggregation.rule != "fedavg":
            raise InputError(
                f'aggregation.rule is "{settings.aggregation.rule}", but the wrapped strategy aggregates in '
                "its own way. Wrap FedAvg, or leave the rule out."
            )
        # The clients train as they please, so the ledger must not suggest that we know their data.
        changes: dict[str, Any] = {"data": None}
        shape = tuple(input_shape)
        classes = _classes(model, shape)
        if not (settings.model.name or settings.model.factory):
            if found := settings_that_rebuild(model, shape):
                changes["model"] = settings.model.model_copy(
                    update={"factory": found.factory, "folder": found.folder}
                )
            else:
                logger.warning(
                    "The run cannot rebuild this model by itself. Set model.factory, or give "
                    "`fedwitness trace` and `fedwitness release` the option --model."
                )
        self._last_round = settings.rounds if "rounds" in settings.model_fields_set else None
        self.settings = settings.model_copy(update=changes)
        self.issuer = open_run(Path(run), self.settings, model, shape, classes, built_from_settings=False)
        self._names, self._averages = names, averages

    def rule(self, strategy: object, aggregate: Callable[[list[tuple[Update, State]]], State | None]) -> Rule:
        if self._averages:
            return rule_for(self.issuer)
        return Delegated(f"flower:{type(strategy).__name__}", self.issuer.reference, aggregate)

    def accept_evaluation(
        self, round: Round, client: str, examples: object, metrics: Mapping[str, Any]
    ) -> None:
        """Count the client as having answered, or raise BadReply."""
        screen_examples(examples, self.settings.aggregation.max_examples)
        if not _is_finite(metrics):
            raise BadReply("a metric is NaN or infinite")
        round.settle(client)

    def name_of(self, node: int, grid: object) -> str:
        if callable(self._names):
            return self._names(node)
        names = self._names or getattr(grid, "names", {})  # our simulated grids name their nodes
        return names.get(node, f"node-{node}")

    def is_last(self, server_round: int) -> bool:
        """Known only where the settings give `rounds`."""
        return server_round == self._last_round

    def named(self, tensors: Sequence[Tensor]) -> State:
        """The caller's own tensors, in state_dict order, under the model's names and dtypes."""
        reference = self.issuer.reference
        if [t.numel() for t in tensors] != [t.numel() for t in reference.values()]:
            raise InputError(
                f"The strategy sends {len(tensors)} arrays that are not the {len(reference)} tensors of the "
                "model's state_dict, in that order. Only a whole model can be marked."
            )
        return {
            name: tensor.to(like.dtype).reshape(like.shape)
            for (name, like), tensor in zip(reference.items(), tensors, strict=True)
        }

    def adopt(self, state: State) -> None:
        """Put on record any weights that the caller changed, so that copies of them can be traced."""
        run = self.issuer.run
        if digest(state) != run.latest.digest:
            if self.settings.watermark.enabled and self.settings.watermark.common_mark:
                state = self.issuer.with_common_mark(state)
            run.commit(state, round=run.latest.round, rule="external")


def _classes(model: nn.Module, input_shape: tuple[int, ...]) -> int:
    try:
        with evaluating(model):
            return int(model(torch.zeros(2, *input_shape).to(next(model.parameters()))).shape[1])
    except Exception as error:
        raise InputError(
            f"This model cannot be marked: it must give a row of class scores for each input of shape "
            f"{input_shape} ({error})."
        ) from error


def conforming(metrics: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The clients whose metrics are finite and of the commonest form. Flower fails on any other mix."""
    forms = {
        client: frozenset((key, len(v) if isinstance(v, list) else None) for key, v in record.items())
        for client, record in metrics.items()
        if _is_finite(record)
    }
    commonest = Counter(forms.values()).most_common(1)
    return [client for client, form in forms.items() if form == commonest[0][0]]


def _is_finite(metrics: Mapping[str, Any]) -> bool:
    values = (v for value in metrics.values() for v in (value if isinstance(value, list) else [value]))
    return all(math.isfinite(value) for value in values if isinstance(value, float))
