"""The files of a run folder, each checked against the ledger as it is read."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from fedwitness.encoding import ENCODING, Encoding
from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.entries import Pruning
from fedwitness.evidence.ledger import read_chain
from fedwitness.evidence.patches import Excerpt
from fedwitness.evidence.run_record import RunRecord
from fedwitness.evidence.stored_files import MAX_KEY_BYTES, as_recorded, mapped_tensors, read_bytes
from fedwitness.tensors import State, digest
from fedwitness.watermark.keys import Keys


class _Digest(BaseModel):
    """All that is needed of a checkpoint to check a model, without building thousands of contributions."""

    digest: str
    patches: str | None = None


class RunFiles(RunRecord):
    """A run's ledger, with the models, keys and fixed files that it vouches for."""

    def weights(self, model: int) -> State:
        """The unmarked model of that number."""
        if self.is_pruned(model):
            raise InputError(
                f"This needs the whole of model {model} of {self.folder}, which was pruned. Put "
                f"{paths.model_file(model)} back from a backup."
            )
        name = paths.model_file(model)
        state = self.stored_tensors(name)
        if digest(state) != self._digests(model).digest:
            raise EvidenceError(f"{self.folder / name} is not the model that the ledger records.")
        return {name: state[name] for name in self.start.tensors}

    def spare_of_latest(self) -> State | None:
        """The run's second file of its latest model, if that is sound."""
        with suppress(EvidenceError):
            if digest(state := self.stored_tensors(paths.GLOBAL)) == self.latest.digest:
                return {name: state[name] for name in self.start.tensors}
        return None

    def is_pruned(self, model: int) -> bool:
        """Whether only an excerpt is left of the model. One that is put back from a backup is whole again."""
        if (self.folder / paths.model_file(model)).exists():
            return False
        if model not in self.prunings and (self.folder / paths.kept_file(model)).exists():
            # A running server may just have pruned it.
            self._note(read_chain(self.folder / paths.LEDGER, self.chain.key).of_kind(Pruning))
        return model in self.prunings

    def excerpt(self, model: int) -> Excerpt:
        """What was kept of a pruned model. In format 2, the model's own entry vouches for it too."""
        name, pruning, root = paths.kept_file(model), self.prunings[model], self._digests(model).patches
        tensors = self.stored_tensors(name)
        if (model, digest(tensors)) in zip(pruning.models, pruning.digests, strict=False):
            with suppress(KeyError):
                excerpt = Excerpt.stored_in(tensors)
                if root is None or excerpt.belongs_to(root):
                    return excerpt
        raise EvidenceError(f"{self.folder / name} is not the part of model {model} that the ledger records.")

    def fixed_file(self, name: str) -> bytes:
        """Read a file that the ledger's first entry commits to, and check it."""
        is_text = not name.endswith(".safetensors")
        content = as_recorded(read_bytes(self._path(name)), self.start.files[name], is_text)
        if content is None:
            raise EvidenceError(f"{self.folder / name} is not the file that the ledger records.")
        return content

    def base(self) -> State:
        """The model's other tensors, which no message holds, as they were at the start."""
        return safetensors.torch.load(self.fixed_file(paths.BASE)) if paths.BASE in self.start.files else {}

    @cached_property
    def encoding(self) -> Encoding:
        """The run's classes and columns. Empty for a run that keeps none, such as a wrapped one."""
        if ENCODING not in self.start.files:
            return Encoding(format=1)
        return Encoding.parse(self.fixed_file(ENCODING), self.folder / ENCODING)

    @cached_property
    def training_digest(self) -> str | None:
        """The digest of a simulation's training data. None for other runs, and in a private run's export."""
        if paths.TRAINING_DIGEST in self.start.files and (self.folder / paths.TRAINING_DIGEST).exists():
            return self.fixed_file(paths.TRAINING_DIGEST).decode().split()[0]
        return self.start.training_data

    @cached_property
    def keys(self) -> Keys:
        try:
            keys = Keys(
                bytes.fromhex(read_bytes(self._path(paths.MARK_KEY), MAX_KEY_BYTES).decode("utf-8-sig"))
            )
        except ValueError:
            raise EvidenceError(f"{self.folder / paths.MARK_KEY} is damaged.") from None
        if keys.commitment() != self.start.key_commitment:
            raise EvidenceError(
                f"{self.folder / paths.MARK_KEY} is not the one that the ledger committed to before round 1."
            )
        return keys

    def stored_tensors(self, name: str) -> State:
        """Read a file's tensors, unchecked: the caller compares them with the ledger."""
        return {key: self._own(tensor) for key, tensor in mapped_tensors(self._path(name)).items()}

    def _digests(self, model: int) -> _Digest:
        return _Digest.model_validate_json(self.checkpoints.line(model))

    def _path(self, name: str) -> Path:
        path = self.folder / name
        if ".." in Path(name).parts or Path(name).is_absolute():
            raise EvidenceError(f"{path} is missing from the evidence.")
        return path

    def _own(self, tensor: Tensor) -> Tensor:
        """A copy, since a file that is mapped could change after its digest was checked."""
        return tensor.clone()
