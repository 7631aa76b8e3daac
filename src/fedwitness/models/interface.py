"""What a model takes, returns and shares. The rest of fedwitness learns that from here alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.rnn import PackedSequence

from fedwitness.models.evaluation import device_of, dtype_of
from fedwitness.models.watching import outputs_of
from fedwitness.tensors import State, as_real

Batch = Sequence[Tensor]  # one tensor for each of an interface's inputs, with the examples along axis 0

PLACE = "tensor at"  # stands in a stored call for the tensor with that place in the batch
FORM = "made as"  # and this for what is made of several tensors, or of one that is no batch


@dataclass(frozen=True)
class Input:
    """One of the tensors that a model takes."""

    name: str
    dtype: str
    shape: tuple[int, ...]  # of one example
    vocabulary: int | None = None  # for token ids: how many the model knows


@dataclass(frozen=True)
class Interface:
    """How a model is called, and what it shares. The ledger records it, so it has no value of the example."""

    inputs: tuple[Input, ...]
    arguments: list[Any] = field(default_factory=lambda: [{PLACE: 0}])
    keywords: dict[str, Any] = field(default_factory=dict)
    # For a classifier, which takes one real tensor and returns one row of scores for each example. Else 0.
    classes: int = 0
    affordable: int | None = None  # the most examples to run at once; 0 if only the user's own batch will do
    value_range: tuple[float, float] | None = None  # round numbers about a real input that leaves [0, 1]
    tensors: tuple[str, ...] = ()  # all of the state_dict's names, if messages hold only some of them
    aliases: dict[str, str] = field(default_factory=dict)  # for each further name of a tensor, its first
    narrow: dict[str, str] = field(default_factory=dict)  # the type of each shared half-precision tensor
    complex: tuple[str, ...] = ()  # the tensors that are complex in messages, and pairs of reals in the run
    # The modules whose outputs stand in for the model's, if those are labels, or what a threshold let by.
    heads: tuple[str, ...] = ()
    written: tuple[str, ...] = ()  # the tensors that the model changes as it runs, even in evaluation mode
    unknown_range: bool = False  # whether nobody said what range a classifier's inputs have
    unconfirmed: bool = False  # whether `classes` was inferred from shapes alone

    @classmethod
    def of_classifier(cls, input_shape: Sequence[int], classes: int) -> Self:
        """The interface of a model that takes one float32 tensor and returns class scores."""
        return cls((Input("input", "float32", tuple(input_shape)),), classes=classes)

    @property
    def takes_images(self) -> bool:
        """Whether the model is a classifier of images."""
        return bool(self.classes) and len(self.inputs[0].shape) == 3

    def run(self, model: nn.Module, batch: Batch, weights: Mapping[str, Tensor] | None = None) -> Any:
        """The model's output or its `heads`', with `weights` in place of its own where they are given."""
        arguments, keywords = self.call(self.fitted(model, batch))
        if self.written:
            held = model.state_dict() | dict(weights or {})
            weights = {**(weights or {}), **{n: held[n].clone() for n in self.written if held[n] is not None}}
        with outputs_of(model, self.heads) as heads:
            if weights is None:
                output = model(*arguments, **keywords)
            else:
                weights = self.with_aliases(weights)
                output = functional_call(model, weights, arguments, keywords, tie_weights=False)
        return [torch.cat(calls) for calls in heads.values()] if self.heads else output

    def fitted(self, model: nn.Module, batch: Batch) -> list[Tensor]:
        """The batch on the model's device, with real values in its precision."""
        return [t.to(device_of(model), dtype_of(model) if t.is_floating_point() else None) for t in batch]

    def call(self, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The model's positional and keyword arguments for the batch."""

        def filled(value: Any) -> Any:
            if isinstance(value, dict) and FORM in value:
                return _made(value[FORM], filled(value["parts"]))
            if isinstance(value, dict):
                return batch[value[PLACE]] if PLACE in value else {k: filled(v) for k, v in value.items()}
            return [filled(each) for each in value] if isinstance(value, list) else value

        return tuple(filled(self.arguments)), filled(self.keywords)

    def with_aliases(self, state: Mapping[str, Tensor]) -> State:
        """The state with each tied tensor under all its names."""
        return {**state, **{alias: state[first] for alias, first in self.aliases.items() if first in state}}

    def whole(self, shared: State, base: State) -> State:
        """The model's state_dict, from the tensors that messages hold and from the rest."""
        state = self.with_aliases(base | shared)
        return {name: state[name] for name in self.tensors or shared}

    def as_pairs(self, state: Mapping[str, Tensor]) -> State:
        """A message's state as the run holds it, with pairs of reals for the model's complex tensors."""
        return {name: as_real(t) if name in self.complex else t for name, t in state.items()}

    def as_complex(self, state: State) -> State:
        """The run's state as the model holds it."""
        return state | {n: torch.view_as_complex(state[n].contiguous()) for n in self.complex if n in state}

    def as_held(self, state: State) -> State:
        """The state, rounded as a client's half-precision model would hold it. The types stay."""
        narrowed = {name: state[name].to(getattr(torch, dtype)) for name, dtype in self.narrow.items()}
        return state | {name: tensor.to(state[name].dtype) for name, tensor in narrowed.items()}


def _made(form: str, parts: list[Any]) -> Any:
    """Put together what `taken_apart` gave."""
    if form == "scalar":
        return parts[0][0]
    if form == "packed":
        return PackedSequence(parts[0], parts[1].cpu(), *parts[2:])
    sparse = torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()
    return sparse.to_sparse(layout=getattr(torch, form))


def taken_apart(value: Any) -> tuple[str, list[Any]] | None:
    """The form and the plain parts of a packed sequence, a sparse tensor or a scalar. None for all else."""
    if isinstance(value, PackedSequence):
        return "packed", list(value)
    if isinstance(value, Tensor) and value.layout != torch.strided:
        sparse = value.to_sparse_coo().coalesce()
        return str(value.layout).removeprefix("torch."), [sparse.indices(), sparse.values(), value.shape]
    return ("scalar", [value[None]]) if isinstance(value, Tensor) and not value.ndim else None
