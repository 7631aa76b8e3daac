"""What a run's checked ledger says. Nothing here reads a file."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.entries import FORMAT, Checkpoint, Copy, Enrolment, Entry, Pruning, Strength, Upgrade
from fedwitness.evidence.ledger import Chain
from fedwitness.settings import Settings, parse_settings
from fedwitness.watermark.layout import Layout
from fedwitness.watermark.recipe import recorded_recipe

if TYPE_CHECKING:
    from fedwitness.models.interface import Interface

Values = TypeVar("Values")


def from_values(kind: type[Values], values: dict[str, Any]) -> Values:
    """Build a value that the ledger's first entry describes, or raise EvidenceError."""
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        raise EvidenceError(f"The ledger's first entry has no valid {kind.__name__.lower()}.") from error


class RunRecord:
    """A run as its ledger alone describes it."""

    def __init__(self, folder: Path, chain: Chain) -> None:
        self.folder, self.chain = folder, chain
        self.start, self.entries, self.of_kind = chain.start, chain.entries, chain.of_kind
        self.recipe = recorded_recipe(self.start.recipe)
        self.checkpoints, self.copies = chain.of_kind(Checkpoint), chain.of_kind(Copy)
        self.clients: dict[str, Enrolment] = {}
        self.amplitudes: dict[int, dict[str, float]] = {}
        self.prunings: dict[int, Pruning] = {}
        self._note([*chain.of_kind(Enrolment), *chain.of_kind(Strength), *chain.of_kind(Pruning)])
        if not self.checkpoints:
            raise EvidenceError("The ledger records no model.")

    def _note(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if isinstance(entry, Enrolment):
                self.clients[entry.client] = entry
            elif isinstance(entry, Strength):
                self.amplitudes.setdefault(entry.model, entry.amplitudes)
            elif isinstance(entry, Pruning):
                self.prunings |= dict.fromkeys(entry.models, entry)

    @property
    def latest(self) -> Checkpoint:
        return self.checkpoints[-1]

    @cached_property
    def settings(self) -> Settings:
        return parse_settings(self.start.settings, source="The ledger's configuration")

    @property
    def wrapped(self) -> bool:
        """Whether the run wraps someone's own strategy. Format 1 tells only once it is resumed."""
        return "training" not in self.start.settings or any(each.wrapped for each in self.of_kind(Upgrade))

    @property
    def is_current(self) -> bool:
        """Whether the run was started in today's format, or has been resumed under its rules."""
        return self.start.format == FORMAT or bool(self.of_kind(Upgrade))

    @property
    def simulated(self) -> bool:
        """Whether the clients were our own simulated ones, which train as the ledger's settings say."""
        return bool(self.start.training_data) or paths.TRAINING_DIGEST in self.start.files

    def may_train(self, client: str) -> bool:
        """Whether the client is a site or has been asked to train, and is not just a holder of releases."""
        return bool(self.clients[client].public_key or self.copies.where(client=client, stage="train"))

    def update_clip(self, checkpoint: Checkpoint) -> float | None:
        """The bound on each update's norm in that round, in any format. None is no bound."""
        fixed = self.start.bounds.update_clip
        return checkpoint.update_clip if fixed is None else fixed

    @cached_property
    def layout(self) -> Layout | None:
        return None if self.start.layout is None else from_values(Layout, self.start.layout)

    @property
    def marked_layout(self) -> Layout:
        if self.layout is None:
            raise InputError(f"The copies of {self.folder} carry no mark: watermark.enabled was false.")
        return self.layout

    @cached_property
    def interface(self) -> "Interface":
        from fedwitness.models.interface import Interface  # which needs torch

        if self.start.interface is None:
            return Interface.of_classifier(self.start.input_shape, self.start.classes)
        return from_values(Interface, self.start.interface)

    @property
    def shares_adapters(self) -> bool:
        """Whether a copy is a PEFT adapter, and not the whole model."""
        return paths.ADAPTER_CONFIG in self.start.files and bool(self.interface.tensors)
