"""Many simulations of one configuration, over choices of settings and over seeds."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, product
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedwitness.data import Dataset, load_dataset
from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.creation import is_run
from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.groups import group_runs
from fedwitness.evidence.recording import lock_folder
from fedwitness.evidence.run_folder import RunFolder
from fedwitness.evidence.sweeps import Choice, Plan, Trial, is_sweep, shown, trial_folder
from fedwitness.exclusions import keep_from_flower
from fedwitness.server.resuming import check_unchanged
from fedwitness.server.started import as_started
from fedwitness.settings import Settings, load_settings
from fedwitness.simulation.backends import run_federation
from fedwitness.simulation.groups import Clients
from fedwitness.simulation.own_app import check_same_app
from fedwitness.simulation.simulate import simulate
from fedwitness.simulation.sites import data_settings

MOST_RUNS = 2000  # the plan is written anew after each
# All that a simulated client is built from. Runs that agree in these can share one start of the workers.
OF_THE_CLIENTS = {"seed", "device", "model", "data", "training", "simulation", "clients"}
DEALING = {"partition", "alpha", "classes_per_client"}  # these do not change what is loaded


class Sweep:
    """One run for each combination of `choices` and each of `seeds` seeds, from the configuration's own.

    Every run's settings are checked at once, so a mistake shows before any training.
    """

    def __init__(
        self,
        config: Path,
        out: Path,
        changes: Mapping[str, Any],
        choices: Mapping[str, Sequence[Any]],
        seeds: int,
    ) -> None:
        if "seed" in choices:
            raise InputError(
                "--vary cannot take seed. --seeds gives their number, and --set seed=N the first."
            )
        if both := changes.keys() & choices.keys():
            raise InputError(f"{min(both)} is given to both --set and --vary.")
        if (count := seeds * math.prod(map(len, choices.values()))) > MOST_RUNS:
            raise InputError(f"That is {count:,} runs, and a sweep has at most {MOST_RUNS:,}.")
        every = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
        variants = [(choice, _settings_of(config, changes, choice)) for choice in every]
        self._out, self._loaded, trials = out, dict[str, Dataset](), []
        self._settings: dict[str, Settings] = {}
        for step, (choice, settings) in product(range(seeds), variants):  # so a table fills evenly
            seed = (settings.seed + step) % 2**63
            trial = Trial(
                folder=trial_folder(choice, seed), choice=choice, seed=seed, rounds=settings.planned_rounds
            )
            self._settings[trial.folder] = settings.model_copy(update={"seed": seed})
            trials.append(trial)
        self.plan = Plan(trials=trials)

    def run(self, on_start: Callable[[Trial], None], on_round: Callable[[Trial, Checkpoint], None]) -> None:
        """Train what the folder lacks. A run that fails gets its `problem`, and the others go on."""
        out = self._out
        if not is_sweep(out) and out.exists() and (not out.is_dir() or _holds_files(out)):
            raise InputError(f"{out} is neither an empty folder nor a sweep. A sweep needs one of its own.")
        keep_from_flower(out)
        out.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = lock_folder(out)
        try:
            self._on_start, self._on_round = on_start, on_round
            for trial in self.plan.trials:
                trial.finished = self._is_finished(trial)
            self.plan.write(out)
            left = [trial for trial in self.plan.trials if not trial.finished]
            for _, alike in groupby(left, self._clients_of):
                self._train_alike(list(alike))
        finally:
            lock.release()

    def _train_alike(self, trials: list[Trial]) -> None:
        def serve(grid: Grid, names: Mapping[int, str]) -> None:
            for trial in trials:
                self._train(trial, (grid, names))

        if len(trials) == 1:
            return self._train(trials[0], None)
        settings = self._settings[trials[0].folder]
        run_federation(settings, serve, settings.clients.members, dataset=self._data(settings))

    def _train(self, trial: Trial, clients: Clients | None) -> None:
        settings = self._settings[trial.folder]
        data = None if settings.app else self._data(settings)
        self._on_start(trial)
        try:
            simulate(
                settings,
                self._out / trial.folder,
                resume=True,
                on_round=lambda checkpoint: self._on_round(trial, checkpoint),
                dataset=data,
                clients=clients,
            )
            trial.finished = True
        except InputError as error:
            trial.problem = str(error)
        self.plan.write(self._out)

    def _is_finished(self, trial: Trial) -> bool:
        """Whether the run has all its rounds. Raises InputError if it is not the run that is asked for."""
        folder, settings, done = self._out / trial.folder, self._settings[trial.folder], []
        for each, own in _runs_of(as_started(settings, folder)[0], folder):
            if not is_run(each):
                return False
            run = RunFolder.open(each)
            try:
                if own.app:  # the rest is checked as it resumes, since only the app knows its last round
                    check_same_app(run, own)
                else:
                    check_unchanged(run, own, self._data(own).training_digest)
            except InputError as error:
                raise InputError(
                    f"{error}\nA sweep mixes no such runs with new ones. Delete {folder.parent} to train "
                    "them afresh, or give another --out."
                ) from error
            done.append(run.latest.round >= (trial.rounds or math.inf))
        return all(done)

    def _clients_of(self, trial: Trial) -> str:
        """A key that is the same for runs that can use the same clients."""
        settings = self._settings[trial.folder]
        keep_state = settings.app or settings.site_privacy or settings.aggregation.secure
        if keep_state or settings.clients.groups > 1:
            return trial.folder
        return settings.model_dump_json(include=OF_THE_CLIENTS)

    def _data(self, settings: Settings) -> Dataset:
        """The run's data set. The last one is kept."""
        table = data_settings(settings)
        if (key := table.model_dump_json(exclude=DEALING)) not in self._loaded:
            self._loaded.clear()
            self._loaded[key] = load_dataset(table)
        return self._loaded[key]


def describe(choice: Choice) -> str:
    """Name a choice of settings, for a message."""
    return ", ".join(f"{key}={shown(value)}" for key, value in choice.items())


def _settings_of(config: Path, changes: Mapping[str, Any], choice: Choice) -> Settings:
    try:
        return load_settings(config, {**changes, **choice})
    except InputError as error:
        raise InputError(f"With {describe(choice)}: {error}" if choice else str(error)) from None


def _runs_of(settings: Settings, folder: Path) -> Iterator[tuple[Path, Settings]]:
    is_grouped = settings.clients.groups > 1 and settings.clients.group is None
    yield from group_runs(settings, folder).items() if is_grouped else [(folder, settings)]


def _holds_files(folder: Path) -> bool:
    return any(path.name != paths.LOCK for path in folder.iterdir())
