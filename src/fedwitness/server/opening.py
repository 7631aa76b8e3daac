"""Starting a run, or taking one up again."""

import copy
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedwitness.defences.recorded_rules import bounds_of, is_convex
from fedwitness.encoding import ENCODING, Encoding
from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.creation import is_run
from fedwitness.evidence.entries import FORMAT, RecordedBounds, Upgrade
from fedwitness.evidence.model_code import model_code, same_program
from fedwitness.evidence.recording import Recorder
from fedwitness.evidence.upkeep import look_after
from fedwitness.models.discovery import Discovery
from fedwitness.models.rebuilding import builds_the_same
from fedwitness.models.running import borrowed
from fedwitness.server.budget import check_setup
from fedwitness.server.issuer import Issuer
from fedwitness.server.rehearsal import rehearse
from fedwitness.server.starting import start_run
from fedwitness.server.tracking import Tracker
from fedwitness.settings import Settings

# These say where and for how long a run goes on, not what it computes.
FREE_TO_CHANGE = {"rounds", "device", "simulation", "deployment", "app", "metrics", "evidence"}


def open_run(
    folder: Path,
    settings: Settings,
    model: nn.Module,
    input_shape: tuple[int, ...],
    classes: int,
    resume: bool = False,
    *,
    built_from_settings: bool = True,
    training_data: str | None = None,
    applied: dict[str, Any] | None = None,
    found: Discovery | None = None,
    shared: Sequence[str] = (),
    encoding: Encoding | None = None,
    test_inputs: Tensor | None = None,
) -> Issuer:
    """The caller closes `issuer.run`. With `resume`, a folder that holds no run yet starts one.

    `applied` names the settings that a wrapper applies. Only they are recorded, and compared on a resume.
    """
    if built_from_settings and not (settings.model.name or settings.model.factory):
        settings = settings.model_copy(
            update={"model": settings.model.model_copy(update={"name": "small-cnn"})}
        )
    check_setup(settings, model, simulated=training_data is not None)
    # A wrapper never loads weights into the model, and so needs no second copy of them.
    model, resume = borrowed(model) if found else copy.deepcopy(borrowed(model)), resume and is_run(folder)
    if resume:
        run = Recorder(folder)
    else:
        run = start_run(
            folder,
            settings,
            model,
            input_shape,
            classes,
            training_data,
            applied,
            found,
            shared,
            encoding,
            test_inputs,
        )
    try:
        _refuse_changes(run, settings, model, input_shape, applied)
        if edited := _edited_code(run, settings, model, found):
            raise InputError(
                f"{folder} was started with another {edited}, and its ledger must stay true. Put back the "
                f"code that it keeps in {paths.MODEL_CODE}/, or start a new run."
            )
        if encoding and run.encoding.digest not in (None, encoding.digest):
            raise InputError(f"{folder} was started with other classes or columns: see its {ENCODING}.")
        if run.training_digest != training_data:
            raise InputError(f"{folder} was started with other training data, and its ledger must stay true.")
        if _is_due_an_upgrade(run):
            bounds = bounds_of(run).with_defences(settings, is_convex(settings, run.layout, bool(applied)))
            run.record(Upgrade(bounds=RecordedBounds(**asdict(bounds)), wrapped=bool(applied)))
        issuer = Issuer(run, run.fitted(model) if resume else model, settings.device)
        issuer.tracker = Tracker(settings.metrics, run)
        if run.latest.model == 0 and settings.watermark.enabled and settings.watermark.common_mark:
            run.commit(issuer.with_common_mark(issuer.reference), round=0, rule="initial")
        if not applied:  # a wrapper has yet to learn what its app shares, and from which weights
            rehearse(issuer, test_inputs)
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


def _is_due_an_upgrade(run: Recorder) -> bool:
    return run.start.format < FORMAT and not run.of_kind(Upgrade)


def _refuse_changes(
    run: Recorder,
    settings: Settings,
    model: nn.Module,
    input_shape: tuple[int, ...],
    applied: dict[str, Any] | None,
) -> None:
    # Format 1 does not say that a run is wrapped, but its sites' keys say when it is not.
    ours = not run.wrapped and (run.start.format > 1 or any(c.public_key for c in run.clients.values()))
    if ours if applied else run.wrapped:
        starter = "a strategy wrapper" if run.wrapped else "`fedwitness simulate` or `fedwitness server`"
        raise InputError(f"{run.folder} was started by {starter}, and can go on only in that way.")
    before, now = (
        _flat(each.model_dump(include=applied, exclude=FREE_TO_CHANGE)) for each in (run.settings, settings)
    )
    if _is_due_an_upgrade(run):  # the rules on claims are set anew
        before["aggregation.liars"] = now["aggregation.liars"]
    elif run.start.format < FORMAT:
        bounds = bounds_of(run)
        before["aggregation.liars"] = bounds.liars or (None if bounds.believed else 0)
    before["data.signals"] = now["data.signals"] = None  # the inputs' shape tells what it came to
    changed = [key for key in sorted(before | now) if before.get(key) != now.get(key)]
    if changed:
        lines = "".join(f"\n  {key}: was {before.get(key)!r}, is {now.get(key)!r}" for key in changed)
        raise InputError(
            f"{run.folder} was started with other settings, and its ledger must stay true:{lines}"
        )
    shapes = {name: tensor.shape for name, tensor in run.weights(run.latest.model).items()}
    whole = {name: tensor.shape for name, tensor in model.state_dict().items()}
    is_same = shapes.items() <= whole.items() and run.is_architecture(model)
    if not is_same or (run.start.classes and run.start.input_shape != input_shape):
        raise InputError(f"{run.folder} was started with another model, or with inputs of another shape.")


def _edited_code(run: Recorder, settings: Settings, model: nn.Module, found: Discovery | None) -> str | None:
    """A wrapped app's module may hold its training too, which can change if the model stays the same."""
    for name, source in model_code(settings.model).items():
        if name in run.start.files and not same_program(run.fixed_file(name), source):
            is_same = found and builds_the_same(run.architecture, model, found)
            return None if is_same else name.removeprefix(f"{paths.MODEL_CODE}/")
    return None


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Paths are not compared: a run and its inputs can be moved."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            flat[prefix + key] = ["a path" if isinstance(each, Path) else each for each in value]
        else:
            flat[prefix + key] = "a path" if isinstance(value, Path) else value
    return flat
