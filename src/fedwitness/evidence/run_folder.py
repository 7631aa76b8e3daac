"""A run folder, opened and checked against its ledger. Nothing here needs torch, which is slow to load."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import BaseModel

from fedwitness.encoding import ENCODING, Encoding
from fedwitness.errors import EvidenceError, FedwitnessError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.entries import Pruning, Shapes
from fedwitness.evidence.head import head_path
from fedwitness.evidence.ledger import read_chain
from fedwitness.evidence.patches import Excerpt, Patchwork
from fedwitness.evidence.public_keys import load_public_keys
from fedwitness.evidence.run_record import RunRecord
from fedwitness.evidence.shapes import shapes_of
from fedwitness.evidence.stored_files import MAX_KEY_BYTES, as_recorded, mapped_arrays, read_bytes
from fedwitness.tensors import digest
from fedwitness.watermark.keys import Keys

Load = Callable[[str], dict[str, Any]]  # reads a file's values, as tensors or as arrays


def refuse_unfinished(folder: Path) -> None:
    """Raise InputError if the folder's run is still being set up, or that was interrupted."""
    if (folder / paths.UNFINISHED).exists():
        raise InputError(f"{folder} holds no run yet: it is being set up, or that was interrupted.")


def load_signing_key(path: Path) -> Ed25519PrivateKey:
    """Read the ledger's private key, or raise EvidenceError."""
    with suppress(ValueError, TypeError):
        key = serialization.load_pem_private_key(read_bytes(path, MAX_KEY_BYTES), password=None)
        if isinstance(key, Ed25519PrivateKey):
            return key
    raise EvidenceError(f"{path} is damaged.")


class _Digest(BaseModel):
    """All that is needed of a checkpoint to check a model, without building thousands of contributions."""

    digest: str
    patches: str | None = None


class RunFolder(RunRecord):
    """A run's ledger, with the keys and files that it vouches for."""

    @classmethod
    def open(cls, folder: str | Path, public_key: str | Path | None = None) -> Self:
        """Open a run, and check its ledger.

        Without `public_key`, the folder must be the operator's own, and its own key is trusted.
        """
        folder = Path(folder)
        refuse_unfinished(folder)
        if not (folder / paths.LEDGER).is_file():
            if head_path(folder / paths.LEDGER).exists():
                raise EvidenceError(f"{folder} has lost its {paths.LEDGER}.")
            raise InputError(f"{folder} is not a run folder: it has no {paths.LEDGER}.")
        if public_key is not None:
            keys = load_public_keys(Path(public_key))
        elif (folder / paths.PUBLIC_KEY).exists() or (folder / paths.SIGNING_KEY).exists():
            try:
                keys = load_public_keys(folder / paths.PUBLIC_KEY)
            except InputError as error:
                raise EvidenceError(str(error)) from error
        else:
            raise InputError(
                f"{folder} is an export. Give --public-key: the run's {paths.PUBLIC_KEY}, from a source that "
                "you trust."
            )
        return cls(folder, read_chain(folder / paths.LEDGER, *keys))

    def reopened(self) -> "RunFolder":
        """The folder as it is now: a running server may have added to it."""
        return RunFolder(self.folder, read_chain(self.folder / paths.LEDGER, self.chain.key))

    def is_pruned(self, model: int) -> bool:
        """Whether only an excerpt is left of the model. One that is put back from a backup is whole again."""
        if (self.folder / paths.model_file(model)).exists():
            return False
        if model not in self.prunings and (self.folder / paths.kept_file(model)).exists():
            # A running server may just have pruned it.
            self._note(read_chain(self.folder / paths.LEDGER, self.chain.key).of_kind(Pruning))
        return model in self.prunings

    def checked_model(self, model: int, load: Load) -> dict[str, Any]:
        """Read the unmarked model of that number, and check it."""
        if self.is_pruned(model):
            raise InputError(
                f"This needs the whole of model {model} of {self.folder}, which was pruned. Put "
                f"{paths.model_file(model)} back from a backup."
            )
        state = load(name := paths.model_file(model))
        if digest(state) != self._digests(model).digest:
            raise EvidenceError(f"{self.folder / name} is not the model that the ledger records.")
        return {name: state[name] for name in self.start.tensors}

    def checked_excerpt(self, model: int, load: Load) -> Excerpt:
        """Read what was kept of a pruned model. From format 2, the model's own entry vouches for it too."""
        name, pruning, root = paths.kept_file(model), self.prunings[model], self._digests(model).patches
        tensors = load(name)
        if (model, digest(tensors)) in zip(pruning.models, pruning.digests, strict=False):
            with suppress(KeyError):
                excerpt = Excerpt.stored_in(tensors)
                if root is None or excerpt.belongs_to(root):
                    return excerpt
        raise EvidenceError(f"{self.folder / name} is not the part of model {model} that the ledger records.")

    def stored_arrays(self, name: str) -> dict[str, Any]:
        """Map a file's values to check their digests. They are not for arithmetic."""
        return mapped_arrays(self._path(name))

    def fixed_file(self, name: str) -> bytes:
        """Read a file that the ledger's first entry commits to, and check it."""
        is_text = not name.endswith(".safetensors")
        content = as_recorded(read_bytes(self._path(name)), self.start.files[name], is_text)
        if content is None:
            raise EvidenceError(f"{self.folder / name} is not the file that the ledger records.")
        return content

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

    @cached_property
    def shapes(self) -> Shapes:
        """Each tensor's dtype and shape. Format 1 records none, so they are those of a sound model."""
        if self.start.shapes:
            return self.start.shapes
        for model in range(self.latest.model, 0, -1):
            with suppress(FedwitnessError):
                return shapes_of(self.checked_model(model, self.stored_arrays))
        return shapes_of(self.checked_model(0, self.stored_arrays))

    @cached_property
    def patchwork(self) -> Patchwork:
        like = {name: np.broadcast_to(0, shape) for name, (_, shape) in self.shapes.items()}
        return Patchwork(self.keys, self.marked_layout, like, self.recipe.patches, self.adapter_rest())

    def adapter_rest(self) -> dict[str, Any]:
        """The part of the base that belongs to the adapter, such as a frozen factor."""
        is_kept = paths.ADAPTER_REST in self.start.files and self.fixed_file(paths.ADAPTER_REST)
        return self.stored_arrays(paths.ADAPTER_REST) if is_kept else {}

    def _digests(self, model: int) -> _Digest:
        return _Digest.model_validate_json(self.checkpoints.line(model))

    def _path(self, name: str) -> Path:
        path = self.folder / name
        if ".." in Path(name).parts or Path(name).is_absolute():
            raise EvidenceError(f"{path} is missing from the evidence.")
        return path
