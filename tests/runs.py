"""Settings for runs that take a second or two."""

from fedwitness.settings import parse_settings

SMALL = {
    "rounds": 3,
    "device": "cpu",
    "data": {"name": "fashion-mnist-sample", "size": 12, "train_limit": 1200, "test_limit": 200},
    "clients": {"count": 4},
    "training": {"lr": 0.03, "batch_size": 16},
    "simulation": {"backend": "inline"},
}


def small_settings(**changes):
    """`SMALL`, with each table in `changes` merged into its own."""
    merged = {
        key: SMALL.get(key, {}) | value if isinstance(value, dict) else value
        for key, value in changes.items()
    }
    return parse_settings(SMALL | merged)
