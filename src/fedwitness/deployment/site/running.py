"""All of a site's side: a SuperNode, kept running, and the training that it is asked for."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from filelock import FileLock, Timeout

from fedwitness.deployment.site.receipt_book import BOOK
from fedwitness.deployment.site.recipient import Recipient
from fedwitness.deployment.site.supernode import NodeLost, SuperNode
from fedwitness.deployment.site.watch import Watch
from fedwitness.errors import InputError

LOG = "supernode.log"
POLL_SECONDS = 0.1
MAX_QUICK_FAILURES, QUICK_SECONDS = 10, 60.0

logger = logging.getLogger(__name__)


def take_part(
    participant: Recipient, patience: float | None = None, say: Callable[[str], None] = logger.info
) -> Path | None:
    """Work as a site until the run is over. Returns its final model, if that came during this call."""
    out = participant.out
    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    known_server = any(out.glob(f"*/{BOOK}"))
    watch = Watch(participant, patience, known_server, say)
    try:
        with FileLock(out / ".lock", timeout=0):
            participant.prepare()
            watch.start()
            _supervise(participant, watch, say)
    except Timeout:
        raise InputError(
            f"Another `fedwitness client` is running with {out}. A site needs only one."
        ) from None
    finally:
        watch.ended.set()
    if watch.error:
        raise watch.error
    return participant.final_model


def _supervise(participant: Recipient, watch: Watch, say: Callable[[str], None]) -> None:
    failures, log = 0, participant.out / LOG
    while not watch.ended.wait(POLL_SECONDS):
        if not watch.reachable.is_set():
            continue
        started = time.monotonic()
        with closing(SuperNode(participant.kit, log)) as node:
            watch.on_end = node.process.terminate  # we may be waiting for a download that will never end
            try:
                while not watch.ended.wait(POLL_SECONDS):
                    failures *= not node.serve_one(participant)
            except NodeLost as lost:
                reason = str(lost)
                if not watch.ended.is_set():
                    node.process.kill()  # a polite exit would tell the server not to wait for this site
        if not watch.ended.is_set():
            failures = failures + 1 if time.monotonic() - started < QUICK_SECONDS else 0
            if failures == MAX_QUICK_FAILURES:
                raise InputError(f"Flower's SuperNode keeps failing: {reason}. Its log is {log}")
            say(f"Restarting Flower's SuperNode: {reason}.")
