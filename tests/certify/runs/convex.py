"""Runs of softmax regression for which every single-run certificate has its conditions met."""

from runs import small_settings

CONVEX = {
    "rounds": 4,
    "model": {"name": "softmax"},
    "data": {"size": 8, "train_limit": 600, "test_limit": 400},
    "clients": {"count": 5},
    "training": {"steps": 8, "batch_size": 20, "lr": 0.06, "momentum": 0},
    "aggregation": {"weights": "equal", "update_clip": 2.0},  # far above any honest update
}
GROUPED = {"rounds": 2, "clients": {"count": 7, "groups": 5}, "training": {"steps": 15, "momentum": 0.9}}


def convex_settings(**changes):
    merged = {
        key: CONVEX.get(key, {}) | value if isinstance(value, dict) else value
        for key, value in changes.items()
    }
    return small_settings(**CONVEX | merged)
