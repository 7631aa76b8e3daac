"""A long run that prunes as it goes: its size, whether its copies trace and can be bundled, and framing."""

import statistics
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file

from fedwitness.client.site import Site
from fedwitness.data import DEMO_DATA, Dataset, load_dataset, partition
from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.bundle import Bundle
from fedwitness.evidence.checking import check_everything
from fedwitness.evidence.pruning import Pruner
from fedwitness.evidence.recording import Recorder, write_tensors
from fedwitness.models import build_model
from fedwitness.research.attacks.removal.catalogue import apply_attack
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.server.opening import open_run
from fedwitness.server.release import release
from fedwitness.server.rules.table import rule_for
from fedwitness.server.training_round import TrainingRound
from fedwitness.settings import Settings
from fedwitness.settings.evidence import DEFAULT_KEEP
from fedwitness.simulation.sites import client_name, data_settings
from fedwitness.tensors import pick_device
from fedwitness.verification.bundles.checking import check_verdict
from fedwitness.verification.trace import Verifier
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.framing_models import PLAIN
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.scenarios import framing

Row = dict[str, Any]

# Rounds, the images' sides, and how often a trained copy is kept: it takes longer to trace than one as sent.
SIZES = {"smoke": (4, (12,), 2), "standard": (500, (28,), 10), "full": (500, (28, 12), 1)}
CLIENTS, EXAMPLES_EACH = 4, 128
WASHES = ("fine-tune", "quantise", "prune", "disguise")
# Those in which attackers score highest without the allowance.
SCENES = ("head", "middle layer, victim's own data", "weight decay", "Adam with weight decay")
# The kinds of leak that each row of the two summaries counts together.
RELEASES = ("release", *(f"release, {wash}" for wash in WASHES))
TRACED_TOGETHER = {
    "sent": ("sent",),
    "trained": ("trained",),
    "washed": ("sent, fine-tune", "sent, quantise", "sent, disguise"),
    "zeroed": ("sent, prune",),
    "release": RELEASES,
}
BUNDLED_TOGETHER = {
    "release": RELEASES,
    "sent": ("sent",),
    "worn": ("trained", "sent, fine-tune", "sent, quantise", "sent, prune"),
    "disguised": ("sent, disguise",),
}


def run(bench: Bench) -> None:
    rounds, sides, every = SIZES[bench.size]
    scenes = [(name, 2, scene) for name in PLAIN for scene in SCENES]  # two clients: the least blur
    long = {
        f"long-{side}-seed{s}": partial(_long_run, rounds, side, every, s)
        for side in sides
        for s in bench.seeds
    }
    framings = {
        f"framing-{at}-seed{seed}": partial(framing.play, *scene, 12, seed, _prune_all)
        for at, scene in enumerate(scenes[:1] if bench.size == "smoke" else scenes)
        for seed in bench.seeds
    }
    computations: dict[str, Any] = long | framings
    results = bench.measure_all(computations)
    for table in ("size", "leaks"):
        rows = [row for key in long for row in results[key][table]]
        bench.table(table, list(rows[0]), [list(row.values()) for row in rows])
    _summarise(bench, [results[key] for key in list(long)[: len(bench.seeds)]])
    tried = [row for key in framings for row in results[key] if row["form"] != "guess"]
    bench.table("framing", framing.HEADER, [framing.summary(tried)])


def _summarise(bench: Bench, runs: list[dict[str, list[Row]]]) -> None:
    """Write the tables `traces` and `bundles`, for the runs on the largest images."""

    def of(kinds: tuple[str, ...], column: str) -> list[Any]:
        return [row[column] for run in runs for row in run["leaks"] if row["leak"] in kinds]

    traces, bundles = [], []
    for name, kinds in TRACED_TOGETHER.items():
        medians = of(kinds, "median score")
        # A release is one leak of its kind. The others' medians cannot be joined, so they give a range.
        ends = [statistics.median(medians)] if kinds == RELEASES else [min(medians), max(medians)]
        median = " to ".join(dict.fromkeys(f"{end:.{int(end < 10)}f}" for end in ends))
        traced = f"{sum(of(kinds, 'traced'))}/{sum(of(kinds, 'leaks'))}"
        traces.append([name, traced, min(of(kinds, "lowest score")), median])
    weights = runs[0]["size"][0]["model MB"] * 1e6 / torch.float32.itemsize
    for name, kinds in BUNDLED_TOGETHER.items():
        shown = max(filter(None, of(kinds, "most weights shown")), default=None)
        hold = f"{sum(of(kinds, 'bundles that hold'))}/{sum(of(kinds, 'bundles tried'))}"
        bundles.append([name, hold, shown, shown and shown / weights])
    bench.table("traces", ["leaks", "traced", "lowest score", "median score"], traces)
    bench.table("bundles", ["leaks", "bundles that hold", "most weights shown", "share"], bundles)


class _HardPruner(Pruner):
    """A staged run is too short for much to be due. This leaves whole only the two that always stay so."""

    def due(self, models: Iterable[int]) -> list[int]:
        return [number for number in models if number]


def _prune_all(folder: Path) -> None:
    with Recorder(folder) as recorder:
        _HardPruner(recorder, DEFAULT_KEEP).prune(recorder, range(recorder.latest.model))


def _long_run(rounds: int, side: int, every: int, seed: int) -> dict[str, list[Row]]:
    source = {"name": DEMO_DATA.stem, "size": side, "train_limit": CLIENTS * EXAMPLES_EACH, "test_limit": 10}
    task = {"rounds": rounds, "data": source, "clients": {"count": CLIENTS}, "model": {"name": "small-cnn"}}
    settings = tasks.settings_of(seed, task, {"evidence": {"prune": True}})
    with TemporaryDirectory() as name:
        scratch, folder = Path(name), Path(name, "run")
        site = _federate(settings, scratch, every)
        release(folder, site.name, scratch / "release.safetensors")
        verifier, leaker = (
            Verifier(folder),
            Leaker(site.model, site.data.x_train, site.data.y_train, site.training),
        )
        checked, model = check_everything(verifier.runs[0]), (folder / paths.GLOBAL).stat().st_size
        whole = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        leaks = {kind: sorted(scratch.glob(f"{kind}-*")) for kind in ("sent", "trained")}
        leaks["release"] = [scratch / "release.safetensors"]
        for wash in WASHES:
            for kind, originals in [("release", leaks["release"]), ("sent", leaks["sent"][:: 5 * every])]:
                washed = leaks[f"{kind}, {wash}"] = [scratch / f"{wash}.{path.name}" for path in originals]
                for path, out in zip(originals, washed, strict=True):
                    write_tensors(out, apply_attack(wash, leaker, [load_file(path)]))
        size = {
            "model MB": model / 1e6,
            "rounds": rounds,
            "pruned": checked.pruned,
            "times the model": whole / model,
        }
        rows = [
            {"side": side, "leak": kind} | _examine(verifier, site.name, files)
            for kind, files in leaks.items()
        ]
        return {"size": [size], "leaks": rows}


def _federate(settings: Settings, scratch: Path, every: int) -> Site:
    """Keeps the first site's copies."""
    data = load_dataset(data_settings(settings))
    model = build_model(settings.model, data.input_shape, data.classes, settings.seed)
    shares = (
        Dataset(data.x_train[rows], data.y_train[rows], data.x_test, data.y_test, data.domain_train[rows])
        for rows in partition(data, data_settings(settings), CLIENTS, settings.seed)
    )
    device = pick_device(settings.device)
    sites = [
        Site(client_name(at), model, share, settings.training, device) for at, share in enumerate(shares)
    ]
    issuer = open_run(scratch / "run", settings, model, data.input_shape, data.classes)
    with issuer.run:
        for number in range(1, settings.rounds + 1):
            round = TrainingRound(issuer, number, rule_for(issuer))
            for site in sites:
                trained = site.train(sent := round.copy_for(site.name), number)
                if site is sites[0]:
                    write_tensors(scratch / f"sent-{number:06}.safetensors", sent)
                if site is sites[0] and (number + 1) % every == 0:
                    write_tensors(scratch / f"trained-{number:06}.safetensors", trained)
                round.accept(site.name, trained, len(site.data.y_train))
            round.finish(lambda _: None)
    return sites[0]


def _examine(verifier: Verifier, leaker: str, files: list[Path]) -> Row:
    """Up to ten of the traced ones, evenly spread, are bundled too."""
    verdicts = {path: verifier.trace(path) for path in files}
    traced = [path for path, verdict in verdicts.items() if verdict.accused == [leaker]]
    tried, shown = traced[:: max(1, -(-len(traced) // 10))], []
    key = verifier.runs[0].folder / paths.PUBLIC_KEY
    for path in tried:
        try:
            (written,) = verifier.bundle(verdicts[path], path, path.with_name(f"bundle.{path.stem}"))
        except InputError:
            continue
        check_verdict(written.folder, path, key)
        excerpt = next(iter(Bundle.read(written.folder, key).excerpts.values()))
        shown.append(sum(patch.values.numel() for patch in excerpt.patches.values()))
    scores = [next(c.score for c in verdict.clients if c.name == leaker) for verdict in verdicts.values()]
    return {
        "leaks": len(files),
        "traced": len(traced),
        "innocents named": sum(len(set(verdict.accused) - {leaker}) for verdict in verdicts.values()),
        "lowest score": min(scores),
        "median score": statistics.median(scores),
        "bundles tried": len(tried),
        "bundles that hold": len(shown),
        "most weights shown": max(shown, default=None),
    }
