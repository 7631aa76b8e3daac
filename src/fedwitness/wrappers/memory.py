"""What a wrapped strategy carries from round to round, stored beside each checkpoint for a resume."""

import json
import logging
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from flwr.server.strategy import Strategy as ClassicStrategy
from flwr.serverapp.strategy import Strategy

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.entries import Upgrade
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import serialised
from fedwitness.files import write_atomically
from fedwitness.tensors import State, digest
from fedwitness.wrappers.packing import UNSTORABLE, pack, pack_attribute, restored, unpack

STRATEGIES = Strategy, ClassicStrategy
CODE = FunctionType, BuiltinFunctionType, MethodType, partial, type
INERT = *STRATEGIES, *CODE, logging.Logger  # no state to store, or for a strategy, a table of its own

logger = logging.getLogger(__name__)


def strategies_in(strategy: object, path: str = "strategy", *outer: object) -> Iterator[tuple[str, Any]]:
    """The strategy and those that it wraps, outermost first."""
    yield path, strategy
    for name, value in vars(strategy).items():
        if isinstance(value, STRATEGIES) and value not in (strategy, *outer):
            yield from strategies_in(value, f"{path}.{name}", strategy, *outer)


class Memory:
    """Stores and restores the strategies' attributes, the config records, and each round's results.

    Only values that changed during the run are restored, so a resumed app's own arguments still count.
    """

    def __init__(self, strategy: object) -> None:
        self._kinds = [type(each).__name__ for _, each in strategies_in(strategy)]
        self._tables: dict[str, MutableMapping[str, Any]] = {}
        self._first: dict[str, dict[str, Any]] = {}  # each table as we first saw it, packed
        self._results: dict[str, Any] = {}
        self._stored: dict[str, dict[str, Any]] = {}
        self._tensors: State = {}
        self._due: set[str] = set()  # the tables that have not been restored yet
        self.evaluated = False  # whether the stored round's federated evaluation had ended

    def watch(self, name: str, table: MutableMapping[str, Any]) -> None:
        """Store this table with each round from now on."""
        self._tables[name] = table
        if name not in self._first:
            self._first[name] = _packed(table, {})

    def note(self, kind: str, number: int, result: Any) -> None:
        """Keep a copy of what a stage returned: the app may change the original later."""
        tensors = State()
        with suppress(*UNSTORABLE):
            self._results[f"{kind} {number}"] = unpack(pack(result, tensors), tensors)

    def has(self, kind: str, number: int) -> bool:
        return f"{kind} {number}" in self._results

    def result(self, kind: str, number: int) -> Any:
        """Give what that stage of that round returned, if it is known."""
        return self._results.get(f"{kind} {number}")

    def save(self, run: Evidence, number: int, model: str, evaluated: bool = False) -> None:
        """Store the state after round `number`, whose model has the digest `model`."""
        changed, tensors = dict[str, dict[str, Any]](), State()
        for name, table in self._tables.items():
            now, first = _packed(table, tensors), self._first[name]
            changed[name] = {k: v for k, v in now.items() if k not in first or first[k] != v}
            for key in changed[name]:
                first.pop(key, None)  # it stays stored, even if it comes back to its first value
        results = pack(self._results, tensors)
        text = json.dumps(
            {"kinds": self._kinds, "model": model, "evaluated": evaluated, "results": results}
            | {"tables": changed}
        )
        used = {name: tensor for name, tensor in tensors.items() if name in text}
        used["json"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        used["digest"] = torch.tensor(list(bytes.fromhex(digest(used))), dtype=torch.uint8)
        (run.folder / paths.STRATEGY).mkdir(mode=0o700, exist_ok=True)
        write_atomically(run.folder / paths.strategy_file(number), serialised(used))

    def tidy(self, run: Evidence) -> None:
        """Delete the stored states of all rounds but the latest."""
        for path in (run.folder / paths.STRATEGY).glob("*.safetensors"):
            if path != run.folder / paths.strategy_file(run.latest.round):
                path.unlink()

    def load(self, run: Evidence, model: str) -> None:
        """Read the state that goes with the latest round's model. `restore` applies it."""
        name = paths.strategy_file(run.latest.round)
        is_older = run.start.format == 1 and all(
            each.index > run.latest.index for each in run.of_kind(Upgrade)
        )
        if is_older and not (run.folder / name).exists():
            logger.warning("%s holds no state of its strategy, so any momentum starts afresh.", run.folder)
            return
        tensors = run.stored_tensors(name)
        claimed = tensors.pop("digest", torch.zeros(0)).numpy().tobytes().hex()
        stored = json.loads(tensors["json"].numpy().tobytes()) if claimed == digest(tensors) else {}
        if stored.get("model") != model:
            raise EvidenceError(f"{run.folder / name} is damaged, or belongs to another run.")
        if stored["kinds"] != self._kinds:
            was, now = (" around ".join(kinds) for kinds in (stored["kinds"], self._kinds))
            raise InputError(f"{run.folder} was started with {was}, and cannot go on with {now}.")
        self._results, self.evaluated = unpack(stored["results"], tensors), stored["evaluated"]
        self._stored, self._tensors, self._due = stored["tables"], tensors, set(stored["tables"])

    def restore(self, again: bool = False) -> None:
        """Put the stored values back into each table that is known by now: once, unless `again`."""
        values = (value for table in self._tables.values() for value in table.values())
        groups = (g for each in values if isinstance(each, torch.optim.Optimizer) for g in each.param_groups)
        held = {id(tensor) for group in groups for tensor in group["params"]}
        for name in self._tables.keys() & (self._stored.keys() if again else self._due):
            table = self._tables[name]
            for key, packed in self._stored[name].items():
                self._first[name].pop(key, None)
                table[key] = restored(table.get(key), packed, self._tensors, f"{name}.{key}", held)
            known = self._first[name] | self._stored[name]
            opaque = sorted(key for key, packed in known.items() if '["opaque", [' in json.dumps(packed))
            if opaque and name in self._due:
                logger.warning(
                    "The resumed run cannot restore %s. Give such an object state_dict and load_state_dict "
                    "methods, if it holds state.",
                    ", ".join(f"{name}.{key}" for key in opaque),
                )
            self._due.discard(name)


def _packed(table: MutableMapping[str, Any], tensors: State) -> dict[str, Any]:
    return {
        key: pack_attribute(each, tensors, INERT) for key, each in table.items() if not isinstance(each, CODE)
    }
