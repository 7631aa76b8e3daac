"""A run that is both traceable and certified, small enough to train in a few seconds."""

from pathlib import Path

from fedwitness.certify.certification import Certification, certify_run
from fedwitness.settings import parse_settings
from fedwitness.simulation.simulate import simulate

SETTINGS = {
    "rounds": 12,
    "device": "cpu",
    "model": {"name": "softmax"},
    "data": {"name": "fashion-mnist-sample", "size": 14},
    "clients": {"count": 10},
    "training": {"steps": 10, "batch_size": 20, "lr": 0.03, "momentum": 0},
    "aggregation": {"weights": "equal", "update_clip": 2.0},  # a clip that no attack can lower
    "simulation": {"backend": "inline"},
}


def certified_example(out: Path) -> Certification:
    """Train into the run folder `out` and certify it. The result's "coupling" certificate is proved."""
    return certify_run(simulate(parse_settings(SETTINGS), out), device="cpu")
