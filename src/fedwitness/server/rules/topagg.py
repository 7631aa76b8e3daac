"""TopAgg in training: each client votes on its k largest changes, and agreed weights move by a fixed step."""

import math
from collections.abc import Mapping

import torch
from pydantic import JsonValue
from torch import Tensor

from fedwitness.evidence.recording import Recorder
from fedwitness.privacy import ballots, topagg
from fedwitness.randomness import rounded_noise
from fedwitness.server.budget import expected_clients, facts_of, spend
from fedwitness.server.rules.base import Step, Update
from fedwitness.server.screening import BadReply
from fedwitness.tensors import State, size_in_bytes

DEFAULT_TOP_K_SHARE = 0.1


class TopAgg:
    """Counts the clients' ballots, and moves the weights on which they agree."""

    name = "topagg"

    def __init__(self, run: Recorder, reference: State) -> None:
        self._run, self._reference, self._settings = run, reference, run.settings.topagg
        self._sizes = {name: reference[name].numel() for name in sorted(run.start.trainable)}
        size = sum(self._sizes.values())
        self._top_k = min(size, self._settings.top_k or math.ceil(DEFAULT_TOP_K_SHARE * size))
        self._tally = torch.zeros(size, dtype=torch.int64)
        self._voters = self._bytes_saved = 0

    @property
    def request(self) -> dict[str, int | float]:
        """What asks a client to send a ballot in place of its weights."""
        return {ballots.TOP_K: self._top_k, ballots.CLIP: self._settings.clip}

    def add(self, update: Update) -> None:
        """Fill in the ballot of a client that sent its weights all the same."""
        self._count(ballots.fill_in(update.parameters, self._top_k, self._settings.clip))

    def add_ballot(self, ballot: Mapping[str, Tensor]) -> None:
        self._count(ballot)
        self._bytes_saved += size_in_bytes(self._reference) - size_in_bytes(ballot)

    def finish(self) -> Step | None:
        facts: dict[str, JsonValue] = {"top_k": self._top_k, "upload_bytes_saved": self._bytes_saved}
        tally = self._tally
        if self._run.settings.privacy:
            paid = spend(self._run)
            # Adding or removing a client moves the tally half as far as replacing one.
            sigma = paid.noise_multiplier * topagg.sensitivity(self._top_k) / 2
            tally = tally + rounded_noise(tally.shape, sigma)
            facts |= facts_of(paid)
        elif not self._voters:
            return None
        level = self._settings.threshold * expected_clients(self._run.settings)
        signs = topagg.agreed_signs(tally, level)
        parameters = {
            name: self._settings.step * part.view_as(self._reference[name]).to(self._reference[name].dtype)
            for name, part in zip(self._sizes, signs.split(list(self._sizes.values())), strict=True)
        }
        # One ballot can change only the signs that are within one vote of another.
        close = topagg.agreed_signs(tally - 1, level) != topagg.agreed_signs(tally + 1, level)
        influence = self._settings.step * math.sqrt(min(self._top_k, int(close.sum())))
        return Step(parameters, buffers={}, facts=facts, influence=lambda client: influence)

    def _count(self, ballot: Mapping[str, Tensor]) -> None:
        try:
            votes = ballots.read(ballot, len(self._tally), self._top_k)
        except ValueError as error:
            raise BadReply(str(error)) from error
        self._tally += topagg.tally(votes, len(self._tally))
        self._voters += 1
