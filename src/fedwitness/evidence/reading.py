"""A run folder, read only. Whatever it hands out has been checked against the signed ledger."""

import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

import safetensors.torch
import torch
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import BaseModel, TypeAdapter, ValidationError
from torch import Tensor, nn

from fedwitness.encoding import ENCODING, Encoding
from fedwitness.errors import EvidenceError, FedwitnessError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.entries import Checkpoint, Copy, Enrolment, Entry, Pruning, Strength, Upgrade
from fedwitness.evidence.head import head_path
from fedwitness.evidence.ledger import Chain, read_chain
from fedwitness.evidence.patches import Excerpt, Patchwork
from fedwitness.evidence.shapes import blank, shapes_of
from fedwitness.evidence.stored_files import MAX_KEY_BYTES, as_recorded, mapped_tensors, read_bytes
from fedwitness.models import build_model
from fedwitness.models.factory import call_factory
from fedwitness.models.interface import Interface
from fedwitness.models.running import borrowed
from fedwitness.settings import Settings, parse_settings
from fedwitness.tensors import State, digest
from fedwitness.watermark.keys import Keys
from fedwitness.watermark.layout import Layout
from fedwitness.watermark.recipe import recorded_recipe
from fedwitness.watermark.scheme import Scheme
from fedwitness.watermark.triggers.encoders import Encoder, LearnedEncoder, pattern_encoder

Values = TypeVar("Values")

MAX_KEY_FILE_BYTES = 4 << 20
_PEM_BLOCK = re.compile(rb"-----BEGIN PUBLIC KEY-----[^-]+-----END PUBLIC KEY-----")


def load_public_keys(path: Path) -> list[Ed25519PublicKey]:
    """A file may hold several, one after another: a run of groups has a key for each group.

    In place of a file's name, `path` may be a key as a site is shown it: 64 hexadecimal digits.
    """
    if re.fullmatch(r"[0-9a-fA-F]{64}", str(path)):
        return [Ed25519PublicKey.from_public_bytes(bytes.fromhex(str(path)))]
    try:
        with path.open("rb") as file:
            blocks = _PEM_BLOCK.findall(file.read(MAX_KEY_FILE_BYTES))
        keys = [serialization.load_pem_public_key(block) for block in blocks]
    except OSError as error:
        raise InputError(f"Cannot read the public key {path}: {error.strerror}.") from error
    except (ValueError, UnsupportedAlgorithm) as error:
        raise InputError(f"{path} is not a public key in PEM form.") from error
    if not (usable := [key for key in keys if isinstance(key, Ed25519PublicKey)]):
        raise InputError(
            f"{path} holds no Ed25519 public key in PEM form, as a run's {paths.PUBLIC_KEY} does."
        )
    return usable


def refuse_unfinished(folder: Path) -> None:
    if (folder / paths.UNFINISHED).exists():
        raise InputError(f"{folder} holds no run yet: it is being set up, or that was interrupted.")


def from_values(kind: type[Values], values: dict[str, Any]) -> Values:
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        raise EvidenceError(f"The ledger's first entry has no valid {kind.__name__.lower()}.") from error


class _Digest(BaseModel):
    """All that is needed of a checkpoint to check a model, without building thousands of contributions."""

    digest: str
    patches: str | None = None


class Evidence:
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

    @classmethod
    def open(cls, folder: str | Path, public_key: str | Path | None = None) -> Self:
        """Without `public_key`, the folder must be the operator's own, and its own key is trusted."""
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

    def reopened(self) -> "Evidence":
        """The folder as it is now: a running server may have added to it."""
        return Evidence(self.folder, read_chain(self.folder / paths.LEDGER, self.chain.key))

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
    def simulated(self) -> bool:
        """Whether the clients were our own simulated ones, which train as the ledger's settings say."""
        return bool(self.start.training_data) or paths.TRAINING_DIGEST in self.start.files

    @cached_property
    def training_digest(self) -> str | None:
        """Of a simulation's training data. None for other runs, and in the export of a private run."""
        if paths.TRAINING_DIGEST in self.start.files and (self.folder / paths.TRAINING_DIGEST).exists():
            return self.fixed_file(paths.TRAINING_DIGEST).decode().split()[0]
        return self.start.training_data

    def update_clip(self, checkpoint: Checkpoint) -> float | None:
        """The bound on each update's norm in that round, in any format. None is no bound."""
        fixed = self.start.bounds.update_clip
        return checkpoint.update_clip if fixed is None else fixed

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
        """Whether only an excerpt is left of it. A model that is put back from a backup is whole again."""
        if (self.folder / paths.model_file(model)).exists():
            return False
        if model not in self.prunings and (self.folder / paths.kept_file(model)).exists():
            self._note(self.reopened().of_kind(Pruning))  # a running server may just have pruned it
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

    def _digests(self, model: int) -> _Digest:
        return _Digest.model_validate_json(self.checkpoints.line(model))

    def fixed_file(self, name: str) -> bytes:
        is_text = not name.endswith(".safetensors")
        content = as_recorded(read_bytes(self._path(name)), self.start.files[name], is_text)
        if content is None:
            raise EvidenceError(f"{self.folder / name} is not the file that the ledger records.")
        return content

    @property
    def shares_adapters(self) -> bool:
        """Whether a copy is a PEFT adapter, and not the whole model."""
        return paths.ADAPTER_CONFIG in self.start.files and bool(self.interface.tensors)

    @cached_property
    def encoding(self) -> Encoding:
        """Empty for a run that keeps none, such as a wrapped one."""
        if ENCODING not in self.start.files:
            return Encoding(format=1)
        return Encoding.parse(self.fixed_file(ENCODING), self.folder / ENCODING)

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
    def layout(self) -> Layout | None:
        return None if self.start.layout is None else from_values(Layout, self.start.layout)

    @property
    def marked_layout(self) -> Layout:
        if self.layout is None:
            raise InputError(f"The copies of {self.folder} carry no mark: watermark.enabled was false.")
        return self.layout

    @cached_property
    def interface(self) -> Interface:
        if self.start.interface is None:
            return Interface.of_classifier(self.start.input_shape, self.start.classes)
        return from_values(Interface, self.start.interface)

    @cached_property
    def blank(self) -> State:
        """Zeros in place of the tensors that messages hold."""
        shapes = self.start.shapes or shapes_of(self._any_model())
        return blank({name: shapes[name] for name in self.start.tensors})

    @cached_property
    def blank_base(self) -> State:
        """Zeros in place of the others."""
        shared = set(self.start.tensors)
        return blank({name: shape for name, shape in self.start.shapes.items() if name not in shared})

    @cached_property
    def carrier_shapes(self) -> dict[str, torch.Size]:
        layout = self.marked_layout
        return {layer: layout.carrier(layer, self.blank).shape for layer in layout.carriers}

    def _any_model(self) -> State:
        for model in range(self.latest.model, 0, -1):
            with suppress(FedwitnessError):
                return self.weights(model)
        return self.weights(0)

    @cached_property
    def patchwork(self) -> Patchwork:
        return Patchwork(self.keys, self.marked_layout, self.blank, self.recipe.patches)

    def base(self) -> State:
        """The model's other tensors, which no message holds, as they were at the start."""
        return safetensors.torch.load(self.fixed_file(paths.BASE)) if paths.BASE in self.start.files else {}

    @cached_property
    def scheme(self) -> Scheme:
        layout, sources = self.marked_layout, torch.empty(0)
        encoder: Encoder = partial(pattern_encoder, recipe=self.recipe.triggers)
        if paths.TRIGGER_MATERIAL in self.start.files:
            material = safetensors.torch.load(self.fixed_file(paths.TRIGGER_MATERIAL))
            sources = material.pop("sources") / 255
            if material:
                with torch.device("meta"):
                    learned = LearnedEncoder(sources.shape[1], self.recipe.triggers.key_bits)
                learned.load_state_dict(material, assign=True)
                encoder = learned.encode
        chosen = self.settings.watermark.input_range
        value_range = chosen if chosen != (0, 1) else self.interface.value_range or chosen
        return Scheme(self.keys, layout, self.interface, encoder, sources, self.recipe, value_range)

    def is_architecture(self, model: nn.Module) -> bool:
        return set(model.state_dict()) == set(self.interface.tensors or self.start.tensors)

    def fitted(self, model: nn.Module) -> nn.Module:
        """A copy of the user's model to run the run's weights in, with the tensors that those leave out."""
        if not self.is_architecture(model):
            raise InputError("The model that you gave does not have the tensors of the run's model.")
        model = borrowed(model)
        try:
            model.load_state_dict(self.interface.with_aliases(self.base()), strict=False, assign=True)
        except RuntimeError as error:
            raise InputError(f"The model that you gave is not the run's: {error!s:.500}") from error
        return model.eval()

    def architecture(self) -> nn.Module:
        """The run's model, without its trained weights. For an own model, this runs the factory's code."""
        settings = self.settings.model.model_copy(update={"weights": None})
        if not (settings.name or settings.factory):
            raise InputError(
                f"{self.folder} was started with a model object, and cannot rebuild it. Give --model."
            )
        kept = [name for name in self.start.files if name.startswith(f"{paths.MODEL_CODE}/")]
        # Imported from a copy, so that no file or cached bytecode that was slipped in beside it can run.
        with tempfile.TemporaryDirectory() as scratch:
            for name in kept:
                content, copy = self.fixed_file(name), Path(scratch, name)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
            settings = settings.model_copy(update={"folder": Path(scratch, paths.MODEL_CODE)})
            if settings.factory and not self.start.classes:
                return self.fitted(call_factory(settings.factory, settings.folder))
            return self.fitted(build_model(settings, self.start.input_shape, self.start.classes))

    def _path(self, name: str) -> Path:
        path = self.folder / name
        if ".." in Path(name).parts or Path(name).is_absolute():
            raise EvidenceError(f"{path} is missing from the evidence.")
        return path

    def _own(self, tensor: Tensor) -> Tensor:
        """A copy, since a file that is mapped could change after its digest was checked."""
        return tensor.clone()

    def stored_tensors(self, name: str) -> State:
        """Unchecked: the caller compares them with the ledger."""
        return {key: self._own(tensor) for key, tensor in mapped_tensors(self._path(name)).items()}
