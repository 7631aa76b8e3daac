"""DP-FedAvg: the sum of the clipped updates, under Gaussian noise, over a fixed number of clients."""

import torch

from fedwitness.evidence.recording import Recorder
from fedwitness.randomness import rounded_noise
from fedwitness.server.budget import expected_clients, facts_of, spend
from fedwitness.server.rules.base import Step, Update
from fedwitness.tensors import State, norm

GRID = 2**24  # steps to one clip norm


class PrivateMean:
    """Takes a noisy mean in whole numbers, so that neither sensitivity nor noise rests on float rounding."""

    name = "private-mean"

    def __init__(self, run: Recorder, reference: State) -> None:
        assert run.start.bounds.update_clip is not None
        self._run, self._reference, self._clip = run, reference, run.start.bounds.update_clip
        self._total = {
            name: torch.zeros_like(reference[name], dtype=torch.int64) for name in run.start.trainable
        }

    def add(self, update: Update) -> None:
        scale = GRID * (1 - 1e-9) / max(self._clip, norm(update.parameters.values()))
        for name, total in self._total.items():
            total += (update.parameters[name].double() * scale).long()  # towards zero, so the bound stays

    def finish(self) -> Step:
        """Give the noisy mean, even with no reply: its absence would tell who had been expected."""
        paid = spend(self._run)
        unit = self._clip / GRID / expected_clients(self._run.settings)
        parameters = {}
        for name, total in self._total.items():
            noisy = total + rounded_noise(total.shape, paid.noise_multiplier * GRID)
            parameters[name] = (noisy.double() * unit).to(self._reference[name].dtype)
        return Step(parameters, buffers={}, facts=facts_of(paid), influence=None)
