"""Taking up a stored run: it goes on only with what its ledger says that it was started with."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from fedwitness.defences.recorded_rules import bounds_of, is_convex
from fedwitness.encoding import ENCODING
from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.entries import FORMAT, RecordedBounds, Upgrade
from fedwitness.evidence.model_code import model_code, own_code, same_program
from fedwitness.evidence.recording import Recorder
from fedwitness.evidence.run_folder import RunFolder
from fedwitness.models.rebuilding import builds_the_same
from fedwitness.server.starting import KnownData, WrappedApp
from fedwitness.settings import Settings

# These say where and for how long a run goes on, not what it computes.
FREE_TO_CHANGE = {"rounds", "device", "simulation", "deployment", "app", "metrics", "evidence"}


def resume_run(
    run: Recorder,
    settings: Settings,
    model: nn.Module,
    input_shape: tuple[int, ...],
    data: KnownData,
    app: WrappedApp | None,
) -> None:
    """Refuse whatever differs from the run's start, and put a run of an older format under today's rules."""
    _check_starter(run, wrapped=bool(app))
    _check_settings(run, settings, app.applied if app else None)
    _check_model(run, model, input_shape)
    _check_code(run, settings, model, app)
    _check_own_code(run, settings)
    _check_data(run, data)
    if not run.is_current:
        bounds = bounds_of(run).with_defences(settings, is_convex(settings, run.layout, bool(app)))
        run.record(Upgrade(bounds=RecordedBounds(**asdict(bounds)), wrapped=bool(app)))


def check_unchanged(run: RunFolder, settings: Settings, training_digest: str | None) -> None:
    """Refuse a simulation whose settings, code or data differ from the run's. It needs no model."""
    _check_settings(run, settings, None)
    _check_kept(run, _edited(run, model_code(settings.model)))
    _check_own_code(run, settings)
    _check_data(run, KnownData(training_digest))


def _check_starter(run: Recorder, wrapped: bool) -> None:
    # Format 1 does not say that a run is wrapped, but its sites' keys say when it is not.
    ours = not run.wrapped and (run.start.format > 1 or any(c.public_key for c in run.clients.values()))
    if ours if wrapped else run.wrapped:
        starter = "a strategy wrapper" if run.wrapped else "`fedwitness simulate` or `fedwitness server`"
        raise InputError(f"{run.folder} was started by {starter}, and can go on only in that way.")


def _check_settings(run: RunFolder, settings: Settings, applied: dict[str, Any] | None) -> None:
    before, now = (
        _flat(each.model_dump(include=applied, exclude=FREE_TO_CHANGE)) for each in (run.settings, settings)
    )
    if not run.is_current:  # the rules on claims are set anew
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


def _check_model(run: Recorder, model: nn.Module, input_shape: tuple[int, ...]) -> None:
    shapes = {name: tensor.shape for name, tensor in run.weights(run.latest.model).items()}
    whole = {name: tensor.shape for name, tensor in model.state_dict().items()}
    is_same = shapes.items() <= whole.items() and run.architecture.matches(model)
    if not is_same or (run.start.classes and run.start.input_shape != input_shape):
        raise InputError(f"{run.folder} was started with another model, or with inputs of another shape.")


def _check_code(run: Recorder, settings: Settings, model: nn.Module, app: WrappedApp | None) -> None:
    edited = _edited(run, model_code(settings.model))
    # A wrapped app's module may hold its training too, which can change if the model stays the same.
    if not (edited and app and app.found and builds_the_same(run.architecture.build, model, app.found)):
        _check_kept(run, edited)


def _check_own_code(run: RunFolder, settings: Settings) -> None:
    """A module that is no longer in its folder may now be found elsewhere, and be another."""
    code = own_code(settings)
    kept = {name for name in run.start.files if name.startswith(f"{paths.OWN_CODE}/")}
    _check_kept(run, _edited(run, code) or sorted(kept ^ code.keys()))


def _edited(run: RunFolder, code: dict[str, bytes]) -> list[str]:
    kept = (name for name in code if name in run.start.files)
    return [name for name in kept if not same_program(run.fixed_file(name), code[name])]


def _check_kept(run: RunFolder, edited: list[str]) -> None:
    if edited:
        home, _, name = edited[0].partition("/")
        raise InputError(
            f"{run.folder} was started with another {name}, and its ledger must stay true. Put back the code "
            f"that it keeps in {home}/, or start a new run."
        )


def _check_data(run: RunFolder, data: KnownData) -> None:
    if data.encoding and run.encoding.digest not in (None, data.encoding.digest):
        raise InputError(f"{run.folder} was started with other classes or columns: see its {ENCODING}.")
    if run.training_digest != data.training_digest:
        raise InputError(f"{run.folder} was started with other training data, and its ledger must stay true.")


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Give the settings by dotted key. Paths are blanked, since a run and its inputs can be moved."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            flat[prefix + key] = ["a path" if isinstance(each, Path) else each for each in value]
        else:
            flat[prefix + key] = "a path" if isinstance(value, Path) else value
    return flat
