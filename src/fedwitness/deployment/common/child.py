"""A Flower program as a child that cannot outlive us. Run as a module, this is that child."""

import gc
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

from fedwitness.deployment.common.bundle import FLOWER_ENVIRONMENT

STOP_SECONDS = 5


def start(
    program: str, arguments: Sequence[object], log: Path, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Start one of Flower's console scripts, with its output appended to `log`."""
    # Flower finds its other programs by name, and ours may be in an environment that is not activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    with log.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "fedwitness.deployment.common.child", program, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, **FLOWER_ENVIRONMENT, **environment, "PATH": path},
            start_new_session=True,
        )


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ask the process to end, and kill it if it does not."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    with process:
        process.kill()


def _end_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):  # the pipe closes however the parent ends
        pass
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.disable()  # what is imported lives to the end, so searching it for garbage only delays start and exit
    program = distribution("flwr").entry_points[sys.argv.pop(1)].load()
    gc.freeze()
    gc.enable()
    try:
        program()
    except Exception:
        traceback.print_exc()
    # Only an error leads here. A SuperNode's HTTP thread would keep the process alive, and its site offline.
    os._exit(1)
