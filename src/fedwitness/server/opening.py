"""Opening a run, new or stored, up to the point at which it can issue copies."""

import copy
import shutil
from pathlib import Path

from torch import nn

from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.creation import is_run
from fedwitness.evidence.recording import Recorder
from fedwitness.evidence.upkeep import look_after
from fedwitness.models.plain import plain
from fedwitness.models.running import borrowed, forget_weights
from fedwitness.server.budget import check_setup
from fedwitness.server.issuer import Issuer
from fedwitness.server.own_code import load_own_code
from fedwitness.server.rehearsal import rehearse
from fedwitness.server.resuming import resume_run
from fedwitness.server.starting import NO_DATA, KnownData, WrappedApp, start_run
from fedwitness.server.tracking import Tracker
from fedwitness.settings import Settings


def open_run(
    folder: Path,
    settings: Settings,
    model: nn.Module,
    input_shape: tuple[int, ...],
    classes: int,
    resume: bool = False,
    *,
    built_from_settings: bool = True,
    data: KnownData = NO_DATA,
    app: WrappedApp | None = None,
) -> Issuer:
    """Start a run, or with `resume` take up the one in `folder` if any. The caller closes `issuer.run`."""
    if built_from_settings and not (settings.model.name or settings.model.factory):
        settings = settings.model_copy(
            update={"model": settings.model.model_copy(update={"name": "small-cnn"})}
        )
    model = plain(model)
    load_own_code(settings)
    check_setup(settings, model, simulated=data.training_digest is not None)
    # A wrapper never loads weights into the model, and so needs no second copy of them.
    model = borrowed(model) if app and app.found else copy.deepcopy(borrowed(model))
    resume = resume and is_run(folder)
    run = Recorder(folder) if resume else start_run(folder, settings, model, input_shape, classes, data, app)
    try:
        if resume:
            resume_run(run, settings, model, input_shape, data, app)
        issuer = Issuer(run, run.architecture.fitted(model) if resume else model, settings.device)
        issuer.tracker = Tracker(settings.metrics, run)
        if run.latest.model == 0 and settings.watermark.enabled and settings.watermark.common_mark:
            run.commit(issuer.with_common_mark(issuer.reference), round=0, rule="initial")
        if not app:  # a wrapper has yet to learn what its app shares, and from which weights
            forget_weights(issuer.model)  # it is always run with a model of the run's, or a copy
            rehearse(issuer, data.test_inputs)
        look_after(run, settings.evidence)
    except BaseException as error:
        if isinstance(error, InputError) and not resume:
            discard(run)
        run.close()
        raise
    return issuer


def discard(run: Recorder) -> None:
    """Make way for a new run in the folder of one that has sent nothing."""
    (run.folder / paths.UNFINISHED).touch()
    for name in run.start.files:
        (run.folder / name).unlink(missing_ok=True)
    shutil.rmtree(run.folder / paths.TIMESTAMPS, ignore_errors=True)
