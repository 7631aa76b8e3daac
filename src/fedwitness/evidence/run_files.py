"""The models of a run folder as tensors, each checked against the ledger as it is read."""

from contextlib import suppress
from functools import cached_property

import safetensors.torch
from torch import Tensor

from fedwitness.errors import EvidenceError
from fedwitness.evidence import paths
from fedwitness.evidence.patches import Excerpt
from fedwitness.evidence.run_folder import RunFolder
from fedwitness.evidence.shapes import blank
from fedwitness.evidence.stored_files import mapped_tensors
from fedwitness.tensors import State, digest


class RunFiles(RunFolder):
    """A run folder whose models can be computed with."""

    def weights(self, model: int) -> State:
        """The unmarked model of that number."""
        return self.checked_model(model, self.stored_tensors)

    def excerpt(self, model: int) -> Excerpt:
        """What was kept of a pruned model."""
        return self.checked_excerpt(model, self.stored_tensors)

    def spare_of_latest(self) -> State | None:
        """The run's second file of its latest model, if that is sound."""
        with suppress(EvidenceError):
            if digest(state := self.stored_tensors(paths.GLOBAL)) == self.latest.digest:
                return {name: state[name] for name in self.start.tensors}
        return None

    def base(self) -> State:
        """The model's other tensors, which no message holds, as they were at the start."""
        return self._fixed_tensors(paths.BASE)

    def adapter_rest(self) -> State:
        return self._fixed_tensors(paths.ADAPTER_REST)

    @cached_property
    def blank_base(self) -> State:
        """Zeros in place of the tensors that no message holds."""
        shared = set(self.start.tensors)
        return blank({name: shape for name, shape in self.start.shapes.items() if name not in shared})

    def stored_tensors(self, name: str) -> State:
        """Read a file's tensors, unchecked: the caller compares them with the ledger."""
        return {key: self._own(tensor) for key, tensor in mapped_tensors(self._path(name)).items()}

    def _fixed_tensors(self, name: str) -> State:
        return safetensors.torch.load(self.fixed_file(name)) if name in self.start.files else {}

    def _own(self, tensor: Tensor) -> Tensor:
        """A copy, since a file that is mapped could change after its digest was checked."""
        return tensor.clone()
