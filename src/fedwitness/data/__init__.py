"""Data sets: reading them as users save them, and dealing them out to clients."""

from fedwitness.data.dataset import Dataset, as_inputs
from fedwitness.data.loading import load_dataset, load_images, load_local
from fedwitness.data.named import DEMO_DATA
from fedwitness.data.partitions import partition

__all__ = ["DEMO_DATA", "Dataset", "as_inputs", "load_dataset", "load_images", "load_local", "partition"]
