"""The demo's story: a federation, a leak, an innocent model and a certificate."""

import logging
import secrets
import shlex
import textwrap
from pathlib import Path

import safetensors.torch
import torch

from fedwitness.certify.results import percent_down
from fedwitness.cli.certified_example import CLIENTS, GROUPS, certified_example
from fedwitness.cli.verdicts import show_verdict
from fedwitness.client.training import train_locally
from fedwitness.data import Dataset, load_dataset, partition
from fedwitness.errors import FedwitnessError
from fedwitness.models import accuracy, build_model
from fedwitness.reports.progress import show_round
from fedwitness.reports.terminal import say
from fedwitness.reports.trace_page import write_trace_report
from fedwitness.research.attacks.removal.catalogue import apply_attack
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.server.release import release
from fedwitness.settings import Settings, load_settings
from fedwitness.settings.task import ModelSettings, TrainingSettings
from fedwitness.simulation.nodes import client_name
from fedwitness.simulation.simulate import simulate
from fedwitness.simulation.sites import data_settings
from fedwitness.verification.explanation import headline
from fedwitness.verification.trace import Verifier

CONFIGURATION = """\
rounds = 10

[model]
name = "small-cnn"

[data]
name = "fashion-mnist-sample"
partition = "dirichlet"
alpha = 1.0

[clients]
count = 6

[training]
epochs = 2
lr = 0.02
"""


def tour(out: Path) -> None:
    """Run the demo into the folder `out`, and tell each step."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "demo.toml").write_text(CONFIGURATION, encoding="utf-8")
    settings = load_settings(out / "demo.toml")
    data = load_dataset(data_settings(settings))

    say(f"1. {settings.clients.count} Flower clients train on Fashion-MNIST. Each gets its own marked copy.")
    run = simulate(settings, out / "run", on_round=lambda c: show_round(c, settings.rounds), dataset=data)

    index = secrets.randbelow(settings.clients.count)
    leaker = client_name(index)
    say(f"\n2. {leaker}, picked at random, fine-tunes its copy, shuffles its neurons and leaks it.")
    leak = _leak(settings, data, run, index, out)

    say("\n3. The verifier is given only the leaked file and the run folder.\n")
    verifier = Verifier(run)
    verdict = verifier.trace(leak)
    show_verdict(verdict)

    say("4. Someone else trains the same network on the same images.")
    innocent = verifier.trace(_unrelated(settings.model, settings.training, settings.seed, data, out))
    say(f"   {headline(innocent)}")
    if verdict.accused != [leaker] or innocent.accused:
        raise FedwitnessError(f"The demo went wrong: {leaker} leaked, and the verdicts above say otherwise.")

    say(f"\n5. Some clients may be malicious. {CLIENTS} train marked copies in {GROUPS} groups, which vote.")
    _certify(out / "certified-run")

    command = ["fedwitness", "trace", str(leak), "--run", str(run)]
    write_trace_report(out / "report.html", [verdict], verifier.runs, command)
    say(f"\nTo trace the leak yourself: {shlex.join(command)}")
    say(f"The audit report is {out / 'report.html'}")


def _leak(settings: Settings, data: Dataset, run: Path, index: int, out: Path) -> Path:
    copy = release(run, client_name(index), out / f"{client_name(index)}.safetensors")
    own = partition(data, data_settings(settings), settings.clients.count, settings.seed)[index]
    model = build_model(settings.model, data.input_shape, data.classes)
    leaker = Leaker(model, data.x_train[own], data.y_train[own], settings.training)
    tuned = apply_attack("fine-tune", leaker, [safetensors.torch.load_file(copy)], epochs=3)
    washed = apply_attack("permute", leaker, [tuned])
    say(f"   The leaked model is {accuracy(leaker.holding(washed), data.x_test, data.y_test):.1%} accurate.")
    torch.save(washed, out / "leaked.pt")
    return out / "leaked.pt"


def _unrelated(kind: ModelSettings, training: TrainingSettings, seed: int, data: Dataset, out: Path) -> Path:
    model = build_model(kind, data.input_shape, data.classes, seed + 1)
    train_locally(model, data.x_train, data.y_train, training, seed)
    torch.save(model.state_dict(), out / "unrelated.pt")
    return out / "unrelated.pt"


def _certify(folder: Path) -> None:
    say("   These models are tiny, so releases trace, but the ones that clients trained may not.")
    warnings = logging.getLogger("fedwitness.server")
    warnings.setLevel(logging.ERROR)  # each group would say that again, at length
    try:
        result = certified_example(folder)
    finally:
        warnings.setLevel(logging.NOTSET)
    certificate = result["run-off"]
    claim = f"{'PROVED' if certificate.proved else 'NOT PROVED'} against this: {certificate.covers}"
    say(textwrap.fill(claim, 100, initial_indent="   ", subsequent_indent="   "))
    right, certified = (
        certificate.correct(result.labels).mean(),
        certificate.certified_accuracy(result.labels),
    )
    say(f"   {percent_down(right)} of the test images are classified correctly.")
    say(f"   {percent_down(certified)} are certified: correct, whatever those clients do.")
    command = ["fedwitness", "certify", str(folder), "--attackers", str(result.threat.attackers)]
    say(f"   For all certificates and what they assume: {shlex.join(command)}")
