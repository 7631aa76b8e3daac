"""The images on which a run's marks are kept faint."""

import safetensors.torch
import torch
from torch import Tensor

from fedwitness.evidence import paths
from fedwitness.evidence.reading import Evidence
from fedwitness.watermark.images import make_anchors

ANCHORS = 384


def anchors_of(run: Evidence, *, made_only: bool = False) -> Tensor:
    """The operator's anchors, if any, and made-up ones. An export holds none of the former."""
    made = make_anchors(run.keys, ANCHORS, run.start.input_shape)
    if made_only or paths.ANCHORS not in run.start.files:
        return made
    given = safetensors.torch.load(run.fixed_file(paths.ANCHORS))["anchors"]
    return torch.cat([given / 255, made])[: max(ANCHORS, len(given) + ANCHORS // 3)]
