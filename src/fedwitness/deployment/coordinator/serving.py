"""All of the server's side, in one process: the SuperLink, its gate and the round loop."""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from flwr.serverapp import Grid
from torch import nn

from fedwitness.deployment.common import roster
from fedwitness.deployment.common.address import Address
from fedwitness.deployment.common.probe import Hello
from fedwitness.deployment.common.roster import LiveRoster
from fedwitness.deployment.common.task import Task
from fedwitness.deployment.common.tls import RENEW_WITHIN, load_certificate, time_left
from fedwitness.deployment.coordinator.app_host import AppHost
from fedwitness.deployment.coordinator.connections import LimitedListener
from fedwitness.deployment.coordinator.gate import Gate
from fedwitness.deployment.coordinator.groups import Groups, check_groups
from fedwitness.deployment.coordinator.link import Link
from fedwitness.deployment.coordinator.link_grid import LinkGrid, reply_limit
from fedwitness.deployment.coordinator.listening import bind, serving
from fedwitness.deployment.coordinator.round_loop import Coordinator
from fedwitness.deployment.coordinator.status import publishing_refusals
from fedwitness.errors import InputError
from fedwitness.evidence.creation import is_run
from fedwitness.evidence.groups import group_counts, group_runs
from fedwitness.files import is_disk_full
from fedwitness.models import build_model
from fedwitness.models.plain import load_state
from fedwitness.models.running import forget_weights
from fedwitness.models.secret_start import secret_weights
from fedwitness.server.issuer import Issuer
from fedwitness.server.opening import open_run
from fedwitness.server.started import as_started
from fedwitness.server.starting import KnownData
from fedwitness.settings import Settings
from fedwitness.tensors import size_in_bytes, trainable_names

FAREWELL_SECONDS = 10.0

logger = logging.getLogger(__name__)


def serve(
    settings: Settings,
    federation: Path,
    out: Path,
    listen: str | None = None,
    say: Callable[[str], None] = logger.info,
    on_round: Callable[..., None] = lambda *_, **__: None,
) -> dict[str, str]:
    """Start or resume the run in `out`, and see it to its end. Returns why any site lacks the final model.

    `on_round` gets each round's checkpoint, and `group` if the run has groups.
    """
    members = LiveRoster(federation)
    address, link = listen_address(members, listen), Link(members, out)
    grid = LinkGrid(link, reply_limit(settings.deployment, 0))
    with _explaining_a_full_disk(out), ExitStack() as stack:
        if settings.app:
            host = AppHost(settings, out, grid, members, say, on_round)
            run, outline, delivered, done = host.serve, host.outline, host.delivered, 0
        else:
            settings, started = as_started(settings, out)
            task = Task.of_server(settings, started)
            grid.reply_limit = reply_limit(settings.deployment, size_in_bytes(task.model.state_dict()))
            coordinator = stack.enter_context(coordinating(settings, federation, out, grid, task, say))
            done = coordinator.issuer.run.latest.round if isinstance(coordinator, Coordinator) else 0
            run, outline, delivered = partial(coordinator.run, on_round), task.outline, coordinator.delivered

        told: set[str] = set()

        def hello(name: str) -> Hello:
            told.update({name} & delivered)
            return Hello(**outline.model_dump(), delivered=name in told)

        stack.enter_context(
            public_port(Gate(link, grid, lambda: grid.reply_limit, hello), federation, address)
        )
        say(f"Listening on {address}." + (f" Resuming after round {done}." if done else ""))
        missed = run()
        # Sites leave when they hear that their last receipt is in.
        until = time.monotonic() + FAREWELL_SECONDS
        while time.monotonic() < until and any(node.name in delivered - told for node in grid.get_nodes()):
            time.sleep(0.1)
    return missed


@contextmanager
def coordinating(
    settings: Settings, federation: Path, out: Path, grid: Grid, task: Task, say: Callable[[str], None]
) -> Iterator[Coordinator | Groups]:
    """Open the run, or each group's, and yield what runs its rounds."""
    with opened_runs(settings, federation, out, task) as runs:
        if len(runs) > 1:
            yield Groups(runs, grid, federation, task, say)
        else:
            yield Coordinator(runs[0][1], settings, grid, LiveRoster(federation), task, say)


@contextmanager
def opened_runs(
    settings: Settings, federation: Path, out: Path, task: Task
) -> Iterator[list[tuple[Settings, Issuer]]]:
    """Open the run, or one for each group, for the length of the block."""
    check_groups(LiveRoster(federation).current()[0], settings)
    if settings.clients.groups == 1 and group_counts(out):
        raise InputError(f"{out} was started with clients.groups = {max(group_counts(out))}.")
    forget_weights(task.model)  # from here on it only gives shapes
    with ExitStack() as stack:
        runs = []
        for folder, own in (
            group_runs(settings, out) if settings.clients.groups > 1 else {out: settings}
        ).items():
            runs.append((own, open_deployed_run(folder, own, task)))
            stack.enter_context(runs[-1][1].run)
        yield runs


@contextmanager
def _explaining_a_full_disk(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise InputError(
            f"Cannot write to {out}: {error.strerror}. No finished round is lost. Make room and start the "
            "server again: it resumes."
        ) from error


def open_deployed_run(out: Path, settings: Settings, task: Task) -> Issuer:
    """Open or resume a run, with a model of its own."""
    tests = task.test_data.x_test if task.test_data else None
    data, shape = KnownData(encoding=task.encoding, test_inputs=tests), task.input_shape
    return open_run(
        out, settings, _first_model(out, settings, task), shape, task.classes, resume=True, data=data
    )


def _first_model(out: Path, settings: Settings, task: Task) -> nn.Module:
    """A new run starts from weights that no site can build, unless the settings give some."""
    model = build_model(settings.model, task.input_shape, task.classes)
    if not (is_run(out) or settings.model.weights):
        public, secret = model.state_dict(), secret_weights(settings.model, task.input_shape, task.classes)
        matrices = (name for name in trainable_names(model) if secret[name].ndim > 1)
        known = [name for name in matrices if secret[name].equal(public[name])]
        if known and settings.watermark.enabled:
            logger.warning(
                "The model's code, which each kit holds, fixes the starting values of %d weights, such as "
                "%s. A site can subtract them from its first copy, and see its mark there.",
                len(known),
                known[0],
            )
        load_state(model, secret)
    return model


def listen_address(members: LiveRoster, listen: str | None) -> Address:
    """Choose where to listen: at `listen` if given, else on loopback if all hosts are, else everywhere."""
    known, _ = members.current()
    public = Address.parse(known.address)
    if listen:
        return Address.parse(listen, public.port)
    if all(Address(host, 0).is_loopback for host in known.hosts):
        return public
    return Address("::" if socket.has_dualstack_ipv6() else "0.0.0.0", public.port)


@contextmanager
def public_port(gate: Gate, federation: Path, address: Address) -> Iterator[None]:
    """Serve the gate over TLS for the length of the block. An expired certificate is refused."""
    certificate = federation / roster.SERVER_CERTIFICATE
    left = time_left(load_certificate(certificate))
    if left.days < 0:
        raise InputError(f"{certificate} has expired. Run `fedwitness provision` to renew it.")
    if left < RENEW_WITHIN:
        logger.warning(
            "%s expires in %d days. Run `fedwitness provision` to renew it.", certificate, left.days
        )
    with ExitStack() as stack:
        logging.getLogger("flwr").addFilter(_is_the_apps)
        stack.callback(logging.getLogger("flwr").removeFilter, _is_the_apps)
        stack.enter_context(publishing_refusals(gate.doorkeeper))
        listener = stack.enter_context(LimitedListener(bind(address)))
        gate.recognise = listener.recognise
        stack.enter_context(serving(gate, listener, (certificate, federation / roster.SERVER_KEY)))
        stack.callback(setattr, gate, "closing", True)
        yield


def _is_the_apps(record: logging.LogRecord) -> bool:
    """A strategy's lines stay. The SuperLink's tell of every message, and of ids that should stay private."""
    return not {"superlink", "supercore"} & set(Path(record.pathname).parts)
