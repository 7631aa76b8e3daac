"""The update, of those in a room, that does the most to plant a backdoor in the next global model."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedwitness.simulation.adaptive.room import TINY, Room
from fedwitness.simulation.adaptive.trigger_search import loss_of

STRIDE = 1.0  # in radii of the room; from 0.15 to 3, the success was the same


def search_update(
    model: nn.Module, room: Room, share: float, batch: Callable[[], tuple[Tensor, Tensor]], steps: int
) -> Tensor:
    """Search for the best offset from the room's centre. `model` holds the copy sent, and is overwritten.

    The loss is taken where the global model will be if the server keeps `share` of the offset. A model that
    took all of it would learn the backdoor at once, and leave most of the room unused.
    """
    parameters = [each for each in model.parameters() if each.requires_grad]
    start = parameters_to_vector(parameters).detach() + room.centre
    # Steps add up outside the room, so values that the box cuts off leave their part of it to the others.
    wanted = offset = torch.zeros_like(start)
    for _ in range(steps):
        vector_to_parameters(start + share * offset, parameters)
        parts = torch.autograd.grad(loss_of(model, *batch()), parameters, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts])
        wanted = wanted - STRIDE * room.radius * gradient / gradient.norm().clamp(min=TINY)
        offset = room.fitted(wanted)
    return offset
