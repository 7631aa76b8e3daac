"""What a run that goes on takes from its folder, and not from today's defaults."""

from pathlib import Path

from fedwitness.encoding import Encoding
from fedwitness.evidence.creation import is_run
from fedwitness.evidence.groups import group_runs
from fedwitness.evidence.reading import Evidence
from fedwitness.settings import Settings


def as_started(settings: Settings, out: Path) -> tuple[Settings, Encoding | None]:
    """Give the settings and the encoding with which a run in `out` goes on. A new run has no encoding.

    Training settings that the configuration leaves out keep the values that the run started with.
    """
    is_grouped = settings.clients.groups > 1 and settings.clients.group is None
    folder = next(iter(group_runs(settings, out))) if is_grouped else out
    if not is_run(folder):
        return settings, None
    run, now = Evidence.open(folder), settings.training
    if settings.data and settings.data.label and not now.sets_the_pace:
        given = now.model_dump(exclude_unset=True)
        settings = settings.model_copy(update={"training": run.settings.training.model_copy(update=given)})
    return settings, run.encoding
