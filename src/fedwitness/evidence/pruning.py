"""Freeing disk: of an old model, only one patch of each marked layer is kept, to trace its copies by."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fedwitness.errors import EvidenceError
from fedwitness.evidence import paths
from fedwitness.evidence.entries import Pruning
from fedwitness.evidence.patches import Excerpt, Patchwork
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder, write_tensors
from fedwitness.tensors import State, digest, size_in_bytes

LAST_KEPT = 2  # the next round's copies are made from the latest model and the step that led to it
# Units are matched against a whole model. Weights move fastest at first, so those kept grow apart.
SPACING = 4
FEWEST_KEPT = 5000  # values: in fewer, the allowance leaves nothing of a training copy's score
LEAST_SAVING = 0.25  # of a model: for less, nothing is given up
BATCH = 16  # models to an entry: their patches need less free disk than one model does


@dataclass
class Pruned:
    """What pruning did to one run, or would do."""

    folder: str
    why_not: str = ""  # if the run is of a kind that is left whole
    models: list[int] = field(default_factory=list)
    bytes_freed: int = 0
    problems: list[str] = field(default_factory=list)


def prune_run(folder: Path, keep: float, dry_run: bool = False) -> Pruned:
    """Prune a run's old models, or with `dry_run` only say which are due."""
    if dry_run:
        pruner = Pruner(run := Evidence.open(folder), keep)
        due = pruner.due(range(run.latest.model))
        return Pruned(str(folder), pruner.why_not, due, len(due) * pruner.saving)
    with Recorder(folder) as recorder:
        return Pruner(recorder, keep).prune(recorder, range(recorder.latest.model))


class Pruner:
    """Replaces old models with excerpts. `keep` is the share of a model's values to keep."""

    def __init__(self, run: Evidence, keep: float) -> None:
        self._run = run
        values = sum(tensor.numel() for tensor in (run.blank | run.blank_base).values())
        self._levels = _levels(run.patchwork, max(FEWEST_KEPT, keep * values)) if run.layout else {}
        self.saving = size_in_bytes(run.blank) - size_in_bytes(self._excerpt_of(run.blank).tensors())
        self.why_not = ""
        if run.interface.classes and len({name.rpartition(".")[0] for name in run.start.trainable}) == 1:
            self.why_not = "only one layer is trained, and the certificates of such a run read every model"
        elif self.saving < LEAST_SAVING * size_in_bytes(run.blank):
            self.why_not = "tracing needs nearly all that a round stores"

    def due(self, models: Iterable[int]) -> list[int]:
        """Give those of the models that may be pruned now."""
        run, last = self._run, self._run.latest.model
        landmarks = {0, *(SPACING**power for power in range(1, last.bit_length()))}
        # A released copy is the likeliest to be served, and tracing by queries runs its whole model.
        whole = landmarks | {copy.model for copy in run.copies.where(stage="release")}
        old = (number for number in models if number <= last - LAST_KEPT and number not in whole)
        return [] if self.why_not else [number for number in old if not run.is_pruned(number)]

    def prune(self, run: Recorder, models: Iterable[int]) -> Pruned:
        """Delete models, each only once its excerpt, and the entry that says so, are on the disk."""
        result, due = Pruned(str(run.folder), self.why_not), self.due(models)
        for first in range(0, len(due), BATCH):
            self._prune_batch(run, due[first : first + BATCH], result)
        return result

    def _prune_batch(self, run: Recorder, numbers: list[int], result: Pruned) -> None:
        digests = {}
        for number in numbers:
            try:
                tensors = self._excerpt_of(run.weights(number)).tensors()
            except EvidenceError as error:
                result.problems.append(str(error))
                continue
            write_tensors(run.folder / paths.kept_file(number), tensors)
            digests[number] = digest(tensors)
        with run.ledger.turn():
            for number in digests.keys() - self.due(digests):  # it was released in the meantime
                del digests[number]
                (run.folder / paths.kept_file(number)).unlink()
            if digests:
                run.record(Pruning(models=list(digests), digests=list(digests.values()), levels=self._levels))
            for number in digests:
                whole, kept = (run.folder / name(number) for name in (paths.model_file, paths.kept_file))
                result.bytes_freed += whole.stat().st_size - kept.stat().st_size
                whole.unlink()
                result.models.append(number)

    def _excerpt_of(self, model: State) -> Excerpt:
        if not self._run.layout:
            return Excerpt({}, torch.empty(0, 32, dtype=torch.uint8))
        return self._run.patchwork.excerpt(model, self._levels)


def _levels(patchwork: Patchwork, values: float) -> dict[str, int]:
    """The largest patches that fit. A large layer keeps a larger share: its allowance grows more slowly."""
    levels = dict.fromkeys(patchwork.regions, 0)
    while sum(map(patchwork.size, levels, levels.values())) > values:
        divisible = [layer for layer in levels if levels[layer] + 1 < len(patchwork.regions[layer])]
        if not divisible:
            break
        levels[min(divisible, key=lambda layer: 4 ** levels[layer] * patchwork.size(layer, 0))] += 1
    return levels
