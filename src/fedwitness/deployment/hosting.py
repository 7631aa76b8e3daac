"""The server's side for `flwr run`: the same gate in public, and Flower's other routes on loopback."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from fedwitness.deployment import apps
from fedwitness.deployment.common import child
from fedwitness.deployment.common.address import Address
from fedwitness.deployment.common.probe import Hello
from fedwitness.deployment.common.roster import APP, LiveRoster
from fedwitness.deployment.common.task import Task
from fedwitness.deployment.coordinator.gate import Gate
from fedwitness.deployment.coordinator.link import Link
from fedwitness.deployment.coordinator.link_grid import reply_limit
from fedwitness.deployment.coordinator.listening import bind, serving
from fedwitness.deployment.coordinator.serving import (
    listen_address,
    opened_runs,
    public_port,
)
from fedwitness.errors import InputError
from fedwitness.flower._internals import create_app
from fedwitness.server.started import as_started
from fedwitness.settings import load_settings
from fedwitness.tensors import size_in_bytes


def host(
    config: Path,
    federation: Path,
    out: Path,
    listen: str | None,
    control_port: int,
    say: Callable[[str], None],
) -> None:
    """Run a SuperLink for `flwr run`, until it is interrupted."""
    (settings, started), members = as_started(load_settings(config), out), LiveRoster(federation)
    task, control = Task.of_server(settings, started), Address("127.0.0.1", control_port)
    address, limit = (
        listen_address(members, listen),
        reply_limit(settings.deployment, size_in_bytes(task.model.state_dict())),
    )
    with opened_runs(settings, federation, out, task):
        pass  # a mistake shows here, and not at `flwr run`
    link, hello = Link(members, out), Hello(**task.outline.model_dump(), delivered=False)
    superlink = create_app()
    superlink.state.linkstate_factory = superlink.state.runtime_state_factory = link.factory
    with ExitStack() as stack:
        stack.enter_context(
            public_port(Gate(link, None, lambda: limit, lambda _: hello), federation, address)
        )
        stack.enter_context(serving(superlink, stack.enter_context(bind(control))))
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedwitness-")))
        paths = {apps.CONFIG: config, apps.FEDERATION: federation, apps.RUN: out, "FLWR_HOME": home}
        environment = {name: str(path.absolute()) for name, path in paths.items()} | {
            "no_proxy": control.host
        }
        arguments = ["--insecure", "--runtime-api-address", control]
        executor = child.start("flower-superexec", arguments, home / "log", environment)
        stack.callback(child.stop, executor)
        say(f"Listening on {address}. Now `flwr run {federation / APP}` on the SuperLink {control}.")
        executor.wait()
        raise InputError(f"Flower's SuperExec ended:\n{(home / 'log').read_text(errors='replace')[-2000:]}")
