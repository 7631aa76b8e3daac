"""Cleans up after a simulation that could not: one ended by SIGKILL, or by Ray when its node died.

Run as a script, with Ray's private home as its argument and a pipe from the simulation as its input.
"""

import shutil
import sys
import time

import psutil

SWEEPS, PAUSE_SECONDS = 2, 0.5


def clean_up(home: str) -> None:
    """Kill the processes that were started with that home, and delete it."""
    for _ in range(SWEEPS):
        for process in psutil.process_iter():
            try:
                if process.environ().get("HOME") == home:  # only Ray was started with it
                    process.kill()
            except psutil.Error:
                continue
        time.sleep(PAUSE_SECONDS)
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    clean_up(sys.argv[1])
    print("The simulation or its Ray node was killed. Finished rounds are kept.", file=sys.stderr)
