"""Handing the final model to a client."""

import difflib
import logging
from pathlib import Path

import torch
from torch import nn

from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.entries import Revocation
from fedwitness.evidence.groups import folder_of
from fedwitness.evidence.outputs import check_output
from fedwitness.evidence.recording import Recorder, write_tensors
from fedwitness.files import write_atomically
from fedwitness.models import adapters
from fedwitness.server.issuer import Issuer
from fedwitness.tensors import State
from fedwitness.watermark.code.calibration import Calibration
from fedwitness.watermark.marker import Marker
from fedwitness.watermark.metric import Metric

logger = logging.getLogger(__name__)


def release(
    run: str | Path, client: str, out: str | Path, *, model: nn.Module | None = None, new_client: bool = False
) -> Path:
    """Write one client's marked copy of the latest model, once it is in the ledger, and return its path.

    Unless the client trains again, a verdict on that copy is `proved`.

    Args:
        run: The run folder.
        client: The client's name.
        out: The `.safetensors` file for the tensors that the federation shared, or for adapters a PEFT
            folder.
        model: The architecture, for a run that was started with a model object.
        new_client: Allow a name that took no part in training.
    """
    out = Path(out)
    with Recorder(folder_of(run, client)) as recorder:
        _check_folder(out) if _is_folder(recorder, out) else check_output(out, ".safetensors")
        _check_client(recorder, client, new_client)
        write_copy(recorder, _issuer(recorder, model).issue(client, recorder.latest.round, "release"), out)
        if not recorder.settings.watermark.enabled:
            logger.warning("%s carries no mark, and cannot be traced: watermark.enabled was false.", out)
        if recorder.latest.round == 0:
            logger.warning("%s is the starting model: the run has not finished a round.", out)
    return out


def write_copy(run: Recorder, copy: State, out: Path) -> Path:
    """Save a copy as its holder would: in the model's own dtypes, and adapters as PEFT does."""
    copy = copy | {name: copy[name].to(getattr(torch, dtype)) for name, dtype in run.interface.narrow.items()}
    if as_folder := _is_folder(run, out):
        out.mkdir(mode=0o700, exist_ok=True)
        write_atomically(out / adapters.CONFIG, run.fixed_file(paths.ADAPTER_CONFIG))
    named = {adapters.saved_name(name): t for name, t in copy.items()} if run.shares_adapters else copy
    write_tensors(out / adapters.WEIGHTS if as_folder else out, named)
    return out


def _is_folder(run: Recorder, out: Path) -> bool:
    return run.shares_adapters and out.suffix != ".safetensors"


def _check_folder(out: Path) -> None:
    if not out.exists():
        check_output(out, out.suffix)
    elif not out.is_dir() or {path.name for path in out.iterdir()} - {adapters.CONFIG, adapters.WEIGHTS}:
        raise InputError(f"{out} holds something other than a released adapter, so it is left as it is.")


def _check_client(run: Recorder, client: str, is_new: bool) -> None:
    if client not in run.clients and not is_new:
        close = difflib.get_close_matches(client, run.clients, n=3, cutoff=0)
        raise InputError(
            f'The run has no client "{client}". Nearest names: {", ".join(close) or "none"}. '
            "To give the model to someone new, add --new-client."
        )
    if any(revocation.client == client for revocation in run.of_kind(Revocation)):
        raise InputError(f"{client} was revoked, and gets no further copy under that name.")


def _issuer(run: Recorder, model: nn.Module | None) -> Issuer:
    if model is not None:
        return Issuer(run, run.architecture.fitted(model))
    if run.layout and set(run.layout.carriers) <= set(run.layout.adapters) and run.amplitudes:
        return _AdapterIssuer(run, nn.Module())
    return Issuer(run, run.architecture.build())


class _AdapterIssuer(Issuer):
    """An adapter's code needs only its strength, and the latest on record saves loading its base model."""

    def _new_marker(self, number: int) -> Marker:
        scheme, amplitudes = self.run.scheme, self.run.amplitudes[max(self.run.amplitudes)]
        metrics = {
            layer: Metric.plain(scheme.layout.carrier(layer, self.reference).float()) for layer in amplitudes
        }
        calibration = Calibration(metrics, amplitudes, 0.0, None)
        return Marker(scheme, self.model, self.reference, [], budget=0.0, calibration=calibration)
