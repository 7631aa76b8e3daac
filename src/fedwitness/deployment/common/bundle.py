"""The Flower app that every node is sent. It names installed code, and holds nothing else."""

from fedwitness.deployment.common.probe import VERSION

PYPROJECT = f"""\
[project]
name = "fedwitness-app"
version = "{VERSION}"
description = "Accountable federated learning"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fedwitness"

[tool.flwr.app.components]
serverapp = "fedwitness.deployment.apps:server_app"
clientapp = "fedwitness.deployment.apps:client_app"
""".encode()

# For every Flower process that we start: contact nobody, and install nothing.
FLOWER_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
