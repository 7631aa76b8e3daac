"""The paper's hybrid: a mark common to all copies, which shows ownership from labels alone."""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedwitness.tensors import State
from fedwitness.watermark.layout import mean_patches, watching, weight_name
from fedwitness.watermark.metric import Metric
from fedwitness.watermark.scheme import Scheme

TRIGGERS = 32
MARGIN = 3.0
MAX_STEPS = 20


def common_triggers(scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Images, and a secret label for each. A model that never saw them guesses each with 1 / classes."""
    labels = scheme.keys.stream("common labels").below(scheme.layout.classes, TRIGGERS)
    return scheme.assorted_triggers("common", TRIGGERS), torch.tensor(labels)


def embed_common_mark(scheme: Scheme, model: nn.Module, state: State, anchors: Tensor) -> State:
    """Move the feature layer until every common trigger has its label. A marked model needs little."""
    layer = scheme.layout.head if scheme.layout.feature_layer is None else scheme.layout.feature_layer
    name, module = weight_name(layer), model.get_submodule(layer)
    images, labels = common_triggers(scheme)
    triggers = scheme.as_inputs(images, model)
    labels = labels.to(triggers.device)[:, None]
    weights = {key: tensor.to(triggers.device) for key, tensor in state.items()}
    with torch.no_grad(), watching(model.eval(), [layer]) as seen:
        functional_call(model, weights, scheme.as_inputs(anchors, model), tie_weights=False)
    metric = Metric.fit(mean_patches(module, seen[layer].input), rank=128, ridge=0.02)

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
        weights[name] = weight.detach() + step.view(weight.shape)
    return state | {name: weights[name].cpu().contiguous()}
