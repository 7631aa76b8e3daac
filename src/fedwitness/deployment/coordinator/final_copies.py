"""Handing each site its own copy of the final model."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from flwr.app import RecordDict

from fedwitness.deployment.coordinator.attendance import Attendance
from fedwitness.deployment.coordinator.quorum import MAX_ATTEMPTS
from fedwitness.errors import InputError
from fedwitness.server.engine import Engine
from fedwitness.server.rounds import Round

Send = Callable[[Round, Mapping[int, str]], Iterator[tuple[str, RecordDict]]]


def deliver(
    engine: Engine, attendance: Attendance, send: Send, seconds: float, delivered: set[str]
) -> dict[str, str]:
    """Send the final copies, adding to `delivered` as sites sign. Returns why any site did not get one."""
    attempts, reasons, until = Counter[str](), dict[str, str](), time.monotonic() + seconds
    delivered |= set(filter(engine.signatures.has_final_model, attendance.members()))
    while True:
        missing = [name for name in attendance.members() if name not in delivered]
        due = [name for name in missing if attempts[name] < MAX_ATTEMPTS]
        if not due or time.monotonic() > until:
            return {name: reasons.get(name, "it was not connected") for name in missing}
        if chosen := {node: name for node, name in attendance.admitted().items() if name in due}:
            attempts.update(chosen.values())
            round = engine.begin(engine.run.latest.round, "release")
            attendance.doing = "delivering the final model", round.outstanding
            for client, _ in send(round, chosen):
                round.settle(client)
                delivered.add(client)
            round.drop_unanswered()
            reasons |= round.dropped
        else:
            attendance.wait("the final model is ready", due)


def require_delivered(missed: Mapping[str, str]) -> None:
    """Raise InputError if any site missed the final model."""
    if missed:
        lines = "".join(f"\n  {name}: {reason}" for name, reason in missed.items())
        raise InputError(
            "Training is finished, but the final model did not reach every site. Start the server again to "
            f"deliver it.{lines}"
        )
