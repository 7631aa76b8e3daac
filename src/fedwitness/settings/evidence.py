"""How a run's evidence is looked after as it goes. None of this changes what the run computes."""

from pydantic import Field

from fedwitness.settings.section import Section

# With the few models that stay whole and the ledger, this keeps 500 rounds within 40 times the model's size.
DEFAULT_KEEP = 0.05
MOST_KEEP = 0.5  # a patch is at most half of the next larger one


class EvidenceSettings(Section):
    """The [evidence] table: pruning and timestamps during a run."""

    prune: bool = False
    """Prune old models after each round."""
    keep: float = Field(DEFAULT_KEEP, gt=0, le=MOST_KEEP)
    """The share of a pruned model's values to keep. A model of under 100,000 values may keep up to 5,000."""
    timestamp_url: str | None = Field(None, pattern=r"^https?://", repr=False)  # it may hold a password
    """The http(s) address of an authority that stamps the ledger when the run starts and stops, and after
    rounds. A round waits about 10 seconds at most for it."""
    timestamp_seconds: float = Field(600, ge=0)
    """The least time between two stamps after rounds."""
