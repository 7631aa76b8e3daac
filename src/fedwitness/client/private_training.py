"""One round of DP-SGD, on Opacus, and whether a model can take it.

The weights come from the server, so nothing here may rely on their being sane. Each example therefore goes
through the model alone, under `vmap`: then no weights can let one example change another's gradient.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedwitness.client.optimizers import Optimizer
from fedwitness.client.training import add_proximal_term, seeded
from fedwitness.data import as_inputs
from fedwitness.errors import InputError
from fedwitness.models.evaluation import device_of
from fedwitness.models.outputs import tensors_in
from fedwitness.randomness import SecretRandom, rounded_noise, uniform_noise
from fedwitness.settings.task import TrainingSettings
from fedwitness.tensors import size_in_bytes

# Of the examples' gradients held at once. On a CPU, more would leave the cache, and be paged in afresh.
HELD_BYTES = {"cpu": 24 << 20, "cuda": 512 << 20}
MOST_HELD = 256  # examples, which bounds the activations of a small model
GRID = 2**24  # steps to one clip, in which the sum and its noise are whole numbers
FLOAT_ERROR = 1e-3  # relative: the clip's margin for float32 norms and sums
FIX = (
    "The operator can give a model.factory that returns opacus.validators.ModuleValidator.fix(model), which "
    'puts GroupNorm in place of BatchNorm, or model.name = "small-cnn", "mlp" or "softmax".'
)


class UnfitModel(InputError):
    """Why DP-SGD cannot train a model, and the fix."""

    def __init__(self, what: str, fix: str) -> None:
        super().__init__(f"{what} {fix}")
        self.what, self.fix = what, fix


class PrivateGradients:
    """Gives a model's parameters the sum of some examples' clipped gradients, under secret noise."""

    def __init__(self, model: nn.Module, clip: float, noise_multiplier: float) -> None:
        from fedwitness.privacy._opacus import DPOptimizer  # slow to import

        self._model, self._device = model, device_of(model)
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._unit, self._deviation = clip / GRID, noise_multiplier * GRID
        rounding = math.sqrt(sum(p.numel() for p in self.parameters.values())) / GRID
        # Only its clipping is used. Its own noise is floats from a generator with a seed of 32 bits.
        self._clipper = DPOptimizer(
            torch.optim.SGD(self.parameters.values()),
            noise_multiplier=0,
            max_grad_norm=clip * (1 - FLOAT_ERROR - rounding),
            expected_batch_size=None,
            loss_reduction="sum",
        )
        held = HELD_BYTES[self._device.type] // size_in_bytes(self.parameters)
        self._held = min(max(held, 1), MOST_HELD)

    def set(self, x: Tensor, y: Tensor, rows: Tensor, divisor: float) -> None:
        """Set each parameter's `grad` to the noised sum over those rows, over `divisor`."""
        self._clipper.zero_grad(set_to_none=True)
        for part in rows.tensor_split(math.ceil(len(rows) / self._held)) if len(rows) else ():
            for parameter, gradients in self._of_each(x[part], y[part]):
                # A server could make one example's gradient overflow, and see in the sum that it is there.
                is_finite = gradients.sum().isfinite()
                vars(parameter)["grad_sample"] = gradients if is_finite else gradients.nan_to_num(0, 0, 0)
            self._clipper.clip_and_accumulate()
        for parameter in self.parameters.values():
            # The last bits of a sum of floats would tell which numbers were added.
            total = rounded_noise(parameter.shape, self._deviation).to(self._device)
            if (summed := vars(parameter)["summed_grad"]) is not None:
                total += summed.div(self._unit).round_().long()
            parameter.grad = total.to(parameter.dtype).mul_(self._unit / divisor)

    def close(self) -> None:
        """Take the gradients, and Opacus's attributes, off the parameters."""
        self._clipper.zero_grad(set_to_none=True)
        for parameter in self.parameters.values():
            del vars(parameter)["grad_sample"], vars(parameter)["summed_grad"]

    def _of_each(self, x: Tensor, y: Tensor) -> Iterator[tuple[nn.Parameter, Tensor]]:
        def loss(weights: dict[str, Tensor], example: Tensor, label: Tensor) -> Tensor:
            # Any auxiliary scores come after the main ones.
            scores = next(tensors_in(torch.func.functional_call(self._model, weights, example[None])))
            return cross_entropy(scores.reshape(1, -1), label[None])

        weights = {name: parameter.detach() for name, parameter in self.parameters.items()}
        inputs = as_inputs(x.to(self._device)).to(next(iter(weights.values())).dtype)
        of_each = torch.vmap(torch.func.grad(loss), in_dims=(None, 0, 0), randomness="different")
        with seeded(SecretRandom().getrandbits(63), self._device), torch.no_grad():  # for dropout
            gradients = of_each(weights, inputs, y.to(self._device, torch.int64))
        return ((parameter, gradients[name]) for name, parameter in self.parameters.items())


def train_privately(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    settings: TrainingSettings,
    *,
    clip: float,
    noise_multiplier: float,
    rate: float,
    steps: int,
    expected_batch: float,
) -> None:
    """Train in place for `steps` steps, each of which every example joins on a secret coin of chance `rate`.

    `settings` give the optimiser. No seed reaches the coins, the noise or dropout.
    """
    model.train()
    gradients = PrivateGradients(model, clip, noise_multiplier)
    parameters = list(gradients.parameters.values())
    optimizer = Optimizer(parameters, settings)
    received = [p.detach().clone() for p in parameters] if settings.proximal_mu else []
    try:
        for _ in range(steps):
            gradients.set(x, y, (uniform_noise(y.shape) < rate).nonzero()[:, 0], expected_batch)
            add_proximal_term(parameters, received, settings.proximal_mu)
            optimizer.step()
    finally:
        gradients.close()


def check_private_model(model: nn.Module, input_shape: tuple[int, ...]) -> None:
    """Raise UnfitModel unless DP-SGD can train the model. It reads no data."""
    from fedwitness.privacy._opacus import ModuleValidator  # slow to import

    model.train()
    trained = {
        name: layer
        for name, layer in model.named_modules()
        if any(p.requires_grad for p in layer.parameters(recurse=False))
    }
    refused = [
        f"{name} ({type(layer).__name__})"
        for name, layer in trained.items()
        if (validate := ModuleValidator.VALIDATORS.get(type(layer))) and validate(layer)
    ]
    if refused:
        more = f" and {len(refused) - 1} more" * (len(refused) > 1)
        raise UnfitModel(f"Opacus cannot train the layer {refused[0]}{more} privately.", FIX)
    dtypes = {p.dtype for p in model.parameters() if p.requires_grad}
    if not dtypes or dtypes - {torch.float32, torch.float64}:
        raise UnfitModel(
            "Private training needs parameters that train, in float32 or float64.",
            "The operator can have model.factory return model.float().",
        )
    gradients = PrivateGradients(model, 1, 1)
    try:
        gradients.set(torch.zeros(2, *input_shape), torch.zeros(2), torch.arange(2), 2)
    except Exception as error:  # the model is the user's code
        raise UnfitModel(
            f"The model cannot take each example alone, as private training needs: {error!r:.200}",
            "The operator can change its forward pass so that it neither updates a buffer, as BatchNorm "
            "does, nor calls .item(), nor branches on a value. Use opacus.layers.DPRNN in place of nn.RNN, "
            "and no sparse or max_norm in an Embedding.",
        ) from error
    finally:
        gradients.close()
