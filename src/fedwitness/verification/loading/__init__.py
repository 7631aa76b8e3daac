"""Read a suspect checkpoint as data and name its tensors as the run's own model does."""

from fedwitness.verification.loading.adapters import LowRank
from fedwitness.verification.loading.state import SuspectState
from fedwitness.verification.loading.suspect import Suspect, load_suspect, suspect_from_tensors

__all__ = ["LowRank", "Suspect", "SuspectState", "load_suspect", "suspect_from_tensors"]
