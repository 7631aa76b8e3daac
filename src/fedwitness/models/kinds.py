"""The kinds of matrix that carry a mark, as plain values. Reading a ledger needs these, and not torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LayerKind:
    """All that marking and tracing need to know of a kind of matrix."""

    weights: tuple[str, ...] = ("weight",)  # patterns for its parameters' names
    transposed: bool = False  # the first axis counts inputs, and the second outputs
    stacked: bool = False  # its last two axes are a matrix, and the others count such matrices
    table: bool = False  # each row is looked up, not multiplied
    exposed: bool = False  # every row gets a gradient of its own, so training can reveal the whole code
    has_units: bool = True  # a leaker can reorder and rescale its rows and columns, one by one
    narrow: bool = False  # it has few inputs and data excites them all, so a mark can avoid none
    starts_at_zero: bool = False  # so its own size says nothing of how large a mark may be
    read_whole: bool = False  # its rows are so short that a trace reads them all


DENSE, TRANSPOSED, TABLE = LayerKind(), LayerKind(transposed=True), LayerKind(table=True, exposed=True)
# The two factors of an adapter: `up` carries the code, and `down` is veiled by noise that is never read.
ADAPTER = LayerKind(exposed=True, has_units=False, narrow=True, starts_at_zero=True, read_whole=True)
VEIL = LayerKind(narrow=True)

Form = Literal["plain", "experts", "split B", "split A"]


@dataclass(frozen=True)
class Adapter:
    """A low-rank change to a frozen weight: scale * B @ A, or one such product for each of its `parts`.

    `up` names the factor that carries the code, and `down` the other. Whichever they are, `factors` arranges
    them so that up @ down is the change or its transpose, and `up` has short rows.
    """

    up: str
    down: str
    scale: float
    flipped: bool = False  # `up` is A, as for an embedding, or where B is frozen or stays at the sites
    # With "experts", B's columns take turns among the experts, and A's rows come expert after expert. A
    # split factor is block-diagonal, and holds just its blocks, one below the other.
    form: Form = "plain"
    parts: Annotated[int, Field(ge=1)] = 1
    diagonal: str | None = None  # the name of a vector that stands between the factors
    local: bool = False  # each site trains a `down` of its own, which the server never sees

    @property
    def b(self) -> str:
        """The name of the factor that PEFT calls B."""
        return self.down if self.flipped else self.up

    @property
    def a(self) -> str:
        """The name of the factor that PEFT calls A."""
        return self.up if self.flipped else self.down

    @property
    def blocks(self) -> int:
        """The number of separate products."""
        return 1 if self.form == "split A" else self.parts

    def factors(self, b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        """B and A of any rank, as `up` of (blocks, rows, rank) and `down` of (blocks, rank, width)."""
        up, down = (a, b) if self.flipped else (b, a)
        return self._up_blocks(up), self.down_blocks(down)

    def down_blocks(self, down: Tensor) -> Tensor:
        """The stored `down` as (blocks, rank, width)."""
        return self._b_blocks(down).swapaxes(1, 2) if self.flipped else self._a_blocks(down)

    def as_coded(self, up: Tensor) -> Tensor:
        """The stored `up` with its values in the code's order: the rows of one block after another's."""
        if not self.flipped and self.form != "experts":
            return up
        blocks = self._up_blocks(up)
        return blocks.reshape(-1, blocks.shape[2])

    def as_stored(self, coded: Tensor, shape: Sequence[int]) -> Tensor:
        """Undo `as_coded`."""
        if not self.flipped and self.form != "experts":
            return coded
        blocks = coded.reshape(self.blocks, -1, coded.shape[1])
        return (blocks if self.flipped else blocks.swapaxes(0, 1)).swapaxes(1, 2).reshape(shape)

    def _up_blocks(self, up: Tensor) -> Tensor:
        return self._a_blocks(up).swapaxes(1, 2) if self.flipped else self._b_blocks(up)

    def _b_blocks(self, b: Tensor) -> Tensor:
        if self.form == "experts":
            return b.reshape(len(b), -1, self.parts).swapaxes(1, 2).swapaxes(0, 1)
        return b.reshape(self.blocks, len(b) // self.blocks, -1)

    def _a_blocks(self, a: Tensor) -> Tensor:
        blocks = a.reshape(self.parts, len(a) // self.parts, -1)
        if self.form != "split A":
            return blocks
        on_diagonal = a.new_ones(self.parts).diag()[:, None, :, None]
        return (blocks[:, :, None] * on_diagonal).reshape(1, len(a), -1)
