"""How many workers can share a GPU. Ray's fractions only schedule; they do not limit memory."""

import copy

import torch
from torch import Tensor, nn

from fedwitness.client.training import RESIDENT_BYTES
from fedwitness.models.evaluation import BATCH_SIZE as EVALUATION_BATCH

GIB = 1 << 30
CUDA_CONTEXT_BYTES = GIB  # kernels and library workspaces, which every process pays for
DEFAULT_WORKER_BYTES = 2 * GIB
WORKERS_SHARE = 0.7  # of a card's free memory; the server marks and evaluates in the rest
WEIGHT_COPIES = 6  # weights, gradients, Adam's two moments and its scratch, FedProx's anchor
ALLOCATOR_SLACK = 2


def worker_bytes(model: nn.Module, input_shape: tuple[int, ...], batch_size: int) -> int:
    """A generous estimate of one worker's GPU memory, from a small forward pass on the CPU."""
    model = copy.deepcopy(model).requires_grad_(True)  # a frozen backbone has activations too
    weights = {p.untyped_storage().data_ptr(): p.nbytes for p in model.parameters()}
    activations: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            activations[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.eval()(torch.zeros(2, *input_shape))
    training = sum(activations.values()) * batch_size
    evaluation = 3 * max(activations.values(), default=0) * EVALUATION_BATCH  # a few layers at a time
    needed = WEIGHT_COPIES * sum(weights.values()) + max(training, evaluation) // 2
    return CUDA_CONTEXT_BYTES + RESIDENT_BYTES + ALLOCATOR_SLACK * needed


def workers_that_fit(free_bytes: int, bytes_each: int) -> int:
    """Count the workers that fit in a GPU's free memory: at least one."""
    return max(1, int(free_bytes * WORKERS_SHARE) // bytes_each)


def free_bytes(card: int) -> int:
    """Give a GPU's free memory."""
    return torch.cuda.mem_get_info(card)[0]
