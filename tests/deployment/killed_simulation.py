"""`python killed_simulation.py CONFIG RUN COPIES`: resume a simulation until it ends, killing each attempt.

Attempt n gets SIGKILL at its nth write to the disk. Each copy that reaches a client is saved in COPIES.
"""

import os
import signal
import sys
import traceback
from itertools import count
from pathlib import Path

import safetensors.torch

from fedwitness.client.site import Site
from fedwitness.data import load_dataset
from fedwitness.settings import load_settings
from fedwitness.simulation.simulate import simulate
from fedwitness.tensors import digest


def attempt(writes):
    sync, train, done = os.fsync, Site.train, count(1)

    def sync_or_die(descriptor):
        if next(done) == writes:
            os.kill(os.getpid(), signal.SIGKILL)
        sync(descriptor)

    def keep_and_train(site, state, round):
        safetensors.torch.save_file(state, copies / f"{site.name}.{digest(state)}.safetensors")
        return train(site, state, round)

    os.fsync, Site.train = sync_or_die, keep_and_train
    simulate(settings, run, resume=True, dataset=data)


settings, run, copies = load_settings(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3])
data = load_dataset(settings.data)
simulate(settings, run.with_name("unbroken"), resume=True, dataset=data)  # which also loads all the code
for writes in count(1):
    if not (child := os.fork()):
        try:
            attempt(writes)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code != -signal.SIGKILL:
        print(writes - 1)
        sys.exit(code)
