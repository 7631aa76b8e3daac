"""How much stronger than its training copies a model's releases are marked."""

from fedwitness.evidence import paths
from fedwitness.evidence.entries import Strength
from fedwitness.evidence.run_record import RunRecord


def release_gain(run: RunRecord, model: int) -> float | None:
    """The multiple of the model's amplitudes that its releases have. None if that is yet to be measured."""
    settings = run.settings.watermark
    if settings.release_budget:
        return settings.release_budget / settings.budget
    if paths.MODEL_CONFIG not in run.start.files or not settings.suits_itself_to_text:
        return 1.0
    gains = (each.release_gain for each in run.of_kind(Strength).where(model=model))
    return next(filter(None, gains), None)
