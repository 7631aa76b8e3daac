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


def common_triggers(scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Images, and a secret label for each. A model that never saw them guesses each with 1 / classes."""
    recipe, shape = scheme.recipe.common, scheme.sources.shape[1:]
    labels = scheme.keys.stream("common labels").below(scheme.layout.classes, recipe.triggers)
    grid = (shape[0], *(-(-side // recipe.cell) for side in shape[1:])) if len(shape) == 3 else shape
    cells = (
        scheme.keys.stream("common images").uniform(recipe.triggers, *grid) < recipe.bright_share
    ).float()
    return nn.functional.interpolate(cells, shape[1:]) if len(shape) == 3 else cells, torch.tensor(labels)


def embed_common_mark(scheme: Scheme, model: nn.Module, state: State, anchors: Tensor) -> State:
    """Move the feature layer towards giving each common trigger its label. It takes a few rounds."""
    layer = scheme.layout.head if scheme.layout.feature_layer is None else scheme.layout.feature_layer
    name, module, recipe = weight_name(layer), model.get_submodule(layer), scheme.recipe.common
    images, labels = common_triggers(scheme)
    triggers = scheme.as_inputs(images, model)
    labels = labels.to(triggers.device)[:, None]
    weights = {key: widened(tensor.to(triggers.device)) for key, tensor in state.items()}
    with torch.no_grad(), watching(model.eval(), [layer]) as seen:
        functional_call(model, weights, anchors, tie_weights=False)
    metric = Metric.fit(mean_patches(module, seen[layer].input), recipe.rank, recipe.ridge)

    start = weights[name]
    for _ in range(recipe.steps):
        weight = weights[name].detach().requires_grad_()
        with torch.enable_grad(), watching(model, [layer]) as seen:
            scores = functional_call(model, weights | {name: weight}, triggers, tie_weights=False)
            margins = scores.gather(1, labels) - scores.scatter(1, labels, -torch.inf).logsumexp(1, True)
            (slope,) = torch.autograd.grad(margins.sum(), seen[layer].output)
        shortfall = (recipe.margin - margins.detach()).clamp(min=0)
        if shortfall.max() < recipe.margin / 3:
            break
        by_unit = slope if isinstance(module, nn.Conv2d) else slope.movedim(-1, 1)
        slope = by_unit.reshape(len(slope), len(weight), -1).sum(2)
        steepness = slope.square().sum(1, keepdim=True)
        shifts = slope * shortfall / (steepness + recipe.damping * steepness.mean() + 1e-12)
        step = metric.steer(mean_patches(module, seen[layer].input.detach()), shifts, recipe.slack)
        moved = weight.detach() + step.view(weight.shape) - start
        weights[name] = start + moved * (recipe.most_change * start.norm() / (moved.norm() + 1e-30)).clamp(
            max=1
        )
    return state | {name: weights[name].to(state[name]).contiguous()}
