"""The page of `fedwitness trace --report`, written for a reader who is no engineer."""

import base64
import io
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.timestamps import Roots
from fedwitness.reports.delivery import paper_trail
from fedwitness.reports.page import write_page
from fedwitness.reports.score_plot import curve_plot, is_compressed, score_plot
from fedwitness.verification.explanation import bases_of, grounds, headline, odds, purpose
from fedwitness.verification.verdict import Verdict

RUNNERS_UP = 5  # enough to show the gap below the accused
SAMPLE_TRIGGERS = 6  # few, since they are secret


@dataclass(frozen=True)
class Particulars:
    """What the examiner states. fedwitness checks none of it."""

    examiner: str | None = None
    case: str | None = None
    found_where: str | None = None
    found_when: str | None = None


def write_trace_report(
    path: Path,
    verdicts: Sequence[Verdict],
    runs: Sequence[Evidence],
    command: Sequence[str],
    *,
    key_supplied: bool = False,
    show_triggers: bool = False,
    unusable: Sequence[Mapping[str, str]] = (),
    particulars: Particulars | None = None,
    roots: Roots | None = None,
) -> None:
    """Write one page for the verdicts that `command` reached. Only `show_triggers` reveals a secret.

    `key_supplied`: the examiner brought the public key. `unusable` has each unread suspect's `error`. `roots`
    are the certificates that timestamps are checked against.
    """
    write_page(
        path,
        "trace.html",
        cases=[_case(verdict, runs, show_triggers, roots or []) for verdict in verdicts],
        particulars=particulars or Particulars(),
        runs=runs,
        command=shlex.join(command),
        key_supplied=key_supplied,
        unusable=unusable,
        odds=odds,
        purpose=purpose,
        grounds=grounds,
        chance=_chance,
    )


def _case(verdict: Verdict, runs: Sequence[Evidence], show_triggers: bool, roots: Roots) -> dict[str, Any]:
    count = len(verdict.accused)
    accused = []
    for client in verdict.clients[:count]:
        run = next(run for run in runs if str(run.folder) == client.run)
        accused.append(
            {
                "client": client,
                "trail": None if client.entry is None else paper_trail(run, client.entry, roots),
                "triggers": _sample_triggers(run, client.name) if show_triggers else [],
            }
        )
    return {
        "verdict": verdict,
        "headline": headline(verdict),
        "accused": accused,
        "bases": bases_of(verdict),
        "runners_up": verdict.clients[count : count + RUNNERS_UP],
        "plot": score_plot(verdict),
        "curve": curve_plot(verdict),
        "compressed": is_compressed(verdict),
    }


def _chance(log10_p: float) -> str:
    """A log10 p in words, rounded against an accusation."""
    if log10_p > -1:
        return "not unusual"
    power = math.floor(-log10_p)
    return f"1 in {10**power:,}" if power <= 12 else "under 1 in a trillion"


def _sample_triggers(run: Evidence, client: str) -> list[str]:
    if not run.interface.takes_images:
        return []
    return [_picture(trigger) for trigger in run.scheme.triggers(client)[:SAMPLE_TRIGGERS]]


def _picture(image: Tensor) -> str:
    levels, png = image.mul(255).round().byte().cpu(), io.BytesIO()
    Image.fromarray((levels.permute(1, 2, 0) if len(levels) == 3 else levels[0]).numpy()).save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
