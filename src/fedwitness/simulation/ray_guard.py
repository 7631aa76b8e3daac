"""Keeping Ray from contacting anything that the user did not name.

Left alone, Ray's API server asks cloud metadata addresses where it runs (even with usage statistics
off), and Ray finds its own address by pointing a socket at a public DNS server, then listens there.
Flower pins Ray's exact version, so the private names used here and in the other `ray_` modules are stable.
"""

import os
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ray._private import ray_constants
from ray._private.node import Node

from fedwitness.overrides import environment, overridden

# On a machine with /dev/vfio, Ray would take it for a TPU and ask Google's metadata server about it.
NO_TPU = {"TPU": 0}


def guard_variables(home: Path) -> dict[str, str]:
    """Prepare `home`, and return the environment for any Ray process that is started with it."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    token = Path.home() / ".ray" / "auth_token"  # of a cluster, which Ray would look for under the new HOME
    is_named = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys()
    return {
        **({"RAY_AUTH_TOKEN_PATH": str(token)} if os.access(token, os.R_OK) and not is_named else {}),
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this means loopback only
        "RAY_TMPDIR": str(home),
        "SPT_NOENV": "1",  # renaming a process must not wipe the HOME that the janitor knows it by
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
    }


@contextmanager
def guarded(home: Path) -> Iterator[None]:
    """Keep Ray from contacting addresses that the user did not name. Call `ray.init` inside this block."""
    with (
        environment(guard_variables(home)),
        overridden(ray_constants, ENABLE_RAY_CLUSTER=False),  # its variable was read on import
        overridden(Node, start_api_server=_no_api_server, start_monitor=skip, start_log_monitor=skip),
    ):
        yield


def skip(*_: object, **__: object) -> None:
    """Stands in for a part of Ray that must not run."""


def _no_api_server(node: Node, **_: object) -> None:
    node._webui_url = ""
