"""Rebuild the Fashion-MNIST sample that ships with the package.

python scripts/make_sample_data.py [FOLDER]

FOLDER holds the four IDX files. The default is where Debian's dataset-fashion-mnist puts them.
"""

import sys
from pathlib import Path

import numpy as np

from fedwitness.data import DEMO_DATA, load_dataset
from fedwitness.settings.task import DataSettings


def main(folder: str = "/usr/share/datasets/fashion-mnist") -> None:
    data = load_dataset(DataSettings(path=Path(folder), train_limit=7000, test_limit=1500))
    np.savez_compressed(
        DEMO_DATA,
        x_train=data.x_train[:, 0].numpy(),
        y_train=data.y_train.byte().numpy(),
        x_test=data.x_test[:, 0].numpy(),
        y_test=data.y_test.byte().numpy(),
    )
    print(f"{DEMO_DATA}: {DEMO_DATA.stat().st_size:,} bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
