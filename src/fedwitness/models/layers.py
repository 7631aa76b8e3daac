"""The kinds of layer that can carry a mark, and where each keeps its weight matrices."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from torch import nn

from fedwitness.errors import InputError
from fedwitness.models.adapters import adapters_of, merged_name, survives_merging
from fedwitness.models.kinds import DENSE, TABLE, TRANSPOSED, Adapter, LayerKind

# Where weight normalisation, spectral normalisation and pruning keep the trained tensor behind a weight.
STORED_AS = ("{}", "{}_v", "{}_orig", "parametrizations.{}.original", "parametrizations.{}.original1")


@dataclass(frozen=True)
class Matrix:
    """One weight of one layer."""

    name: str  # its module's if the weight is called `weight`, and else its own
    tensor: str  # its name in the state_dict
    module: str
    kind: LayerKind
    adapter: Adapter | None = None  # is trained, and marked, in its place


# A class of another library is given by its name, so that the library need not be installed.
_KINDS: dict[type | str, LayerKind] = {
    **dict.fromkeys([nn.Linear, nn.Bilinear, nn.Conv1d, nn.Conv2d, nn.Conv3d], DENSE),
    **dict.fromkeys([nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d], TRANSPOSED),
    **dict.fromkeys([nn.Embedding, nn.EmbeddingBag], TABLE),
    **dict.fromkeys([nn.RNNBase, nn.RNNCellBase], LayerKind(("weight_[ih][hr]*",))),
    nn.MultiheadAttention: LayerKind(("*_proj_weight",)),
    "transformers.pytorch_utils.Conv1D": TRANSPOSED,
}


def register_layer(
    kind: type[nn.Module], weights: str | Sequence[str] = "weight", *, transposed: bool = False
) -> None:
    """Let your own layers carry the code, in runs that start after the call.

    The ledger records what was marked, so a verifier needs no such call.

    Args:
        kind: A subclass of `torch.nn.Module`. Its own subclasses count too.
        weights: The names of its parameters of two or more axes, with `*` for any text.
        transposed: Each output unit has a column of the matrix, and not a row.
    """
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"register_layer takes a subclass of torch.nn.Module, not {kind!r}.")
    _KINDS[kind] = LayerKind((weights,) if isinstance(weights, str) else tuple(weights), transposed)


def matrices_of(model: nn.Module) -> dict[str, Matrix]:
    """Every weight matrix of a known kind, by its name."""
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
                name = path if pattern == "weight" else tensor
                found[name] = Matrix(name, tensor, path, kind)
    return found


def as_layers(model: nn.Module, names: Iterable[str], trainable: Collection[str]) -> dict[str, Matrix]:
    """The matrices with those names, as layers. A frozen weight and its trained adapter are one layer.

    A layer goes by its name in the merged model, where the user and the verifier will see it.
    """
    matrices, adapters = matrices_of(model), adapters_of(model)
    trained = {module: adapter for module, adapter in adapters.items() if adapter.up in trainable}
    name_of = merged_name if adapters else str
    return {
        name_of(matrix.name): replace(matrix, adapter=trained.get(matrix.module))
        for matrix in map(matrices.__getitem__, names)
        if survives_merging(matrix.tensor)
    }


def _kind_of(module: nn.Module) -> LayerKind | None:
    for ancestor in type(module).__mro__:
        if kind := _KINDS.get(ancestor) or _KINDS.get(f"{ancestor.__module__}.{ancestor.__name__}"):
            return kind
    return None
