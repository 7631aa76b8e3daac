"""Who leaked this checkpoint?"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn

from fedwitness.errors import InputError
from fedwitness.evidence.groups import run_folders
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import pick_device
from fedwitness.verification.loading import Suspect, load_suspect, suspect_from_tensors
from fedwitness.verification.statistics.scoring import threshold
from fedwitness.verification.verdict import (
    DEFAULT_ERROR_BOUND,
    Findings,
    SuspectInfo,
    Verdict,
    check_error_bound,
    decide,
)
from fedwitness.verification.whitebox.search import WhiteBoxSearch

SuspectLike = str | Path | Mapping[str, Tensor]


class Verifier:
    """One run's evidence, opened and checked once, for any number of suspects.

    `public_key` is the operator's, from a source that you trust; an export needs it. `model` gives the
    architecture where the run cannot build it. Model code that came with someone else's evidence runs
    only with `trust_model_code`. A verdict on a file needs no model at all: only WSR does.
    """

    def __init__(
        self,
        run: str | Path,
        public_key: str | Path | None = None,
        *,
        model: nn.Module | None = None,
        trust_model_code: bool = False,
        error_bound: float = DEFAULT_ERROR_BOUND,
        device: str = "auto",
    ) -> None:
        self.error_bound = check_error_bound(error_bound)
        self.runs = [Evidence.open(folder, public_key) for folder in run_folders(Path(run))]
        self.model, self._why_no_model = self._architecture(model, public_key is None or trust_model_code)
        if self.model is not None:
            self.model.to(pick_device(device)).eval()
        self._searches = [WhiteBoxSearch(evidence, self.model) for evidence in self.runs]

    def trace(self, suspect: SuspectLike, *, all_rounds: bool = False, suspects: int = 1) -> Verdict:
        """`suspect` is a checkpoint's path or a state_dict. The bound is shared among `suspects` calls."""
        loaded = self._load(suspect)
        tests = max(1, sum(search.tests for search in self._searches)) * len(loaded.states) * suspects
        findings = [
            search.search(dict(state), threshold(tests, self.error_bound), all_rounds)
            for state in loaded.states.values()
            for search in self._searches
        ]
        name = "a state_dict" if isinstance(suspect, Mapping) else str(suspect)
        notes = [
            *loaded.notes,
            *(["unmerged adapters were not scored"] if any(loaded.adapters.values()) else []),
            *([f"WSR was not measured: {self._why_no_model}"] if self._why_no_model else []),
        ]
        return self.conclude(findings, SuspectInfo(name, loaded.sha256, loaded.form), suspects, notes)

    def conclude(
        self, findings: Sequence[Findings], about: SuspectInfo, suspects: int, notes: Sequence[str]
    ) -> Verdict:
        return decide(findings, about, self.error_bound, suspects=suspects, notes=notes)

    def wsr(self, suspect: SuspectLike) -> dict[str, float]:
        """The paper's watermark success rate, for every client. It ranks them, and accuses nobody."""
        state = dict(next(iter(self._load(suspect).states.values())))
        return {
            name: rate
            for search in self._searches
            for name, rate in search.wsr(state, list(search.evidence.clients)).items()
        }

    def _load(self, suspect: SuspectLike) -> Suspect:
        template = self._searches[0].template
        if isinstance(suspect, Mapping):
            return suspect_from_tensors(suspect, template)
        return load_suspect(Path(suspect), template)

    def _architecture(self, given: nn.Module | None, trusted: bool) -> tuple[nn.Module | None, str]:
        evidence = self.runs[0]
        if given is not None:
            if list(given.state_dict()) != evidence.start.tensors:
                raise InputError("The model that you gave does not have the tensors of the run's model.")
            return given, ""
        if evidence.settings.model.factory and not trusted:
            return None, "it needs the model's code, which runs only with --trust-model-code"
        try:
            return evidence.architecture(), ""
        except InputError:
            return None, "the run cannot build its model here; --model gives it"


def trace(
    suspect: SuspectLike,
    run: str | Path,
    public_key: str | Path | None = None,
    *,
    error_bound: float = DEFAULT_ERROR_BOUND,
) -> Verdict:
    """Trace one checkpoint. `Verifier` has the further options."""
    return Verifier(run, public_key, error_bound=error_bound).trace(suspect)
