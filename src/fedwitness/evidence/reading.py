"""A run folder, read only. Whatever it hands out has been checked against the signed ledger."""

from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import safetensors.torch
import torch

from fedwitness.errors import EvidenceError, FedwitnessError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.architecture import Architecture
from fedwitness.evidence.head import head_path
from fedwitness.evidence.ledger import read_chain
from fedwitness.evidence.patches import Patchwork
from fedwitness.evidence.public_keys import load_public_keys
from fedwitness.evidence.run_files import RunFiles
from fedwitness.evidence.shapes import blank, shapes_of
from fedwitness.tensors import State
from fedwitness.watermark.scheme import Scheme
from fedwitness.watermark.triggers.encoders import Encoder, LearnedEncoder, pattern_encoder


def refuse_unfinished(folder: Path) -> None:
    """Raise InputError if the folder's run is still being set up, or that was interrupted."""
    if (folder / paths.UNFINISHED).exists():
        raise InputError(f"{folder} holds no run yet: it is being set up, or that was interrupted.")


class Evidence(RunFiles):
    """An opened run: its ledger, its files, and the marking scheme that follows from them."""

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

    def reopened(self) -> "Evidence":
        """The folder as it is now: a running server may have added to it."""
        return Evidence(self.folder, read_chain(self.folder / paths.LEDGER, self.chain.key))

    @property
    def architecture(self) -> Architecture:
        """The run's model as a torch module, to build or to fit."""
        return Architecture(self)

    @cached_property
    def blank(self) -> State:
        """Zeros in place of the tensors that messages hold."""
        shapes = self.start.shapes or shapes_of(self._any_model())
        return blank({name: shapes[name] for name in self.start.tensors})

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
