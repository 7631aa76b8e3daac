"""Each client's running total of riders, for a strategy that adds them up from round to round.

SCAFFOLD's server does, with the changes to its clients' controls. Noise on each change would pile up there,
and push the model the same way in every round. So the total gets the noise, and the strategy sees its change.
"""

from pathlib import Path

import torch
from flwr.app import ArrayRecord
from torch import Tensor

from fedwitness.flower.records import from_record, to_record
from fedwitness.tensors import State
from fedwitness.wrappers.spool import Spool

SAMPLE = 8192  # values: many more than a round has clients
LEAST_KEPT = 0.95  # of the last round's riders. Momentum keeps less, and so forgets old noise by itself.


class Totals:
    """Keeps the totals, until the strategy shows that it does not add up. Unless `allowed`, it keeps none."""

    def __init__(self, folder: Path, allowed: bool) -> None:
        self._folder = folder
        self._adds_up: bool | None = None if allowed else False
        self._totals: dict[str, tuple[ArrayRecord, ArrayRecord]] = {}  # as replied, and as shown
        self._samples: list[Tensor] = []  # of the last round: what was sent, and then each reply as shown

    def begin(self, sent: State) -> None:
        """Learn from a round's outgoing riders whether they keep the last round's. All of that is public."""
        if self._adds_up is not None:
            return
        now, before = _sample(sent), self._samples
        if len(before) > 1 and before[0].any():
            fits = all(each.shape == now.shape for each in before) and len(now) > len(before)
            shares = torch.linalg.lstsq(torch.stack(before, 1), now[:, None]).solution if fits else None
            self._adds_up = shares is not None and bool(shares[0] > LEAST_KEPT)
            self._totals = self._totals if self._adds_up else {}
        self._samples = [now]

    def to_noise(self, client: str, replied: State) -> State:
        """The values that are to be clipped and noised for this reply."""
        return added(replied, self._of(client)[0]) if self._adds_up else replied

    def to_show(self, client: str, replied: State, noised: State) -> State:
        """What the strategy gets in the reply, once `to_noise` has become `noised`."""
        if self._adds_up is False:
            return noised
        total, seen = self._of(client)
        shown = added(noised, seen, -1) if self._adds_up else noised
        spool = Spool(self._folder)
        total, seen = added(replied, total), added(shown, seen)
        self._totals[client] = spool.keep(to_record(total)), spool.keep(to_record(seen))
        self._samples += [] if self._adds_up else [_sample(shown)]
        return shown

    def _of(self, client: str) -> tuple[State, State]:
        total, seen = self._totals.get(client, (ArrayRecord(), ArrayRecord()))
        return from_record(total), from_record(seen)


def added(tensors: State, earlier: State, sign: int = 1) -> State:
    """The tensors, plus or minus those of `earlier` that have the same key and shape."""
    same = (key for key, each in tensors.items() if key in earlier and earlier[key].shape == each.shape)
    return tensors | {key: tensors[key] + sign * earlier[key].real.to(tensors[key].dtype) for key in same}


def _sample(tensors: State) -> Tensor:
    real = [each for each in tensors.values() if each.is_floating_point()]
    step = sum(each.numel() for each in real) // SAMPLE | 1
    return torch.cat([torch.zeros(0), *(each.flatten()[::step] for each in real)]).double()
