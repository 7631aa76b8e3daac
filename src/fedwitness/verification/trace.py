"""Who leaked this checkpoint?"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.groups import run_folders
from fedwitness.evidence.reading import Evidence
from fedwitness.models.running import widened_model
from fedwitness.tensors import pick_device
from fedwitness.theorem.threshold import DEFAULT_ERROR_BOUND, threshold
from fedwitness.verification.bundles.making import Written, write_bundles
from fedwitness.verification.loading import Suspect, load_suspect, suspect_from_tensors
from fedwitness.verification.spills import without_spills
from fedwitness.verification.verdict import Findings, SuspectInfo, Verdict, check_error_bound, decide
from fedwitness.verification.whitebox.reader import WeightReader

Paths = str | Path | Sequence[str | Path]
SuspectLike = str | Path | Mapping[str, Tensor]


class Verifier:
    """The evidence of one run or several, opened and checked once, for any number of suspects.

    The chance that a call names any client whose copy had no part in the suspect is at most `error_bound`,
    over all the runs. Each verdict's `basis` says whether that is proved outright, or what it rests on.

    Args:
        run: The run folder or an export, or a list of them.
        public_key: The operator's key file, from a source that you trust, or a list with one for each run. An
            export needs it.
        model: The architecture, where the run cannot build it. A verdict on a file needs none; WSR and
            queries do.
        trust_model_code: With `public_key`, run the model code that came with the evidence.
        error_bound: Above 0, and at most 0.05.
        device: Where the model runs.
    """

    def __init__(
        self,
        run: Paths,
        public_key: Paths | None = None,
        *,
        model: nn.Module | None = None,
        trust_model_code: bool = False,
        error_bound: float = DEFAULT_ERROR_BOUND,
        device: str = "auto",
    ) -> None:
        self.error_bound = check_error_bound(error_bound)
        self.runs = _open_runs(_as_list(run), _as_list(public_key or []))
        fitting = [each for each in self.runs if model is not None and each.architecture.matches(model)]
        if model is not None and not fitting:
            raise InputError("The model that you gave does not have the tensors of the run's model.")
        trusted = not public_key or trust_model_code
        self._own_model, self._is_trusted, self._device = model, trusted, device
        self._language_models: dict[str, nn.Module] = {}
        # The groups of one run share a model.
        models: dict[str, tuple[nn.Module | None, str]] = {}
        self._readers = []
        for evidence in self.runs:
            if (key := _model_key(evidence)) not in models:
                models[key] = _architecture(evidence, model if evidence in fitting else None, trusted, device)
            self._readers.append(WeightReader(evidence, models[key][0], self.runs))
        self.model = next(iter(models.values()))[0]
        self._notes = [f"WSR was not measured: {why}" for _, why in models.values() if why]

    def trace(self, suspect: SuspectLike, *, all_rounds: bool = False, suspects: int = 1) -> Verdict:
        """Tell whose copy a checkpoint was made from.

        Args:
            suspect: A checkpoint's path, or a `state_dict`. No code in a file is run.
            all_rounds: Search every round of a large run, even once further rounds name nobody new.
            suspects: How many calls share the error bound. Without it, the bound holds for each call alone.
        """
        loaded, notes = self._load(suspect)
        needed = self.threshold(sum(reader.tests * len(each.states) for reader, each in loaded), suspects)
        findings = [
            reader.search(state, each.adapters[label], needed, all_rounds)
            for reader, each in loaded
            for label, state in each.states.items()
        ]
        name, first = "a state_dict" if isinstance(suspect, Mapping) else str(suspect), loaded[0][1]
        notes += [*(note for _, each in loaded for note in each.notes), *self._notes]
        verdict = self.conclude(findings, SuspectInfo(name, first.sha256, first.form), suspects, notes)
        lost = [problem for reader, _ in loaded for problem in reader.references.problems()]
        if lost and verdict.verdict == "inconclusive":
            raise EvidenceError(
                "The suspect resembles the run's model, but nobody can be named from the models that are "
                f"left. {' '.join(lost)}"
            )
        return verdict

    def bundle(self, verdict: Verdict, suspect: str | Path, out: str | Path) -> list[Written]:
        """Write what `check_verdict` needs for `verdict` on the file `suspect`, into the new folder `out`.

        Returns each accused's `folder`, `accused` and what is `revealed`. Raises InputError, and writes
        nothing, if a checker who trusts nobody could not reach the verdict.
        """
        return write_bundles(self._readers, verdict, Path(suspect), Path(out))

    def threshold(self, tests: int, suspects: int) -> float:
        """The score that names a client, where each of `suspects` calls may make so many tests."""
        return threshold(max(1, tests) * suspects, self.error_bound)

    def conclude(
        self, findings: Sequence[Findings], about: SuspectInfo, suspects: int, notes: Sequence[str]
    ) -> Verdict:
        """The verdict on what the searches found, without the copies that later models were made from."""
        needed = self.threshold(sum(each.tests for each in findings), suspects)
        findings = [without_spills(each, self._readers, needed) for each in findings]
        return decide(findings, about, self.error_bound, suspects=suspects, notes=notes)

    def wsr(self, suspect: SuspectLike) -> dict[str, float]:
        """Each client's watermark success rate on `suspect`, by name. It ranks them, and accuses nobody."""
        return {
            name: rate
            for reader, each in self._load(suspect)[0]
            for name, rate in reader.wsr(
                next(iter(each.states.values())), list(reader.evidence.clients)
            ).items()
        }

    def language_model(self, evidence: Evidence, config: Callable[[], bytes | None]) -> nn.Module:
        """A run's model, ready to read text. `config` finds a configuration where the run records none."""
        if (key := _model_key(evidence)) in self._language_models:
            return self._language_models[key]
        architecture = evidence.architecture
        if self._own_model is not None and architecture.matches(self._own_model):
            model = architecture.fitted(self._own_model)
        elif paths.MODEL_CONFIG in evidence.start.files:
            model = architecture.language_model(evidence.fixed_file(paths.MODEL_CONFIG))
        elif evidence.settings.model.factory and self._is_trusted:
            model = architecture.build()
        elif found := config():
            model = architecture.language_model(found)
        else:
            raise InputError(
                "Tracing text needs the run's model to run here. Give --model, a --tokenizer whose folder "
                "has the model's config.json, or --trust-model-code for the code that came with an export."
            )
        return self._language_models.setdefault(key, model.to(pick_device(self._device)))

    def _load(self, suspect: SuspectLike) -> tuple[list[tuple[WeightReader, Suspect]], list[str]]:
        """The suspect as each run reads it, and notes on the runs whose model it does not hold."""
        loaded, errors = [], {}
        for reader in self._readers:
            try:
                if isinstance(suspect, Mapping):
                    loaded.append((reader, suspect_from_tensors(suspect, reader.template, reader.adapters)))
                else:
                    loaded.append((reader, load_suspect(Path(suspect), reader.template, reader.adapters)))
            except InputError as error:
                errors[reader.evidence.folder] = error
        if not loaded:
            raise next(iter(errors.values()))
        return loaded, [f"{folder} was not searched: {error}".rstrip(".") for folder, error in errors.items()]


def _model_key(evidence: Evidence) -> str:
    return str((evidence.settings.model, *evidence.start.tensors, evidence.start.files.get(paths.BASE)))


def _as_list(given: Paths) -> list[Path]:
    return [Path(given)] if isinstance(given, str | Path) else list(map(Path, given))


def _open_runs(folders: list[Path], keys: list[Path]) -> list[Evidence]:
    if not folders or len(keys) not in (0, 1, len(folders)):
        raise InputError(
            "Give one or more runs, and either one public key for all or one for each, in order."
        )
    runs = [
        Evidence.open(each, keys[at % len(keys)] if keys else None)
        for at, folder in enumerate(folders)
        for each in run_folders(folder)
    ]
    return list({run.chain.head: run for run in runs}.values())


def _architecture(
    evidence: Evidence, given: nn.Module | None, trusted: bool, device: str
) -> tuple[nn.Module | None, str]:
    """The model to run, or else why WSR goes unmeasured."""
    has_triggers = evidence.scheme.layout.feature_layer is not None
    if not evidence.interface.classes:
        return None, ""
    if given is None and evidence.settings.model.factory and not trusted:
        return None, "it needs the model's code, which runs only with --trust-model-code" * has_triggers
    try:
        model = evidence.architecture.build() if given is None else evidence.architecture.fitted(given)
    except InputError:
        if given is not None:
            raise
        return None, "the run cannot build its model here; --model gives it" * has_triggers
    return widened_model(model.to(pick_device(device))), ""


def trace(
    suspect: SuspectLike,
    run: Paths,
    public_key: Paths | None = None,
    *,
    error_bound: float = DEFAULT_ERROR_BOUND,
) -> Verdict:
    """Tell whose copy the checkpoint `suspect` was made from.

    `Verifier` explains `run`, `public_key` and `error_bound`, and has further options.
    """
    return Verifier(run, public_key, error_bound=error_bound).trace(suspect)
