"""Handing the final model to a client."""

import difflib
import logging
from pathlib import Path

from torch import nn

from fedwitness.errors import InputError
from fedwitness.evidence.entries import Revocation
from fedwitness.evidence.groups import folder_of
from fedwitness.evidence.outputs import check_output
from fedwitness.evidence.recording import Recorder, serialised
from fedwitness.files import write_atomically
from fedwitness.server.issuer import Issuer

logger = logging.getLogger(__name__)


def release(
    run: str | Path, client: str, out: str | Path, *, model: nn.Module | None = None, new_client: bool = False
) -> Path:
    """Write the client's marked copy of the latest model to `out`, once it is in the ledger.

    `model` gives the architecture for a run that was started with a model object. `new_client` enrols
    someone who took no part in training.
    """
    out = Path(out)
    with Recorder(folder_of(run, client)) as recorder:
        check_output(out, ".safetensors")
        if client not in recorder.clients and not new_client:
            close = difflib.get_close_matches(client, recorder.clients, n=3, cutoff=0)
            raise InputError(
                f'The run has no client "{client}". Nearest names: {", ".join(close) or "none"}. '
                "To give the model to someone new, add --new-client."
            )
        if any(revocation.client == client for revocation in recorder.of_kind(Revocation)):
            raise InputError(f"{client} was revoked, and gets no further copy under that name.")
        issuer = Issuer(recorder, recorder.architecture() if model is None else model)
        write_atomically(out, serialised(issuer.issue(client, recorder.latest.round, "release")))
        if not recorder.settings.watermark.enabled:
            logger.warning("%s carries no mark, and cannot be traced: watermark.enabled was false.", out)
        if recorder.latest.round == 0:
            logger.warning("%s is the starting model: the run has not finished a round.", out)
    return out
