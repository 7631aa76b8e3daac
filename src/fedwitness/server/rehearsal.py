"""Before a run's first copy: make one for nobody, see that it still works, save it, and trace it."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fedwitness.data import as_inputs
from fedwitness.data.labels import spread
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Copy
from fedwitness.evidence.patches import Region
from fedwitness.evidence.reading import Evidence
from fedwitness.models.interface import Batch
from fedwitness.models.outputs import predictions_in
from fedwitness.models.running import probing, runnable
from fedwitness.server.copy_files import write_copy
from fedwitness.server.issuer import Issuer
from fedwitness.tensors import State
from fedwitness.theorem.threshold import DEFAULT_ERROR_BOUND, threshold, views_of
from fedwitness.verification.loading import LowRank, load_suspect
from fedwitness.verification.references import References
from fedwitness.verification.statistics.residual import as_blocks, read_layer
from fedwitness.verification.statistics.scoring import LayerReading, Reading, view_scores
from fedwitness.verification.whitebox.adapters import AdapterReader
from fedwitness.verification.whitebox.matrices import Matrices, plain_state
from fedwitness.verification.whitebox.reader import READERS, WeightReader
from fedwitness.verification.whitebox.templates import own_adapters
from fedwitness.watermark.code.calibration import LEAST_SCORE_SPREAD, centred, rms

GLANCE = 4096  # values of a layer to read first. They score over 50, so the rest is seldom needed.
LEAST_ROWS = 8  # the reader takes each column's scale out, and with one row that is all of the mark
INPUTS = 4  # enough for a median, at a fraction of a copy's cost
# Of the outputs' size. A sound copy stays within a few budgets, and at this much its answers are others.
DAMAGE, DAMAGE_IN_BUDGETS = 0.5, 10
FAINT = 0.01  # of the mark: outputs that move as far for this much jump by themselves


def rehearse(issuer: Issuer, inputs: Tensor | None = None) -> None:
    """Raise InputError unless a trial copy traces and works. `inputs` are real ones, if the server has any.

    Only a run that has sent nothing is tried. The copy is in no client's name, and is deleted.
    """
    run, settings = issuer.run, issuer.run.settings.watermark
    if run.copies or not (settings.enabled and settings.has_code):
        return
    entry, copy = issuer.specimen()
    if settings.solver != "paper":  # whose copies change as much as its settings say
        real = [] if inputs is None or not len(inputs) else [as_inputs(inputs[spread(len(inputs), INPUTS)])]
        _check_outputs(issuer, copy, real or issuer.anchors)
    with tempfile.TemporaryDirectory(prefix=".rehearsal-", dir=run.folder) as folder:
        saved = write_copy(run, copy, Path(folder, _file_name(run)))
        del copy  # the trace reads another into memory
        _check_trace(issuer, entry, saved)


def _file_name(run: Evidence) -> str:
    return "copy" if run.shares_adapters else "copy.safetensors"


def _check_trace(issuer: Issuer, entry: Copy, saved: Path) -> None:
    run, layout = issuer.run, issuer.run.marked_layout
    whole = run.interface.whole(issuer.reference, issuer.model.state_dict())
    needed, best = threshold(views_of(len(layout.carriers)), DEFAULT_ERROR_BOUND), 0.0
    try:
        suspect = load_suspect(saved, plain_state(layout, whole), own_adapters(layout, whole))
        label = next(iter(suspect.states))
        for reading in filter(None, _readings(issuer, suspect.states[label], suspect.adapters[label])):
            if (best := max(best, float(view_scores(run.keys, [entry], reading).max()))) >= needed:
                return
    except InputError as error:
        cause = str(error).replace(f"Cannot use {saved}: ", "")
        raise InputError(
            f"A leak of this model could not be traced. A trial copy was saved, and {cause}"
        ) from error
    raise InputError(
        f"A leak of this model could not be traced: an untouched trial copy scores {best:.1f}, and a verdict "
        f"takes over {needed:.1f}. Its marked layers are too small, or too sensitive to hold a code. Train "
        "and share more weights, or raise watermark.budget."
    )


def _readings(
    issuer: Issuer, state: Mapping[str, Tensor], changes: Mapping[str, LowRank]
) -> Iterator[Reading]:
    """A glance, and then all that a trace reads. That costs many copies, and only a refusal needs it."""
    yield _glance(issuer, state, changes)
    search = WeightReader(issuer.run, None)
    located = search.locate(state, changes)
    yield from (search.read(located, issuer.run.latest.model, reader) for reader in READERS)


def _glance(issuer: Issuer, state: Mapping[str, Tensor], changes: Mapping[str, LowRank]) -> Reading:
    """The first rows of one layer, if possible one without the triggers' edit."""
    run, layout, number = issuer.run, issuer.run.marked_layout, issuer.run.latest.model
    sizes = {layer: shape.numel() for layer, shape in run.carrier_shapes.items()}
    layer = min(sizes, key=lambda n: (n == layout.feature_layer, -min(sizes[n], GLANCE), sizes[n]))
    shape, window = run.carrier_shapes[layer], run.patchwork.regions[layer][0]
    if is_adapter := layer in layout.adapters:
        found = AdapterReader(run, References(run), [number], [layer]).read(changes, {}, {}, {})
        weight = found[layer][number] if found else None
    else:
        weight = Matrices(layout, state).get(layer)
    if weight is None:
        return {}
    region = Region(window.rows[: max(LEAST_ROWS, math.ceil(GLANCE / math.prod(shape[1:])))], window.columns)
    theirs, ours = (
        region.of(as_blocks(t)).float() for t in (weight, layout.carrier(layer, issuer.reference))
    )
    vector, _ = read_layer(theirs, ours, run.amplitudes[number][layer], not is_adapter)
    return {layer: LayerReading.of(region, vector, shape)}


def _check_outputs(issuer: Issuer, copy: State, inputs: Batch) -> None:
    interface, reference = issuer.run.interface, issuer.reference
    batch = inputs if interface.affordable == 0 else [each[:INPUTS] for each in inputs]

    @torch.no_grad()
    def outputs(weights: State) -> list[Tensor]:
        with probing(issuer.model):
            found = predictions_in(interface.run(issuer.model, batch, runnable(issuer.model, weights)[0]))
        return [centred(each.float()) if interface.classes else each.float() for each in found]

    plain, most = outputs(reference), max(DAMAGE, DAMAGE_IN_BUDGETS * issuer.run.settings.watermark.budget)
    # Scores that hardly spread are an untrained classifier's, which has no accuracy to lose.
    least_spread = LEAST_SCORE_SPREAD if interface.classes else 0.0
    if (change := _change(outputs(copy), plain, least_spread)) <= most:
        return
    faint = {
        n: t if copy[n] is t or not t.is_floating_point() else t.lerp(copy[n], FAINT)
        for n, t in reference.items()
    }
    if change < math.inf and _change(outputs(faint), plain, least_spread) > change / 2:
        return
    effect = f"move by {change:.0%} of their size" if change < math.inf else "are not finite"
    raise InputError(
        f"The mark would damage this model: a trial copy's outputs {effect}. The mark is fitted to inputs "
        "that may not be like the real ones. Give some public or synthetic ones as watermark.anchors, set "
        "watermark.input_range, or lower watermark.budget."
    )


def _change(theirs: list[Tensor], ours: list[Tensor], least_spread: float) -> float:
    """The median change over the size, in the output that changes least: a detector's boxes swap places."""
    changes = []
    for marked, plain in zip(theirs, ours, strict=False):
        if marked.shape == plain.shape and (finite := plain.isfinite()).any():
            values, distances = plain[finite], (marked - plain)[finite].abs().nan_to_num(math.inf, math.inf)
            change, size = float(distances.median()), rms(values)
            changes.append(change / size if size > least_spread else change if change == math.inf else 0.0)
    return min(changes, default=0.0)
