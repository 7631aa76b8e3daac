"""Ray's private folder, and ending the processes that use it."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fedwitness.signals import uninterrupted
from fedwitness.simulation import janitor

EXIT_SECONDS = 10
LONGEST_TEMP_FOLDER = 24  # Ray's socket paths must fit in 103 bytes


@contextmanager
def private_home() -> Iterator[Path]:
    """Yield a temporary home for Ray, which a janitor cleans up if this process cannot."""
    parent = tempfile.gettempdir()
    short = len(os.fsencode(parent)) <= LONGEST_TEMP_FOLDER
    home = tempfile.TemporaryDirectory(prefix="fw-", dir=parent if short else "/tmp")
    command = [sys.executable, "-P", janitor.__file__, home.name]
    with home, subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watching:
        try:
            yield Path(home.name)
        finally:
            with uninterrupted():
                home.cleanup()
                watching.kill()


def kill_processes(home: Path) -> None:
    """End our children that were started with `home`, and all that they started."""
    doomed = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(f"{home}{os.sep}" in argument for argument in child.cmdline()):
                child.suspend()  # so that it starts no more
                doomed += [*child.children(recursive=True), child]
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + EXIT_SECONDS
    while any(map(is_alive, doomed)) and time.monotonic() < deadline:
        time.sleep(0.01)
    psutil.wait_procs(doomed, timeout=0.1)  # collects our own children; the system collects the rest


def is_alive(process: psutil.Process) -> bool:
    """Whether the process runs, and is no zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
