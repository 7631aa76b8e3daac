"""The kinds of layer that can carry a mark, and where each keeps its weight matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from fedwitness.errors import InputError

# Where weight normalisation, spectral normalisation and pruning keep the trained tensor behind a weight.
STORED_AS = ("{}", "{}_v", "{}_orig", "parametrizations.{}.original", "parametrizations.{}.original1")


@dataclass(frozen=True)
class LayerKind:
    weights: tuple[str, ...] = ("weight",)  # patterns for its parameters' names
    transposed: bool = False  # the first axis counts inputs, and the second outputs
    table: bool = False  # each row is looked up, not multiplied


@dataclass(frozen=True)
class Matrix:
    """One weight of one layer."""

    tensor: str  # its name in the state_dict
    module: str
    kind: LayerKind


# A class of another library is given by its name, so that the library need not be installed.
_KINDS: dict[type | str, LayerKind] = {
    **dict.fromkeys([nn.Linear, nn.Bilinear, nn.Conv1d, nn.Conv2d, nn.Conv3d], LayerKind()),
    **dict.fromkeys([nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d], LayerKind(transposed=True)),
    **dict.fromkeys([nn.Embedding, nn.EmbeddingBag], LayerKind(table=True)),
    **dict.fromkeys([nn.RNNBase, nn.RNNCellBase], LayerKind(("weight_[ih][hr]*",))),
    nn.MultiheadAttention: LayerKind(("*_proj_weight",)),
    "transformers.pytorch_utils.Conv1D": LayerKind(transposed=True),
}


def register_layer(
    kind: type[nn.Module], weights: str | Sequence[str] = "weight", *, transposed: bool = False
) -> None:
    """Let modules of this class, and of its subclasses, carry the code in runs that start from now on.

    `weights` names its parameters of two or more axes, with `*` for any text. Each has a row for each output
    unit, or with `transposed` a column. The ledger records what was marked, so a verifier needs no such call.
    """
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"register_layer takes a subclass of torch.nn.Module, not {kind!r}.")
    _KINDS[kind] = LayerKind((weights,) if isinstance(weights, str) else tuple(weights), transposed)


def matrices_of(model: nn.Module) -> dict[str, Matrix]:
    """Every weight matrix of a known kind. One called `weight` goes by its module's name."""
    found = {}
    for path, module in model.named_modules():
        if not (kind := _kind_of(module)):
            continue
        for stored, parameter in module.named_parameters(remove_duplicate=False):
            forms = ((each, form.format(each)) for each in kind.weights for form in STORED_AS)
            pattern = next((each for each, form in forms if fnmatchcase(stored, form)), None)
            is_own = "." not in stored or stored.startswith("parametrizations.")
            if pattern and is_own and parameter.ndim > 1 and not stored.endswith("_g"):
                tensor = f"{path}.{stored}" if path else stored
                found[path if pattern == "weight" else tensor] = Matrix(tensor, path, kind)
    return found


def _kind_of(module: nn.Module) -> LayerKind | None:
    for ancestor in type(module).__mro__:
        if kind := _KINDS.get(ancestor) or _KINDS.get(f"{ancestor.__module__}.{ancestor.__name__}"):
            return kind
    return None
