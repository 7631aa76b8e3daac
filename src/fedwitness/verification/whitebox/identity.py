"""Whether a suspect is, bit for bit, a model that the ledger records."""

from collections.abc import Mapping

from torch import Tensor

from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State, digest
from fedwitness.verification.loading import LowRank
from fedwitness.verification.whitebox.matrices import plain_name


def identical_copies(
    evidence: Evidence, state: Mapping[str, Tensor], changes: Mapping[str, LowRank]
) -> tuple[list[int], list[str]]:
    """The ledger indices of the copies that the suspect is, bit for bit, and a note."""
    layout, like = evidence.marked_layout, evidence.blank
    factors: State = {}
    for layer, adapter in layout.adapters.items():
        if change := changes.get(plain_name(layout, layout.weight(layer))):
            factors |= {adapter.b: change.stored_up, adapter.a: change.down}
    if any(name not in factors and plain_name(layout, name) not in state for name in like):
        return [], []

    def tensor(name: str) -> Tensor:
        theirs = factors[name] if name in factors else state[plain_name(layout, name)]
        fits = name in factors and theirs.numel() == like[name].numel()
        return (theirs.reshape(like[name].shape) if fits else theirs).to(like[name].dtype)

    found = digest(like, tensor)
    if models := evidence.checkpoints.where(digest=found):
        return [], [f"the suspect is, bit for bit, the unmarked model of round {models[0].round}"]
    exact = [copy.index for copy in evidence.copies.where(digest=found)]
    return exact, [
        f"the suspect is, bit for bit, the copy in line {at + 1} of the ledger" for at in exact[:1]
    ]
