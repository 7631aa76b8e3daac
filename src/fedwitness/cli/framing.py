"""`fedwitness attack frame` without copies: hostile clients in a federation of the user's own."""

from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from fedwitness.data import load_dataset
from fedwitness.errors import InputError
from fedwitness.evidence.recording import serialised
from fedwitness.files import write_atomically
from fedwitness.models import build_model
from fedwitness.reports.terminal import say, say_json, say_table
from fedwitness.research.attacks.framing.routes import routes_named
from fedwitness.research.attacks.framing.staging import plots_named, stage
from fedwitness.research.attacks.framing.trial import attempts
from fedwitness.settings import Settings
from fedwitness.simulation.sites import data_settings

FORGED = "forged.safetensors"


def stage_plots(
    settings: Settings,
    model: nn.Module | None,
    plots: list[str],
    routes: list[str],
    out: Path | None,
    as_json: bool,
) -> None:
    """Show each plot's best attempt. `out` keeps, for each, the run and that attempt's suspect."""
    chosen, routes = plots_named(plots), routes_named(routes)
    if not (settings.watermark.enabled and settings.watermark.has_code):
        raise InputError("These settings give the copies no code, so nobody can be accused, or framed.")
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Without copies, --out is a new folder for the runs.")
    data = load_dataset(data_settings(settings))
    rows: list[dict[str, Any]] = []
    with nullcontext(out) if out else TemporaryDirectory() as folder:
        for name, plot in chosen.items():
            fresh = model or build_model(settings.model, data.input_shape, data.classes, settings.seed)
            staged = stage(
                plot, settings, data, fresh, Path(folder, name, "run"), built_from_settings=not model
            )
            tried = [each for each in attempts(staged, fresh, routes) if each[0].form == "file"]
            if not tried:
                raise InputError(f"No route among {', '.join(routes)} applies to this model.")
            best, suspect = max(tried, key=lambda each: (bool(each[0].framed), each[0].unguarded))
            write_atomically(Path(folder, name, FORGED), serialised(suspect))
            rows.append({"plot": name, "attempts": len(tried), **asdict(best)})
    if as_json:
        return say_json({"attack": "frame", "out": out and str(out), "plots": rows})
    lines = []
    for row in rows:
        scores = (f"{row[key]:.1f}" for key in ("unguarded", "score", "threshold"))
        lines.append([row["plot"], row["route"], *scores, ", ".join(row["framed"]) or "nobody"])
    say_table(["plot", "best route", "score with no allowance", "score", "threshold", "framed"], lines)
    if out:
        say(f"Each plot's run and {FORGED} are in {out}.")
