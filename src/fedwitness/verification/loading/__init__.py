"""Read a suspect checkpoint as data and name its tensors as the run's own model does."""

from fedwitness.verification.loading.suspect import Suspect, load_suspect

__all__ = ["Suspect", "load_suspect"]
