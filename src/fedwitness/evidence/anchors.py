"""The inputs on which a run's marks are kept faint."""

import safetensors.torch
import torch
from torch import Tensor, nn

from fedwitness.data import as_inputs
from fedwitness.evidence import paths
from fedwitness.evidence.reading import Evidence
from fedwitness.models.interface import Batch, Interface
from fedwitness.models.products import quick_linears
from fedwitness.models.running import probing
from fedwitness.tensors import State
from fedwitness.watermark.images import make_anchors
from fedwitness.watermark.probes import has_variation, make_probes

IMAGES, INPUT, ORDINARY = "anchors", "input {}", "ordinary"  # keys in the stored file


def anchors_of(run: Evidence, model: nn.Module) -> Batch:
    """The run's anchors: the operator's own, which an export lacks, and then made-up ones."""
    interface, stored, recipe = run.interface, _stored(run), run.recipe.anchors
    stored.pop(ORDINARY, None)
    given = [stored[key] for key in map(INPUT.format, range(len(interface.inputs))) if key in stored]
    if interface.affordable == 0:
        return given
    count = max(recipe.count, max(map(len, stored.values()), default=0) + recipe.beside_given)
    count = min(count, interface.affordable or count)
    if not interface.takes_images and (given or not interface.classes):
        probes = interface.fitted(model, make_probes(run.keys, interface, given, count, recipe))
        is_usable = not has_variation(given) or _accepts(model, interface, [each[-2:] for each in probes])
        return probes if is_usable else [each[: len(given[0])] for each in probes]
    made = make_anchors(run.keys, min(recipe.count, count), run.start.input_shape, recipe)
    images = run.scheme.as_inputs(
        torch.cat([stored[IMAGES] / 255, made]) if IMAGES in stored else made, model
    )
    return [(torch.cat([given[0].to(images), images]) if has_variation(given) else images)[:count]]


def ordinary_inputs(run: Evidence) -> Tensor | None:
    """The inputs that shape the code against distillation. Images are in [0, 1]."""
    stored = _stored(run).get(ORDINARY)
    return None if stored is None else as_inputs(stored)


def _accepts(model: nn.Module, interface: Interface, batch: Batch) -> bool:
    """Whether the model runs on the batch. Made-up tokens may lack the placeholders for an image."""
    try:
        with torch.no_grad(), probing(model), quick_linears(model):
            interface.run(model, batch)
    except Exception:  # the model is the user's code
        return False
    return True


def _stored(run: Evidence) -> State:
    left_out = not (run.folder / paths.SIGNING_KEY).exists() and not (run.folder / paths.ANCHORS).exists()
    is_stored = paths.ANCHORS in run.start.files and not left_out
    return safetensors.torch.load(run.fixed_file(paths.ANCHORS)) if is_stored else {}
