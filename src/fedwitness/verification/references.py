"""The unmarked models that a trace reads. Each is loaded when first needed, and one that is lost is noted."""

from collections.abc import Callable
from functools import cached_property, lru_cache

from torch import Tensor

from fedwitness.errors import EvidenceError
from fedwitness.evidence import paths
from fedwitness.evidence.patches import Excerpt, Region
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State, size_in_bytes
from fedwitness.verification.statistics.residual import read_layer
from fedwitness.verification.statistics.scoring import LayerReading

CACHED_BYTES = 256 << 20  # all of a small run's models
LOSSES_NAMED = 5  # `ledger verify` names more

Regions = dict[str, Region]
LayerReader = Callable[[Tensor, Tensor, float, bool], tuple[Tensor, float]]


class References:
    """One run's unmarked models, by number."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._layout = evidence, evidence.marked_layout
        self.lost: dict[int, str] = {}  # what is wrong with each, as far as they were read
        self._replaced: list[str] = []
        self._load = lru_cache(max(2, CACHED_BYTES // size_in_bytes(evidence.blank)))(self._read)

    def whole(self, number: int) -> State | None:
        """That model's weights, or None if it was pruned or is lost."""
        model = None if self._evidence.is_pruned(number) else self._load(number)
        return None if isinstance(model, Excerpt) else model

    def whole_near(self, number: int) -> tuple[int, State]:
        """The number and weights of the nearest model that is whole. Raises EvidenceError if none is."""
        for each in sorted(range(len(self._evidence.checkpoints)), key=lambda each: abs(each - number)):
            if model := self.whole(each):
                return each, model
        raise EvidenceError(f"No model of the run can be read. {' '.join(self.problems())}")

    @cached_property
    def last(self) -> int:
        """The latest model that can be read."""
        return next((n for n in reversed(range(len(self._evidence.checkpoints))) if self._load(n)), 0)

    def has(self, number: int) -> bool:
        """Whether that model can be read, whole or pruned."""
        return self._load(number) is not None

    def stored(self, number: int) -> State | Excerpt:
        """That model, whole or pruned. Raises EvidenceError if it is lost."""
        if (model := self._load(number)) is None:
            raise EvidenceError(self.lost[number])
        return model

    def regions(self, number: int) -> Regions | None:
        """The regions that are left of a pruned model. None for a whole one."""
        if not self._evidence.is_pruned(number):
            return None
        levels, nested = self._evidence.prunings[number].levels, self._evidence.patchwork.regions
        return {layer: nested[layer][level] for layer, level in levels.items()}

    def part(self, number: int, layer: str, region: Region) -> Tensor:
        """One region of a layer's coded tensor in that model, as float32."""
        model = self.stored(number)
        if isinstance(model, Excerpt):
            return region.of(model.patches[layer].values, model.patches[layer].region).float()
        return region.of(self._layout.carrier(layer, model)).float()

    def compare(
        self, theirs: Tensor, number: int, layer: str, region: Region, reader: LayerReader = read_layer
    ) -> tuple[LayerReading, float]:
        """Read the blocks `theirs` against that part of a model. Also give a mark's energy in the reading."""
        ours = self.part(number, layer, region).reshape(theirs.shape)
        amplitude = self._evidence.amplitudes[number][layer]
        vector, mark_energy = reader(theirs, ours, amplitude, self._layout.kind(layer).has_units)
        return LayerReading.of(region, vector, self._evidence.carrier_shapes[layer]), mark_energy

    def down(self, number: int, layer: str) -> Tensor:
        """The factor of the layer's adapter that holds no code."""
        model = self.stored(number)
        down = (
            model.patches[layer].down
            if isinstance(model, Excerpt)
            else self._evidence.patchwork.down(layer, model)
        )
        assert down is not None
        return down

    def note_missing(self) -> None:
        """Finds the models whose files are gone, without reading any other."""
        evidence = self._evidence
        for number in range(len(evidence.checkpoints)):
            if not any(
                (evidence.folder / name(number)).exists() for name in (paths.model_file, paths.kept_file)
            ):
                self._load(number)

    def problems(self) -> list[str]:
        """What is wrong with the models that were found to be lost, a sentence each."""
        named = [self.lost[number] for number in sorted(self.lost)]
        more = len(named) - LOSSES_NAMED
        return named[:LOSSES_NAMED] + [f"{more} more models are lost or damaged."] * (more > 0)

    def notes(self) -> list[str]:
        """A verdict's notes on lost and replaced models."""
        lost = [f"no copy that needs this was searched: {each.rstrip('.')}" for each in self.problems()]
        return lost + self._replaced

    def _read(self, number: int) -> State | Excerpt | None:
        evidence = self._evidence
        try:
            return evidence.excerpt(number) if evidence.is_pruned(number) else evidence.weights(number)
        except EvidenceError as error:
            self.lost[number] = str(error)
        if number == evidence.latest.model and (spare := evidence.spare_of_latest()):
            del self.lost[number]
            self._replaced = [
                f"{paths.model_file(number)} is lost or damaged, and {paths.GLOBAL} stood in for it"
            ]
            return spare
        return None


def overlap(*held: Regions | None) -> Regions | None:
    """The regions that all of them have. None stands for everything."""
    common = None
    for regions in filter(None, held):
        common = regions if common is None else {n: common[n] & regions[n] for n in common if n in regions}
    return common
