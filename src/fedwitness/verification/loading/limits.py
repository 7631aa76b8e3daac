"""How much one suspect may make us read, unpack and walk."""

from collections.abc import Mapping

from torch import Tensor

from fedwitness.errors import InputError

MIB = 2**20
MAX_BYTES = 8192 * MIB
MAX_INDEX_BYTES = 16 * MIB  # a shard index or a safetensors header
MAX_DEPTH = 40
MAX_NAME = 512
MAX_DIMENSIONS = 8


class Allowance:
    def __init__(self, limit: int, unit: str) -> None:
        self.limit = limit
        self.unit = unit
        self.spent = 0

    def spend(self, amount: int = 1) -> None:
        self.spent += amount
        if self.spent > self.limit:
            raise InputError(f"it is too large: the limit for this model is {self.limit:,} {self.unit}.")


class Budget:
    """Room for wider layers, float64, optimiser state and further copies, in proportion to the model."""

    def __init__(self, template: Mapping[str, Tensor]) -> None:
        size = min(MAX_BYTES, 64 * MIB + 32 * 4 * sum(tensor.numel() for tensor in template.values()))
        self.file_bytes = Allowance(size, "bytes on disk")
        self.unpacked_bytes = Allowance(size, "bytes after decompression")
        self.values = Allowance(size // 4, "tensor values")
        self.tensors = Allowance(10_000 + 32 * len(template), "tensors")
        self.fields = Allowance(1_000_000 + 2_000 * len(template), "pickle instructions or ONNX fields")
        self.visits = Allowance(
            250_000 + 500 * len(template), "containers and objects, counting shared ones at each use"
        )
