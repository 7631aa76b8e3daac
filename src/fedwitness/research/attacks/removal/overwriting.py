"""The leaker runs fedwitness too."""

import tempfile
from pathlib import Path

from fedwitness.models.discovery import discover
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.server.issuer import Issuer
from fedwitness.server.starting import start_run
from fedwitness.settings import parse_settings
from fedwitness.tensors import State


def overwrite(leaker: Leaker, state: State, factor: float) -> State:
    """Mark the copy again, under fresh keys, with that multiple of the default budget."""
    model, inputs = leaker.holding(state), leaker.inputs(2)
    classes = discover(model, inputs.shape[1:]).interface.classes
    settings = parse_settings(
        {"watermark": {"budget": min(1.0, factor * parse_settings({}).watermark.budget)}}
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        start_run(Path(folder), settings, model.cpu(), tuple(inputs.shape[1:]), classes) as run,
    ):
        return Issuer(run, model, str(inputs.device)).issue("decoy", 0, "release")
