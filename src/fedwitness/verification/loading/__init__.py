"""Read a suspect checkpoint as data, and find the run's tensors in it."""

from fedwitness.verification.loading.finding.template import LowRank, OwnAdapter
from fedwitness.verification.loading.selection import MAX_STATES
from fedwitness.verification.loading.state import SuspectState
from fedwitness.verification.loading.suspect import Suspect, load_suspect, open_suspect, suspect_from_tensors

__all__ = [
    "MAX_STATES",
    "LowRank",
    "OwnAdapter",
    "Suspect",
    "SuspectState",
    "load_suspect",
    "open_suspect",
    "suspect_from_tensors",
]
