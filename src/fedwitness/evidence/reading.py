"""A run folder, read only. Whatever it hands out has been checked against the signed ledger."""

from functools import cached_property, partial

import safetensors.torch
import torch

from fedwitness.evidence import paths
from fedwitness.evidence.architecture import Architecture
from fedwitness.evidence.run_files import RunFiles
from fedwitness.evidence.shapes import blank
from fedwitness.tensors import State
from fedwitness.watermark.scheme import Scheme
from fedwitness.watermark.triggers.encoders import Encoder, LearnedEncoder, pattern_encoder


class Evidence(RunFiles):
    """An opened run: its ledger, its files, and the marking scheme that follows from them."""

    def reopened(self) -> "Evidence":
        return Evidence(self.folder, super().reopened().chain)

    @property
    def architecture(self) -> Architecture:
        """The run's model as a torch module, to build or to fit."""
        return Architecture(self)

    @cached_property
    def blank(self) -> State:
        """Zeros in place of the tensors that messages hold."""
        return blank({name: self.shapes[name] for name in self.start.tensors})

    @cached_property
    def carrier_shapes(self) -> dict[str, torch.Size]:
        layout = self.marked_layout
        return {layer: layout.carrier(layer, self.blank).shape for layer in layout.carriers}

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
