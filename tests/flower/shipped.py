"""Every strategy that Flower ships for arrays, set so that its own arithmetic shows."""

from flower.apps import CLIENTS
from flwr.server import strategy as classic
from flwr.server.strategy.aggregate import aggregate_krum
from flwr.serverapp import strategy as message

HOMES = {"message": message, "classic": classic}
NOT_STRATEGIES = {"Strategy", "Result"}
OPTIMISER = {"eta": 0.05, "tau": 0.01}
OPTIONS = {
    "FedAdagrad": OPTIMISER,
    "FedAdam": OPTIMISER,
    "FedYogi": OPTIMISER,
    "FedAvgM": {"server_learning_rate": 0.7, "server_momentum": 0.9},
    "FedProx": {"proximal_mu": 0.1},
    "MultiKrum": {"num_nodes_to_select": 2},
    ("message", "QFedAvg"): {"client_learning_rate": 0.1},
    ("classic", "Bulyan"): {"first_aggregation_rule": aggregate_krum, "to_keep": 0},
}
# The trees of XGBoost are no arrays of a model.
SHIPPED = [
    (api, name)
    for api, home in HOMES.items()
    for name in home.__all__
    if name not in NOT_STRATEGIES and not name.startswith("FedXgb")
]


def make(api, name, app, noise=0.01):
    kind = getattr(HOMES[api], name)
    if name.startswith(("DifferentialPrivacy", "DPFedAvg")):
        options = {"noise_multiplier": noise, "num_sampled_clients": CLIENTS}
        if "Fixed" in name:
            options["clip_norm" if name == "DPFedAvgFixed" else "clipping_norm"] = 0.4
        elif not noise:
            options["clip_count_stddev" if name == "DPFedAvgAdaptive" else "clipped_count_stddev"] = 1e-9
        return kind(make(api, "FedAvg", app), **options)
    options = OPTIONS.get(name, {}) | OPTIONS.get((api, name), {})
    return kind(**options, **(app.classic_options(name == "FedAvgAndroid") if api == "classic" else {}))
