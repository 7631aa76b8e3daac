"""The quantised base of QLoRA, with each packed weight as the matrix that it stands for."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fedwitness.models.adapters import lora_layers
from fedwitness.models.running import borrowed


class Unpacked(nn.Module):
    """A frozen linear layer whose weight stays in the CPU's memory, in 16 bits, wherever the model runs.

    A base is quantised because it does not fit on the card. So the weight is in the `state_dict`, but is no
    parameter or buffer, which moving or widening the model would take along.
    """

    def __init__(self, weight: Tensor, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.out_features, self.in_features = weight.shape

    def forward(self, inputs: Tensor) -> Tensor:
        """The backward pass fetches the weight again, or it would keep every layer's."""
        return checkpoint(self._apply_to, inputs, use_reentrant=False, preserve_rng_state=False)

    def _apply_to(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(inputs)
        return nn.functional.linear(inputs, self.weight.to(inputs), bias)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unpacked":
        return Unpacked(self.weight, _copied(self.bias))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        self.weight = state_dict.pop(f"{prefix}weight", self.weight)
        super()._load_from_state_dict(state_dict, prefix, *others)


def unpacked(model: nn.Module) -> nn.Module:
    """Give the model, or a twin with `Unpacked` layers if it has adapters on a quantised base.

    The packed layers themselves are never run: on some CPUs, bitsandbytes rearranges their weights in
    evaluation mode, and then gives no gradients.
    """
    packed = list(filter(_is_packed, model.modules()))
    if not (packed and lora_layers(model)):
        return model
    from peft.utils.integrations import dequantize_module_weight

    def stand_in(layer: Any) -> Unpacked:
        return Unpacked(
            dequantize_module_weight(layer).detach().to("cpu", torch.bfloat16), _copied(layer.bias)
        )

    return borrowed(model, {layer: stand_in(layer) for layer in packed})


def _is_packed(module: nn.Module) -> bool:
    """Whether it is a quantised layer of bitsandbytes or torchao."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return type(weight).__module__.startswith(("bitsandbytes.", "torchao."))


def _copied(bias: Tensor | None) -> nn.Parameter | None:
    return None if bias is None else nn.Parameter(bias.data, bias.requires_grad)
