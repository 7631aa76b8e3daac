"""Synthetic images as an .npz, which every data setting of fedwitness reads."""

from io import BytesIO

import numpy as np

from fedwitness.privacy.synthesis.job import Synthesis


def as_npz(made: Synthesis, class_names: tuple[str, ...] = ()) -> bytes:
    """The images and labels as an .npz. Images are NHW if grey, else NHWC, and labels keep any names."""
    labels = made.labels.numpy()
    archive = BytesIO()
    np.savez_compressed(
        archive,
        x_train=made.images.permute(0, 2, 3, 1).squeeze(3).numpy(),
        y_train=np.array(class_names)[labels] if class_names else labels,
        epsilon=made.guarantee.epsilon,
        delta=made.guarantee.delta,
    )
    return archive.getvalue()
