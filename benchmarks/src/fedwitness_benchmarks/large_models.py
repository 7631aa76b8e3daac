"""The time and memory that marking and tracing take on a large language model with random weights."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from threading import Event, Thread

import psutil
import torch
from torch import nn

from fedwitness.evidence.recording import write_tensors
from fedwitness.models.discovery import discover
from fedwitness.tensors import size_in_bytes
from fedwitness.verification.trace import trace
from fedwitness.wrappers.opening import WrappedRun
from fedwitness_benchmarks.extras import needs
from fedwitness_benchmarks.timing import in_fresh_process

# Width, the perceptron's width, blocks, heads, key heads and vocabulary. 135M is SmolLM2's shape.
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 100),
    "135M": (576, 1536, 30, 9, 3, 49152),
    "1B": (2048, 8192, 16, 32, 8, 16384),
}
COPIES = 3  # timed after the first, which also calibrates the round
LEAKER = "recipient"  # gets a release, and no copy to train
SAMPLING_SECONDS = 0.02  # shorter than filling the largest tensor takes

Figures = dict[str, float]


def measure(shape: str) -> Figures:
    """Seconds, and peak bytes above those of the bare libraries. Marking's include the model itself."""
    with TemporaryDirectory() as scratch:
        return in_fresh_process(_mark, shape, Path(scratch)) | in_fresh_process(_trace, Path(scratch))


def _mark(shape: str, folder: Path) -> Figures:
    build, figures = _builder(shape), dict[str, float]()
    with _peak(figures, "marking bytes"):
        model, settings = build(), {"device": "cpu"}
        found = discover(model, None, {"input_ids": torch.randint(SHAPES[shape][-1], (2, 32))})
        issuer = WrappedRun(folder / "run", model, found, settings, averages=True).open(resume=False)
        marking = []
        for client in range(1 + COPIES):
            copy, started = None, time.perf_counter()  # a server lets each copy go once it is sent
            copy = issuer.issue(f"client-{client}", 1, "train")
            marking.append(time.perf_counter() - started)
        copy = None
        copy = issuer.issue(LEAKER, 0, "release")
    started = time.perf_counter()
    write_tensors(folder / "leak.safetensors", copy)
    figures["writing"] = time.perf_counter() - started
    size = size_in_bytes(dict(model.named_parameters()))
    return figures | {"model bytes": size, "first copy": marking[0], "marking": median(marking[1:])}


def _trace(folder: Path) -> Figures:
    figures, started = dict[str, float](), time.perf_counter()
    with _peak(figures, "tracing bytes"):
        if trace(folder / "leak.safetensors", folder / "run").accused != [LEAKER]:
            raise RuntimeError("The timed trace did not name the leaker.")
    return figures | {"tracing": time.perf_counter() - started}


def _builder(shape: str) -> Callable[[], nn.Module]:
    transformers = needs("transformers")
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    )
    sizes = dict(zip(names.split(), SHAPES[shape], strict=True))
    config, architecture = (
        transformers.LlamaConfig(**sizes, tie_word_embeddings=True),
        transformers.LlamaForCausalLM,
    )
    return lambda: architecture(config)


@contextmanager
def _peak(figures: Figures, name: str) -> Iterator[None]:
    """Records the most memory held. Mapped files are left out, since the system takes those back at need."""
    process, done = psutil.Process(), Event()

    def held() -> int:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def watch() -> None:
        while not done.wait(SAMPLING_SECONDS):
            figures[name] = max(figures[name], held() - before)

    before, figures[name] = held(), 0
    (watcher := Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
