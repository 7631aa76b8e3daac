"""What site 0 of an `OwnApp` does to its copy before it leaks it. Each leak gives the leaked model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedwitness.research.attacks.removal.degrading import noised, pruned, rounded, truncated
from fedwitness.tensors import State
from fedwitness_benchmarks.own_apps import OwnApp

TUNING_EPOCHS = 3  # as many as the shortest federation here has rounds
COALITION = 3


@dataclass(frozen=True)
class AppLeak:
    make: Callable[[OwnApp, Sequence[State]], nn.Module]  # from the copies of the first sites
    members: int = 1
    form: str = "state_dict"  # or "folder", for `save_pretrained`, or a GGUF quantisation


def _as_sent(app: OwnApp, copies: Sequence[State]) -> nn.Module:
    return app.holding(copies[0])


def _mean(app: OwnApp, copies: Sequence[State]) -> nn.Module:
    return app.holding({n: torch.stack([copy[n].float() for copy in copies]).mean(0) for n in copies[0]})


def _tuned(app: OwnApp, copies: Sequence[State], new_head: bool = False) -> nn.Module:
    model = app.holding(copies[0])
    if new_head:
        [each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv3d)][-1].reset_parameters()
    for epoch in range(TUNING_EPOCHS):
        app.fit(model, app.shares[0], epoch)
    return model


def _edited(change: Callable[[Tensor], Tensor], app: OwnApp, copies: Sequence[State]) -> nn.Module:
    return app.holding({name: change(t) if t.ndim > 1 else t for name, t in copies[0].items()})


def _near_public(rank: int, app: OwnApp, copies: Sequence[State]) -> nn.Module:
    """The public starting weights, plus the strongest directions of what the federation added."""
    public = app.model.state_dict()
    return app.holding(
        {n: public[n] + truncated(t - public[n], rank) if t.ndim > 1 else t for n, t in copies[0].items()}
    )


def _merged(app: OwnApp, copies: Sequence[State]) -> nn.Module:
    model: nn.Module = app.holding(copies[0]).merge_and_unload()  # type: ignore[operator]
    return model


def _half_rank(app: OwnApp, copies: Sequence[State]) -> nn.Module:
    state = dict(copies[0])
    for name in (name for name in copies[0] if "lora_A" in name):
        other = name.replace("lora_A", "lora_B")
        basis, factor = torch.linalg.qr(state[other])
        left, sizes, right = torch.linalg.svd(factor @ state[name], full_matrices=False)
        sizes[len(sizes) // 2 :] = 0
        state[other], state[name] = basis @ left * sizes, right
    return app.holding(state)


OF_ANY_MODEL = {
    "as sent": AppLeak(_as_sent),
    "tuned": AppLeak(_tuned),
    "new last layer, tuned": AppLeak(partial(_tuned, new_head=True)),
}
OF_PRETRAINED = OF_ANY_MODEL | {
    **{f"pruned {s:.0%}": AppLeak(partial(_edited, partial(pruned, share=s))) for s in (0.3, 0.6)},
    "noise 0.2": AppLeak(partial(_edited, partial(noised, level=0.2))),
    **{f"{bits} bits": AppLeak(partial(_edited, partial(rounded, bits=bits))) for bits in (8, 5)},
    f"mean of {COALITION}": AppLeak(_mean, COALITION),
    **{f"public + rank {rank}": AppLeak(partial(_near_public, rank)) for rank in (32, 8, 2)},
}
OF_ADAPTERS = {
    "adapter": AppLeak(_as_sent, form="folder"),
    "merged": AppLeak(_merged, form="folder"),
    "GGUF, 8 bits": AppLeak(_merged, form="Q8_0"),
    "GGUF, 4 bits": AppLeak(_merged, form="Q4_0"),
    "tuned": AppLeak(_tuned, form="folder"),
    "rank halved": AppLeak(_half_rank, form="folder"),
    f"mean of {COALITION}": AppLeak(_mean, COALITION, "folder"),
}
