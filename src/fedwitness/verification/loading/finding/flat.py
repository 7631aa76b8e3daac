"""Cut up a vector that holds many tensors end to end, as `parameters_to_vector`, FSDP and DeepSpeed make."""

from collections.abc import Iterator

import scipy  # which loads a subpackage on first use: a server seldom needs this large one
from torch import Tensor

from fedwitness.verification.loading.finding.lines import Effort
from fedwitness.verification.loading.finding.template import Template, known_values
from fedwitness.verification.loading.finding.views import readable
from fedwitness.verification.loading.stored import Stored, Tensors

_PROBE = 512  # of a matrix's first values, whose signs are looked for
_SIGMAS, _LEAST_ALIKE = 7, 0.4  # chance reaches neither in a billion places
_AS_GOOD = 0.8  # of the best fit: the first such place is taken, as blocks may be clones of one another
_WINDOW = 1 << 16  # places to try at once: the next matrix usually follows after a few biases
_COST = 32  # of one place, in cosines


def unflattened(template: Template, tensors: Tensors, effort: Effort) -> Tensors:
    """The tensors, with each long vector replaced by those of ours that lie in it, under our names."""
    result: Tensors = {}
    longest = max((t.size for name, t in template.floats.items() if name not in template.matrices), default=0)
    for name, tensor in tensors.items():
        is_long = (
            tensor.ndim == 1 and tensor.size > max(4 * longest, _PROBE) and tensor.dtype.is_floating_point
        )
        values = readable(tensor) if is_long and effort.left > 0 else None
        parts = {} if values is None else dict(_parts(template, values, effort))
        result |= {f"{name}.{own}": Stored.of(part) for own, part in parts.items()} or {name: tensor}
    return result


def _parts(template: Template, values: Tensor, effort: Effort) -> Iterator[tuple[str, Tensor]]:
    end, between = 0, dict[str, Stored]()

    def cut(tensors: Tensors, start: int, stop: int) -> Iterator[tuple[str, Tensor]]:
        if sum(sizes := [tensor.size for tensor in tensors.values()]) == stop - start and sizes:
            for (name, tensor), part in zip(tensors.items(), values[start:stop].split(sizes), strict=True):
                yield name, part.view(tensor.shape)

    for name, tensor in template.floats.items():
        start = _start(tensor, values, end, effort) if name in template.matrices else None
        if start is None:
            between[name] = tensor
            continue
        yield from cut(between, end, start)
        end, between = start + tensor.size, {}
        yield from cut({name: tensor}, start, end)
    if end:
        yield from cut(between, end, len(values))


def _start(matrix: Stored, values: Tensor, first: int, effort: Effort) -> int | None:
    """Where the matrix begins in `values`, looking from `first` on and then from the start."""
    last = len(values) - matrix.size
    if last < 0 or (ours := known_values(matrix)) is None:
        return None
    skipped = int(
        (ours := ours.flatten()).ne(0).byte().argmax()
    )  # a padding token's row, or what is not known
    probe = ours[skipped:][:_PROBE].sign().float()
    for low in (*range(first, last + 1, _WINDOW), *range(0, min(first, last + 1), _WINDOW)):
        signs = (
            values[low + skipped : min(low + _WINDOW, last + 1) + skipped + len(probe) - 1]
            .sign()
            .float()
            .nan_to_num()
        )
        if not effort.allows(_COST * max(len(signs), _PROBE * 16)):
            break
        count = float(probe.abs().sum() * signs.abs().mean())  # of the products that are not zero
        sums = scipy.signal.oaconvolve(signs.numpy(), probe.flip(0).numpy(), "valid")
        if sums.max() > max(min(_SIGMAS * count**0.5, 0.75 * count), _LEAST_ALIKE * count, 32):
            return low + int((sums > _AS_GOOD * sums.max()).argmax())
    return None
