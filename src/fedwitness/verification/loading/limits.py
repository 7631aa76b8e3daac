"""How much one suspect may make us read, unpack and walk."""

import math
from collections.abc import Iterable

import psutil

from fedwitness.errors import InputError
from fedwitness.verification.loading.stored import Tensors

MIB = 2**20
MAX_INDEX_BYTES = 16 * MIB  # of a shard index or a header: at 150 bytes a tensor, 100,000 tensors
MAX_FILES = 1000  # shards, or entries of a folder: the largest public models have a few hundred
MAX_DEPTH = 40  # pickled models nest about 20 deep, and our walk must stay within Python's recursion limit
MAX_NAME = 512  # real names stay under 200 characters, with every wrapper's prefix
MAX_DIMENSIONS = 8  # a Conv3d weight has 5, and a block-sparse one a few more
# Two copies in float64, each with Adam's two moments, take 12 times the model. The rest is for wider layers.
_ROOM = 32
_BASE_BYTES = 64 * MIB  # for what does not shrink with the model, such as a tokeniser or a training log


class Allowance:
    """A limit on one resource, and how much of it is spent."""

    def __init__(self, limit: int, unit: str) -> None:
        self.limit = limit
        self.unit = unit
        self.spent = 0

    def spend(self, amount: int = 1) -> None:
        """Count the amount. Raises InputError once the limit is passed."""
        self.spent += amount
        if self.spent > self.limit:
            raise InputError(f"it is too large: the limit for this model is {self.limit:,} {self.unit}.")


class Budget:
    """One suspect's allowances. They leave room for wider layers, float64, optimiser state and copies."""

    def __init__(self, template: Tensors) -> None:
        size = _BASE_BYTES + _ROOM * 4 * sum(tensor.size for tensor in template.values())
        self.file_bytes = Allowance(size, "bytes on disk")
        # Parsing a format that cannot be read in parts holds its bytes up to three times over.
        memory = min(size, psutil.virtual_memory().total // 4)
        self.held_bytes = Allowance(memory, "bytes in memory, after decompression")
        self.values = Allowance(size // 4, "tensor values")
        # In these three, the fixed part is for a trainer's own objects, and costs a few seconds at most.
        self.tensors = Allowance(10_000 + _ROOM * len(template), "tensors")
        # A pickled tensor takes about 30 instructions and 8 containers, and its module as many again.
        self.fields = Allowance(1_000_000 + 2_000 * len(template), "pickle instructions or header fields")
        self.visits = Allowance(
            250_000 + 500 * len(template), "containers and objects, counting shared ones at each use"
        )

    def pay_for(self, shape: Iterable[int]) -> None:
        """Spends a tensor's values. An empty one pays for its other axes, along which work may be done."""
        self.values.spend(math.prod(filter(None, shape)))
