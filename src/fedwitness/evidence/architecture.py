"""A torch module in which a run's weights can be run."""

import tempfile
from pathlib import Path

import torch
from torch import nn

from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.run_files import RunFiles
from fedwitness.models import build_model, pretrained
from fedwitness.models.factory import call_factory
from fedwitness.models.plain import load_state, plain
from fedwitness.models.running import borrowed


class Architecture:
    """Builds a run's model anew, or fits the user's own to the run."""

    def __init__(self, run: RunFiles) -> None:
        self._run = run

    def matches(self, model: nn.Module) -> bool:
        """Whether the model has the tensors of the run's, by name."""
        return set(plain(model).state_dict()) == set(self._run.interface.tensors or self._run.start.tensors)

    def fitted(self, model: nn.Module) -> nn.Module:
        """Copy the user's model, and give it the run's tensors that no message holds."""
        if not self.matches(model):
            raise InputError("The model that you gave does not have the tensors of the run's model.")
        model, base = borrowed(plain(model)), self._run.interface.with_aliases(self._run.base())
        try:
            load_state(model, base, strict=False, assign=True)
        except RuntimeError as error:
            raise InputError(f"The model that you gave is not the run's: {error!s:.500}") from error
        return model.eval()

    def language_model(self, config: bytes) -> nn.Module:
        """Build the run's model from a Hugging Face configuration. No code of the run's or the hub's runs."""
        run, interface = self._run, self._run.interface
        start = run.weights(0)
        start |= {name: start[name].to(getattr(torch, dtype)) for name, dtype in interface.narrow.items()}
        adapter = run.fixed_file(paths.ADAPTER_CONFIG) if paths.ADAPTER_CONFIG in run.start.files else None
        return pretrained.build(config, adapter, interface.whole(start, run.base()))

    def build(self) -> nn.Module:
        """Build the run's model, without its trained weights. This runs the factory's code, if any."""
        settings = self._run.settings.model.model_copy(update={"weights": None})
        if not (settings.name or settings.factory):
            if paths.MODEL_CONFIG in self._run.start.files:
                return self.language_model(self._run.fixed_file(paths.MODEL_CONFIG))
            raise InputError(
                f"{self._run.folder} was started with a model object, and cannot rebuild it. Give --model."
            )
        kept = [name for name in self._run.start.files if name.startswith(f"{paths.MODEL_CODE}/")]
        # Imported from a copy, so that no file or cached bytecode that was slipped in beside it can run.
        with tempfile.TemporaryDirectory() as scratch:
            for name in kept:
                content, copy = self._run.fixed_file(name), Path(scratch, name)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
            settings = settings.model_copy(update={"folder": Path(scratch, paths.MODEL_CODE)})
            if settings.factory and not self._run.start.classes:
                return self.fitted(call_factory(settings.factory, settings.folder))
            return self.fitted(build_model(settings, self._run.start.input_shape, self._run.start.classes))
