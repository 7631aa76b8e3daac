"""The paper's hybrid: a mark common to all copies, which shows ownership from labels alone."""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedwitness.models.running import widened
from fedwitness.models.watching import mean_patches, watching
from fedwitness.tensors import State
from fedwitness.watermark.layout import weight_name
from fedwitness.watermark.metric import Metric
from fedwitness.watermark.scheme import Scheme

TRIGGERS = 32
BRIGHT_CELLS = 0.3
MARGIN = 2.0
MAX_STEPS = 10
# Of the layer's norm, in one round. A barely trained model would need many times that, and then diverge.
MAX_CHANGE = 0.5


def common_triggers(scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Images, and a secret label for each. A model that never saw them guesses each with 1 / classes."""
    labels = scheme.keys.stream("common labels").below(scheme.layout.classes, TRIGGERS)
    shape = scheme.sources.shape[1:]
    # Sparse cells of 2 by 2 pixels give unlike features, which take unlike labels far more cheaply.
    grid = (shape[0], -(-shape[1] // 2), -(-shape[2] // 2)) if len(shape) == 3 else shape
    cells = (scheme.keys.stream("common images").uniform(TRIGGERS, *grid) < BRIGHT_CELLS).float()
    return nn.functional.interpolate(cells, shape[1:]) if len(shape) == 3 else cells, torch.tensor(labels)


def embed_common_mark(scheme: Scheme, model: nn.Module, state: State, anchors: Tensor) -> State:
    """Move the feature layer towards giving each common trigger its label. It takes a few rounds."""
    layer = scheme.layout.head if scheme.layout.feature_layer is None else scheme.layout.feature_layer
    name, module = weight_name(layer), model.get_submodule(layer)
    images, labels = common_triggers(scheme)
    triggers = scheme.as_inputs(images, model)
    labels = labels.to(triggers.device)[:, None]
    weights = {key: widened(tensor.to(triggers.device)) for key, tensor in state.items()}
    with torch.no_grad(), watching(model.eval(), [layer]) as seen:
        functional_call(model, weights, anchors, tie_weights=False)
    metric = Metric.fit(mean_patches(module, seen[layer].input), rank=128, ridge=0.02)

    start = weights[name]
    for _ in range(MAX_STEPS):
        weight = weights[name].detach().requires_grad_()
        with torch.enable_grad(), watching(model, [layer]) as seen:
            scores = functional_call(model, weights | {name: weight}, triggers, tie_weights=False)
            margins = scores.gather(1, labels) - scores.scatter(1, labels, -torch.inf).logsumexp(1, True)
            (slope,) = torch.autograd.grad(margins.sum(), seen[layer].output)
        shortfall = (MARGIN - margins.detach()).clamp(min=0)
        if shortfall.max() < MARGIN / 3:
            break
        by_unit = slope if isinstance(module, nn.Conv2d) else slope.movedim(-1, 1)
        slope = by_unit.reshape(len(slope), len(weight), -1).sum(2)
        steepness = slope.square().sum(1, keepdim=True)
        shifts = slope * shortfall / (steepness + 0.1 * steepness.mean() + 1e-12)
        step = metric.steer(mean_patches(module, seen[layer].input.detach()), shifts, slack=0.01)
        moved = weight.detach() + step.view(weight.shape) - start
        weights[name] = start + moved * (MAX_CHANGE * start.norm() / (moved.norm() + 1e-30)).clamp(max=1)
    return state | {name: weights[name].to(state[name]).contiguous()}
