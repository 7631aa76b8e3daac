"""The images' commands, run for real on what the compose files mount. No Docker engine is involved."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import yaml

DOCKER = Path(__file__).parents[2] / "docker"


def services(name):
    return yaml.safe_load((DOCKER / f"compose.{name}.yaml").read_text())["services"]


def commands(image):
    """The image's health check, and its entry command."""
    stage = (DOCKER / "Dockerfile").read_text().partition(f" AS {image}\n")[2].partition("\nFROM ")[0]
    health, entry = map(json.loads, re.findall(r"CMD (\[.*\])", stage))
    return health[1:], entry


def mounts(service):
    return {volume["target"]: volume.get("read_only", False) for volume in service["volumes"]}


@pytest.mark.parametrize(
    ("name", "in_one_box"), [("server", "server"), ("site", "site-a"), ("site", "site-b")]
)
def test_one_box_and_separate_machines_differ_only_in_ports_and_sources(name, in_one_box):
    (alone,), together = services(name).values(), services("one-box")[in_one_box]
    assert mounts(alone) == mounts(together)
    differing = {key for key in alone | together if alone.get(key) != together.get(key)}
    assert differing <= {"volumes", "ports", "depends_on", "environment"} and "ports" not in together
    assert alone["read_only"] and alone["cap_drop"] == ["ALL"]


def test_the_entry_commands_and_health_checks_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = "--mode deployment --input-shape 1,12,12 --model softmax --rounds 1"
    assert cli("init", "config/fedwitness.toml", *flags.split()).code == 0
    assert (
        cli(
            "provision", "config/fedwitness.toml", "--out", "fed", "--address", address, "--site", "site-a"
        ).code
        == 0
    )
    for folder in ("data", "runs", "received/site-a"):
        Path(folder).mkdir(parents=True)
    images = np.random.default_rng(0).integers(0, 256, (40, 12, 12), np.uint8)
    np.savez("data/site-a.npz", x=images, y=np.arange(40) % 10)

    def container(name, image):
        """Its two commands, in a root folder that holds a copy of its mounts and nothing else."""
        root = tmp_path / f"root-of-{name}"
        for volume in services("one-box")[name]["volumes"]:
            source, target = Path(volume["source"]), Path(f"{root}{volume['target']}")
            target.parent.mkdir(parents=True, exist_ok=True)
            if volume.get("read_only"):
                (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
            else:
                target.symlink_to(source.resolve())
        return [
            [
                f"{root}{word}" if word.startswith("/") else address if ":9443" in word else word
                for word in words
            ]
            for words in commands(image)
        ]

    def start(words):
        environment = os.environ | {"HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen([sys.executable, "-m", "fedwitness", *words], env=environment)
        stack.enter_context(process)
        stack.callback(process.terminate)
        return process

    (server_health, server_entry), (site_health, site_entry) = (
        container("server", "server"),
        container("site-a", "client"),
    )
    assert cli(*server_health).code == cli(*site_health).code == 2
    with ExitStack() as stack:
        server, deadline = start(server_entry), time.monotonic() + 300
        while cli(*server_health).code:
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.5)
        assert cli(*site_health).code == 0
        assert start(site_entry).wait(300) == 0
        assert server.wait(300) == 0
    (model,) = Path("received/site-a").glob("*/model.safetensors")
    assert json.loads(cli("trace", model, "--run", "runs/run", "--json").out)["accused"] == ["site-a"]
