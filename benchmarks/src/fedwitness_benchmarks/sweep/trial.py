"""Takes one architecture through a user's steps: wrap, train a round, release, save and trace."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from traceback import format_exc
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fedwitness import InputError, Verifier, WitnessStrategy, release, run_apps
from fedwitness.simulation.sites import client_name
from fedwitness_benchmarks.sweep.specimen import Batch, Specimen

Figures = dict[str, Any]
SITES = 2  # a leaker and an innocent one
LEAKER = client_name(1)
LEAST_KEPT = 0.95  # of the released file's score: saving changes no value, but may leave out a few
LEAST_MARKED = 0.5  # of the trained weights: under this, the wrapper itself warns
STEP = 0.01  # the length of a site's one step, whatever the scale of a random network's gradient


class _Failure(Exception):
    """A step ended without an error, but not as it should."""


def try_out(specimen: Specimen, seed: int, say: Callable[[str], None]) -> Figures:
    """The figures that were reached, and under "failure" the step that went wrong and how, or None."""
    figures: Figures = {"failure": None}
    with torch.random.fork_rng(devices=[]), TemporaryDirectory() as scratch:
        torch.default_generator.manual_seed(seed)
        model = specimen.build()
        figures["weights"] = sum(weight.numel() for weight in model.parameters())
        try:
            _take_steps(specimen, model, Path(scratch), figures)
        except Exception as error:  # whatever stops a user is the finding
            say(format_exc())
            kind = "" if isinstance(error, InputError | _Failure) else f"{type(error).__name__}: "
            figures["failure"] = f"{figures['step']}: {kind}{error}".replace(scratch, "")
    return figures


def _take_steps(specimen: Specimen, model: nn.Module, folder: Path, figures: Figures) -> None:
    run, leak, theirs = folder / "run", folder / "leak", copy.deepcopy(model)
    figures["step"] = "wrapping"
    strategy = FedAvg(fraction_evaluate=0)
    wrapped = WitnessStrategy(strategy, model, run=run, example=specimen.batch(), settings={"device": "cpu"})
    if not all(map(torch.equal, model.state_dict().values(), theirs.state_dict().values())):
        raise _Failure("the app's own model was changed")

    figures["step"] = "round 1"
    _federate(wrapped, specimen, theirs)
    for entry in map(json.loads, (run / "ledger.jsonl").read_text(encoding="utf-8").splitlines()):
        if entry["kind"] == "drop":
            raise _Failure(f"a reply was dropped: {entry['reason']}")

    figures["step"] = "releasing"
    released = release(run, LEAKER, folder / "copy.safetensors", model=model)
    _load(theirs, load_file(released))
    figures["marked"] = _share_changed(theirs, load_file(run / "global.safetensors"))
    with torch.no_grad():
        if not all(output.isfinite().all() for output in _outputs(theirs.eval(), specimen.batch())):
            raise _Failure("the copy's outputs are not finite")

    figures["step"] = "tracing"
    leak.mkdir()
    verifier = Verifier(run)
    verdict, as_released = verifier.trace(specimen.save(theirs, leak)), verifier.trace(released)
    figures["score"], figures["innocents"] = verdict.clients[0].score, len(set(verdict.accused) - {LEAKER})
    if verdict.accused != [LEAKER]:
        raise _Failure(f"{verdict.verdict}, with a score of {figures['score']:.1f}")
    figures["kept"] = figures["score"] / as_released.clients[0].score
    if figures["kept"] < LEAST_KEPT:
        raise _Failure(f"traced, but the saved form keeps only {figures['kept']:.0%} of the score")
    if figures["marked"] < LEAST_MARKED:
        raise _Failure(f"traced, but only {figures['marked']:.0%} of the trained weights carry the mark")


def _federate(strategy: Strategy, specimen: Specimen, local: nn.Module) -> None:
    server, client, start = ServerApp(), ClientApp(), ArrayRecord(local.state_dict())

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        strategy.start(grid, start, num_rounds=1)

    @client.train()
    def train(message: Message, context: Context) -> Message:
        _load(local, message.content.array_records["arrays"].to_torch_state_dict())
        step(specimen, local)
        content = RecordDict({"arrays": ArrayRecord(local.state_dict())})
        content["metrics"] = MetricRecord({"num-examples": 1})
        return Message(content, reply_to=message)

    run_apps(server, client, SITES, {"backend": "inline"}, "cpu")


def _load(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Load all of a model's tensors. MNASNet insists on the version that only its own state_dict carries."""
    state = model.state_dict()
    state.update({name: tensors[name] for name in state})
    model.load_state_dict(state)


def step(specimen: Specimen, model: nn.Module) -> None:
    """One step of gradient descent that draws each output towards random values."""
    batch = (*specimen.batch(), specimen.targets()) if specimen.targets else specimen.batch()
    outputs = [output for output in _outputs(model.train(), batch) if output.requires_grad]
    torch.stack([(output - torch.randn_like(output)).square().mean() for output in outputs]).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), STEP).step()
    model.zero_grad()


def _outputs(model: nn.Module, batch: Batch) -> list[Tensor]:
    output = model(**batch) if isinstance(batch, dict) else model(*batch)
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def _share_changed(model: nn.Module, unmarked: dict[str, Tensor]) -> float:
    """The share of the trained weights that lie in a tensor that the mark changed."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    changed = [weight for name, weight in trained.items() if not weight.equal(unmarked[name])]
    return sum(map(Tensor.numel, changed)) / sum(map(Tensor.numel, trained.values()))
