"""The matrices of a model that can carry a mark: those of known kinds of layer, and any other trained one."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from torch import Tensor, nn

from fedwitness.errors import InputError
from fedwitness.models.adapters import adapters_of, as_trained, lora_layers, merged_name, survives_merging
from fedwitness.models.kinds import DENSE, TABLE, TRANSPOSED, Adapter, LayerKind
from fedwitness.models.packed import Unpacked
from fedwitness.models.plain import paired

# Where weight normalisation, spectral normalisation and pruning keep the trained tensor behind a weight.
STORED_AS = ("{}", "{}_v", "{}_orig", "parametrizations.{}.original", "parametrizations.{}.original1")
WIDEST_KERNEL = 15  # a longer last axis is a matrix's, and the axes before the last two count matrices


@dataclass(frozen=True)
class Matrix:
    """One weight of one layer."""

    name: str  # its module's if that is of a known kind and the weight is called `weight`, and else its own
    tensor: str  # its name in the state_dict
    module: str | None  # None for a tensor of which only the shape is known
    kind: LayerKind
    adapter: Adapter | None = None  # is trained, and marked, in its place


# A class of another library is given by its name, so that the library need not be installed.
_KINDS: dict[type | str, LayerKind] = {
    **dict.fromkeys([nn.Linear, nn.Bilinear, nn.Conv1d, nn.Conv2d, nn.Conv3d, Unpacked], DENSE),
    **dict.fromkeys([nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d], TRANSPOSED),
    **dict.fromkeys([nn.Embedding, nn.EmbeddingBag], TABLE),
    **dict.fromkeys([nn.RNNBase, nn.RNNCellBase], LayerKind(("weight_[ih][hr]*",))),
    nn.MultiheadAttention: LayerKind(("*_proj_weight",)),
    "transformers.pytorch_utils.Conv1D": TRANSPOSED,
}


def register_layer(
    kind: type[nn.Module], weights: str | Sequence[str] = "weight", *, transposed: bool = False
) -> None:
    """Say which axis of your own layers' weights counts the output units, for runs that start after the call.

    Such weights are marked without it. It helps to trace a leak whose units were reordered. The ledger
    records what was marked, so a verifier needs no such call.

    Args:
        kind: A subclass of `torch.nn.Module`. Its own subclasses count too.
        weights: The names of its parameters of two or more axes, with `*` for any text.
        transposed: Each output unit has a column of the matrix, and not a row.
    """
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"register_layer takes a subclass of torch.nn.Module, not {kind!r}.")
    _KINDS[kind] = LayerKind((weights,) if isinstance(weights, str) else tuple(weights), transposed)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's parameters under all their names, and the weights of a quantised base."""
    unpacked = {f"{path}.weight": m.weight for path, m in model.named_modules() if isinstance(m, Unpacked)}
    return dict(model.named_parameters(remove_duplicate=False)) | unpacked


def matrices_of(model: nn.Module) -> dict[str, Matrix]:
    """Every matrix of a known kind of layer, and every other that is adapted or trained, by its name."""
    weights, pairs = weights_of(model), paired(model)
    found = {matrix.tensor: matrix for matrix in _known(model) if matrix.tensor not in pairs}
    for name, (_, layer) in lora_layers(model).items():
        if name in weights and name not in found:
            is_stack = weights[name].ndim == 3
            inputs_first = is_stack and not getattr(layer, "_did_swap_in_out_features", False)
            found[name] = Matrix(name, name, None, LayerKind(transposed=inputs_first, stacked=is_stack))
    taken, modules = {id(weights[name]) for name in found}, dict(model.named_modules())
    for name, weight in model.named_parameters():
        shape = weight.shape[: -1 if name in pairs else None]
        # A normalisation's scale and shift may have several axes, but are no more a matrix than a bias is.
        is_scale = isinstance(modules[name.rpartition(".")[0]], nn.LayerNorm | nn.RMSNorm)
        if (
            weight.requires_grad
            and id(weight) not in taken
            and not is_scale
            and sum(n > 1 for n in shape) > 1
        ):
            is_stack = weight.ndim > 2 and name not in pairs and shape[-1] > min(WIDEST_KERNEL, shape[0])
            found[name] = Matrix(name, name, None, LayerKind(stacked=is_stack, exposed=True))
    return {matrix.name: matrix for matrix in found.values() if weights[matrix.tensor].numel()}


def as_layers(
    model: nn.Module, matrices: Mapping[str, Matrix], trained: Collection[str]
) -> dict[str, Matrix]:
    """Those matrices as layers. A frozen weight and its trained adapter are one layer.

    A layer goes by its name in the merged model, where the user and the verifier will see it.
    """
    adapters = adapters_of(model)
    if not adapters:
        return dict(matrices)
    # A weight that is trained beside its adapter carries the code itself.
    adapted = {
        name: as_trained(each, model, trained) for name, each in adapters.items() if name not in trained
    }
    return {
        merged_name(matrix.name): replace(matrix, adapter=adapted.get(matrix.tensor))
        for matrix in matrices.values()
        if survives_merging(matrix.tensor)
    }


def _known(model: nn.Module) -> Iterator[Matrix]:
    for path, module in model.named_modules():
        if not (kind := _kind_of(module)):
            continue
        own = {"weight": module.weight} if isinstance(module, Unpacked) else weights_of(module)
        for stored, parameter in own.items():
            forms = ((each, form.format(each)) for each in kind.weights for form in STORED_AS)
            pattern = next((each for each, form in forms if fnmatchcase(stored, form)), None)
            is_own = "." not in stored or stored.startswith("parametrizations.")
            if pattern and is_own and parameter.ndim > 1 and not stored.endswith("_g"):
                tensor = f"{path}.{stored}" if path else stored
                yield Matrix(path if pattern == "weight" else tensor, tensor, path, kind)


def _kind_of(module: nn.Module) -> LayerKind | None:
    for ancestor in type(module).__mro__:
        if kind := _KINDS.get(ancestor) or _KINDS.get(f"{ancestor.__module__}.{ancestor.__name__}"):
            return kind
    return None
