"""A whole federation on one machine, or on a Ray cluster."""

from fedwitness.simulation.backends import run_apps, run_federation
from fedwitness.simulation.inline import inline_grid

__all__ = ["inline_grid", "run_apps", "run_federation"]
