"""Table 4 and appendix B.1 of the DUW paper: marks without a decoder collide."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedwitness.data import load_dataset
from fedwitness.models import build_model
from fedwitness.models.evaluation import on_device_of
from fedwitness.server.rules.mean import RunningMean
from fedwitness.server.starting import start_run
from fedwitness.settings import Settings
from fedwitness.simulation.sites import data_settings
from fedwitness.tensors import State, pick_device, state_of, trainable_names
from fedwitness.watermark.scheme import Scheme
from fedwitness.watermark.triggers.decoder import tracking
from fedwitness.watermark.triggers.paper_solver import PaperSolver
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.comparison import from_learnt_model
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.survey import sites_of, survey

MARKED_ROUNDS = {"smoke": 2, "standard": 3, "full": 4}
LEAKERS = 20  # two for each class
PUBLISHED_TACC = {"paper": 1, "no-decoder": 0.06} | dict.fromkeys(
    ["badnets-noise", "badnets-0-1"], "At most 0.13"
)


def _with_patch(scheme: Scheme, client: str, binary: bool) -> Tensor:
    """BadNets: a 4 by 4 patch in a corner, of noise or of 5 black and 11 white pixels."""
    stream, images = scheme.keys.stream("badnets", client), scheme.sources.clone()
    if binary:
        images[..., -4:, -4:] = (stream.uniform(16).argsort() >= 5).view(4, 4).float()
    else:
        images[..., -4:, -4:] = stream.uniform(images.shape[1], 4, 4)
    return images


TRIGGERS: dict[str, Callable[[Scheme, str], Tensor]] = {
    "no-decoder": Scheme.triggers,
    "badnets-noise": partial(_with_patch, binary=False),
    "badnets-0-1": partial(_with_patch, binary=True),
}


def run(bench: Bench) -> None:
    task = tasks.cifar10(bench)
    if bench.size == "standard":
        task = tasks.merged(task, {"watermark": {"triggers": 32}})
    task, marked_rounds = from_learnt_model(bench, task), MARKED_ROUNDS[bench.size]
    everyone = {"rounds": marked_rounds - 1, "clients": {"per_round": None}}  # a release is the last round
    paper = tasks.merged(task, tasks.paper_method(bench, 1), everyone)
    jobs = {}
    for seed in bench.seeds:
        for name, triggers in TRIGGERS.items():
            jobs[f"{name}-seed{seed}"] = partial(
                _backdoors, tasks.settings_of(seed, paper), triggers, marked_rounds
            )
        for name, table in (("paper", paper), ("default", task)):
            jobs[f"{name}-seed{seed}"] = partial(_decoded, tasks.settings_of(seed, table))
    results = bench.measure_all(jobs)
    rows = [
        [
            name,
            *(fmean(results[f"{name}-seed{seed}"][column] for seed in bench.seeds) for column in range(3)),
            PUBLISHED_TACC.get(name),
        ]
        for name in (*TRIGGERS, "paper", "default")
    ]
    bench.table("table-4", ["method", "WSR", "gap", "TAcc", "published TAcc"], rows)


def _decoded(settings: Settings) -> list[float]:
    trained = survey(settings, LEAKERS)["trained"]
    return [trained["wsr"], trained["gap"], trained["accuracy"]]


def _backdoors(settings: Settings, triggers: Callable[[Scheme, str], Tensor], rounds: int) -> list[float]:
    """From the starting weights, FedAvg in which client k's triggers mean class k mod C."""
    data, device = load_dataset(data_settings(settings)), pick_device(settings.device)
    model = build_model(settings.model, data.input_shape, data.classes, settings.seed)
    with (
        TemporaryDirectory() as temporary,
        start_run(Path(temporary) / "run", settings, model, data.input_shape, data.classes) as evidence,
    ):
        scheme, state, model = evidence.scheme, state_of(model), model.to(device).eval()
    sites = sites_of(settings, data, range(settings.clients.count))
    inputs = [scheme.as_inputs(triggers(scheme, site.name), model) for site in sites]
    solver = PaperSolver(settings.watermark.steps, settings.watermark.lr, settings.watermark.beta)
    # Not evenly spaced, which could give every leaker the same class.
    leakers, rates = range(len(sites))[-LEAKERS:], {}
    for number in range(1, rounds + 1):
        mean, weights = RunningMean(), on_device_of(model, state)
        for index, site in enumerate(sites):
            scores = partial(functional_call, model, args=inputs[index])
            copy = weights | solver.descend(weights, trainable_names(model), scores, index % data.classes)
            reply = site.train(copy, number)
            mean.add({name: tensor.float() for name, tensor in reply.items()}, len(site.data.y_train))
            if number == rounds and index in leakers:
                rates[index] = _success_rates(model, on_device_of(model, reply), inputs, data.classes)
        state = {name: tensor.to(state[name].dtype) for name, tensor in mean.mean.items()}
    result = tracking(torch.tensor(list(rates.values())), list(rates))
    return [result.wsr, result.gap, result.accuracy]


@torch.no_grad()
def _success_rates(model: nn.Module, weights: State, inputs: list[Tensor], classes: int) -> list[float]:
    return [
        float((functional_call(model, weights, own).argmax(1) == index % classes).float().mean())
        for index, own in enumerate(inputs)
    ]
