"""Private synthetic images: a generator that learns from teachers' TopAgg votes alone (DataLens)."""

from fedwitness.privacy.synthesis.datalens import Guarantee, Synthesis, synthesize

__all__ = ["Guarantee", "Synthesis", "synthesize"]
