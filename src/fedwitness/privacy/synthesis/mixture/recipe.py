"""The method's tuning. It changes what the images are worth, never the privacy they keep.

The values are tuned on MNIST and Fashion-MNIST: see `bench synthesis-tuning`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class MixtureRecipe:
    """The mixture's stages, priors and rendering."""

    # Voting
    shard_size: int = 1
    dimension: int = 256  # basis images that a vote is about
    top_k_share: float = 0.5
    threshold: float = 0.0  # tallies under this many sigmas are dropped
    # Learning. A stage is (its share of the final number of fakes, its queries).
    stages: tuple[tuple[float, int], ...] = ((0.0, 2), (0.25, 4), (1.0, 10))
    voters_per_fake: float = 60.0  # at a total noise multiplier of 1; more noise needs more in proportion
    step: float = 1.2
    forgetting: float = 1.0
    split: float = 0.3
    smooth_weight: float = 0.2
    class_weight: float = 0.5
    pooled_weight: float = 0.2
    # Drawing
    spread: float = 1.0
    warp: float = 0.03  # of the image's side
    grain: float = 0.2
