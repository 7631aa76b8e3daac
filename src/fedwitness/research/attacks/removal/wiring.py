"""Which layers share a set of hidden units, read from the model's graph."""

import operator
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from fedwitness.errors import InputError
from fedwitness.research.attacks.removal.leaker import is_plain

# Operations that treat each unit alone. The first kind also lets a positive factor through.
_HOMOGENEOUS = {
    *(nn.ReLU, nn.LeakyReLU, nn.Identity, nn.Dropout, nn.Dropout2d, torch.relu, "relu", "contiguous"),
    *(functional.relu, functional.leaky_relu, functional.dropout, functional.dropout2d),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
    *(functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d, torch.max_pool2d),
}
_CURVED = {
    *(nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.ReLU6, nn.Hardswish, torch.tanh, torch.sigmoid),
    *(functional.gelu, functional.silu, functional.elu, "tanh", "sigmoid"),
}
_FLATTENING = {nn.Flatten, torch.flatten, "flatten", "view", "reshape"}
_ADDING = {operator.add, operator.iadd, torch.add, "add"}


@dataclass(eq=False)
class Units:
    """Units that must be edited together. A residual stream has several writers."""

    writers: list[str] = field(default_factory=list)  # layers with a row, or a value, for each unit
    readers: list[str] = field(default_factory=list)
    fixed: bool = False  # inputs, outputs, and whatever an unknown operation touches


def hidden_units(model: nn.Module, inputs: Tensor, *, for_scaling: bool = False) -> list[Units]:
    """The model's editable sets of units.

    BatchNorm keeps the order of units, but not their scale. So `for_scaling`, it reads one set and
    writes another.
    """
    try:
        walk = _Walk(fx.symbolic_trace(model), for_scaling)
        with torch.no_grad():
            walk.run(inputs)
    except Exception as error:  # tracing runs the user's forward pass on stand-ins, which can fail in any way
        raise InputError(
            f"The model's units cannot be edited: torch.fx cannot trace it ({error})."
        ) from error
    found = [units for units in dict.fromkeys(walk.units.values()) if units.readers and not units.fixed]
    if not found:
        raise InputError("The model has no hidden units that can be edited without changing its function.")
    return found


class _Walk(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, for_scaling: bool) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.units: dict[fx.Node, Units] = {}
        self._for_scaling = for_scaling
        self._calls = [node.target for node in graph.graph.nodes if node.op == "call_module"]

    def run_node(self, n: fx.Node) -> object:
        value = super().run_node(n)
        # Reading a tensor's size, as in x.view(len(x), -1), does not stop its units from being edited.
        if not isinstance(value, int | torch.Size):
            sources = [source for source in n.all_input_nodes if source in self.units]
            units = self._follow(n, sources, value) if sources and isinstance(value, Tensor) else None
            if units is None:
                for source in sources:
                    self.units[source].fixed = True
            self.units[n] = units or Units(fixed=True)
        return value

    def _follow(self, node: fx.Node, sources: list[fx.Node], value: Tensor) -> Units | None:
        """The units of the node's value, or None if its operation is unknown."""
        name, units, before = str(node.target), self.units[sources[0]], self.env[sources[0]]
        layer = self.module.get_submodule(name) if node.op == "call_module" else None
        operation = node.target if layer is None else type(layer)
        if operation in _HOMOGENEOUS or (operation in _CURVED and not self._for_scaling):
            return units
        if operation in _FLATTENING and value.ndim == 2 and len(value) == len(before):
            return units
        if operation in _ADDING and len(sources) == 2 and before.shape == self.env[sources[1]].shape:
            return self._join(units, self.units[sources[1]])
        if self._calls.count(name) != 1:
            return None
        dense = isinstance(layer, nn.Linear) and value.ndim == 2
        convolves = isinstance(layer, nn.Conv2d) and layer.groups == 1
        normalises = isinstance(layer, _BatchNorm) and layer.affine and layer.track_running_stats
        if normalises and not (units.writers and before.shape[1] == self._width(units)):
            return None
        if normalises and not self._for_scaling:
            units.writers.append(name)
            return units
        if normalises or ((dense or convolves) and is_plain(layer)):
            units.readers.append(name)
            return Units([name])
        return None

    def _width(self, units: Units) -> int:
        return len(self.module.get_parameter(f"{units.writers[0]}.weight"))

    def _join(self, kept: Units, other: Units) -> Units:
        if other is not kept:
            kept.writers += other.writers
            kept.readers += other.readers
            kept.fixed |= other.fixed
            self.units = {node: kept if units is other else units for node, units in self.units.items()}
        return kept
