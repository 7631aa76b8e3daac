"""Whether delivered copies gain when a site gives the server synthetic images as anchors for marking."""

from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

from fedwitness.data import Dataset, as_inputs, load_dataset
from fedwitness.evidence.reading import Evidence
from fedwitness.models.discovery import MOST_EXAMPLES
from fedwitness.models.evaluation import BATCH_SIZE, device_of, evaluating
from fedwitness.privacy.synthesis import synthesize
from fedwitness.privacy.synthesis.archive import as_npz
from fedwitness.server.opening import open_run
from fedwitness.settings import Settings
from fedwitness.simulation.simulate import simulate
from fedwitness.tensors import State
from fedwitness.verification.trace import Verifier
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.survey import sites_of

KINDS = ("built in", "synthetic, epsilon 1", "synthetic, epsilon 10", "real")
COPIES = 10  # one for each of the run's sites
FIGURES = ("points lost", "answers changed, %", "score", "score after training")


def run(bench: Bench) -> None:
    results = bench.measure_all({str(seed): partial(_compare, bench, seed) for seed in bench.seeds})
    rows = [
        [kind, *(fmean(results[str(seed)][kind][figure] for seed in bench.seeds) for figure in FIGURES)]
        for kind in KINDS
    ]
    bench.table("anchors", ["anchors", *FIGURES], rows)


def _compare(bench: Bench, seed: int) -> dict[str, dict[str, float]]:
    """One trained model is marked with each kind of anchors. One site of ten gives them."""
    size = {} if bench.size == "smoke" else {"rounds": 4, "clients": {"count": 10}}
    task = tasks.merged(tasks.fashion(bench), size, {"data": {"partition": "iid"}})
    settings = tasks.settings_of(seed, task, tasks.UNMARKED)
    assert settings.data is not None
    data = load_dataset(settings.data)
    own = sites_of(settings, data, [0])[0].data
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        trained = Evidence.open(simulate(settings, folder / "trained", dataset=data))
        model = trained.architecture.build()
        model.load_state_dict(trained.weights(trained.latest.model))
        files: list[Path | None] = [None]
        for epsilon in (1, 10):
            made = synthesize(own.x_train, own.y_train, data.classes, epsilon, count=MOST_EXAMPLES)
            files.append(path := folder / f"{epsilon}.npz")
            path.write_bytes(as_npz(made))
        files.append(path := folder / "real.npz")
        np.savez(path, x=own.x_train[:MOST_EXAMPLES])
        return {
            kind: _mark(
                tasks.settings_of(seed, task, {"watermark": {"anchors": file}}), model, data, folder / kind
            )
            for kind, file in zip(KINDS, files, strict=True)
        }


def _mark(settings: Settings, model: nn.Module, data: Dataset, folder: Path) -> dict[str, float]:
    issuer = open_run(folder, settings, model, data.input_shape, data.classes)
    sites = sites_of(settings, data, range(min(COPIES, settings.clients.count)))
    with issuer.run:
        copies = [issuer.issue(site.name, 1, "train") for site in sites]
        unmarked = _answers(issuer.model, issuer.reference, data)
    verifier, right = Verifier(folder), (unmarked == data.y_test).float().mean()

    def score(client: str, state: State) -> float:
        return next(each.score for each in verifier.trace(state).clients if each.name == client)

    figures = []
    for site, copy in zip(sites, copies, strict=True):
        answers = _answers(issuer.model, copy, data)
        lost = right - (answers == data.y_test).float().mean()
        changed = (answers != unmarked).float().mean()
        scores = [score(site.name, state) for state in (copy, site.train(copy, 1))]
        figures.append([100 * float(lost), 100 * float(changed), *scores])
    return dict(zip(FIGURES, map(fmean, zip(*figures, strict=True)), strict=True))


def _answers(model: nn.Module, state: State, data: Dataset) -> torch.Tensor:
    model.load_state_dict(state)
    with evaluating(model):
        batches = data.x_test.to(device_of(model)).split(BATCH_SIZE)
        return torch.cat([model(as_inputs(batch)).argmax(1) for batch in batches]).cpu()
