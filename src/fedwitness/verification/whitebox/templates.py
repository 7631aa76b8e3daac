"""The unmarked values by which a run's layers are found in a suspect."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedwitness.evidence.patches import Patch
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State
from fedwitness.verification.loading import OwnAdapter
from fedwitness.verification.whitebox.matrices import plain_name
from fedwitness.watermark.layout import Layout


def own_adapters(layout: Layout, whole: Mapping[str, Tensor]) -> dict[str, OwnAdapter]:
    """The adapters in a model's whole state_dict, by the merged name of the weight that each changes."""
    return {
        plain_name(layout, layout.weight(layer)): OwnAdapter(
            whole[adapter.b].detach().cpu().flatten(1),
            whole[adapter.a].detach().cpu().flatten(1),
            adapter.scale,
        )
        for layer, adapter in layout.adapters.items()
    }


def as_shown(evidence: Evidence, patches: Mapping[str, Patch], frozen: State) -> State:
    """The whole state_dict as a bundle's checker knows it: zeros, but for these patches and frozen layers."""
    layout = evidence.marked_layout
    whole = evidence.interface.whole(evidence.blank, evidence.blank_base)
    for layer, patch in patches.items():
        # NumPy's zeros take no memory until they are written to.
        coded, name = (
            torch.from_numpy(np.zeros(evidence.carrier_shapes[layer], np.float32)),
            layout.coded(layer),
        )
        patch.region.of(coded).copy_(patch.values)
        whole[name] = layout.as_stored(layer, coded, whole[name].shape)
        if patch.down is not None:
            whole[layout.adapters[layer].down] = patch.down
    return whole | {layout.weight(layer): weight for layer, weight in frozen.items()}
