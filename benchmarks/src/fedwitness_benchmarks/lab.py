"""A deployment of real processes on this machine, for benchmarks to disturb."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tomlkit

from fedwitness.data import load_dataset
from fedwitness.deployment.common.bundle import FLOWER_ENVIRONMENT
from fedwitness.deployment.common.kit import RECEIVED
from fedwitness.deployment.common.roster import KITS
from fedwitness.deployment.provisioning.folder import provision
from fedwitness.deployment.site.receipt_book import check_ledger, find_pages
from fedwitness.deployment.site.recipient import FINAL_MODEL
from fedwitness.deployment.site.supernode import LOOPBACK, free_port
from fedwitness.errors import FedwitnessError
from fedwitness.evidence import paths
from fedwitness.evidence.checking import check_everything
from fedwitness.evidence.reading import Evidence
from fedwitness.settings import load_settings
from fedwitness.settings.task import DataSettings
from fedwitness.verification.trace import Verifier
from fedwitness_benchmarks import settings_log

SERVER = "server"
SITES = ("site-a", "site-b", "site-c")
DATA = {"name": "fashion-mnist-sample", "test_limit": 500}
PATIENCE = 1800.0  # seconds: far beyond any scenario's wait, so that only a hang reaches it
OWN_APP = {"app": {"path": "app"}, "data": DATA | {"size": 12}}
APP_FILES = {
    "lab_app.py": "from fedwitness_benchmarks.stateful_app import client_app, server_app\n",
    "pyproject.toml": """[tool.flwr.app]
components = {serverapp = "lab_app:server_app", clientapp = "lab_app:client_app"}
config = {rounds = 1}
""",
}


class Failed(FedwitnessError):
    """The product did not do what the scenario checks."""


class Lab:
    def __init__(self, folder: Path, config: dict[str, Any], sites: Sequence[str], host: str) -> None:
        self.folder, self.config, self.sites = folder, config, sites
        self.config_file, self.federation, self.run = folder / "config.toml", folder / "fed", folder / "run"
        self.address = f"{host}:{free_port()}"
        self.prefixes: dict[str, list[str]] = {}  # what each party's command is run by
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.configure()
        settings = load_settings(self.config_file)
        provision(settings, self.federation, self.address, sites)
        data = load_dataset(DataSettings(**config["data"]))
        for at, site in enumerate(sites):
            share = slice(at, None, len(sites))
            np.savez(
                self.data(site), x_train=data.x_train[share].numpy(), y_train=data.y_train[share].numpy()
            )

    def configure(self, **changes: Any) -> None:
        self.config |= changes
        settings_log.note(self.config)
        table = dict(self.config)
        if "app" in table:  # it reads its own data, and counts its own rounds
            del table["data"]
            table["app"] = table["app"] | {
                "config": {**table["app"].get("config", {}), "rounds": table.pop("rounds")}
            }
        self.config_file.write_text(tomlkit.dumps(table), encoding="utf-8")

    def kit(self, site: str) -> Path:
        return self.federation / KITS / site

    def data(self, site: str) -> Path:
        return self.folder / f"{site}.npz"

    def log(self, party: str) -> str:
        return (self.folder / f"{party}.log").read_text(errors="replace")

    def start(self, party: str, *more: object) -> None:
        if party == SERVER:
            arguments = ["server", self.config_file, "--federation", self.federation, "--out", self.run]
        else:
            arguments = ["client", self.kit(party), "--data", self.data(party), "--keep-copies"]
            arguments += ["--patience", str(PATIENCE), *([] if "app" in self.config else ["--device", "cpu"])]
        self.spawn(party, [sys.executable, "-m", "fedwitness", *arguments, *more])

    def start_all(self) -> None:
        for party in (SERVER, *self.sites):
            self.start(party)

    def spawn(
        self, party: str, command: Sequence[object], environment: Mapping[str, str] | None = None
    ) -> None:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        ours = {"PATH": path, "OMP_NUM_THREADS": "1", "FLWR_HOME": str(self.folder / "flwr"), "no_proxy": "*"}
        with (self.folder / f"{party}.log").open("ab") as log:
            self.processes[party] = subprocess.Popen(
                [*self.prefixes.get(party, []), *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **FLOWER_ENVIRONMENT, **ours, **(environment or {})},
            )

    def flwr(self, address: str, *arguments: object, authority: Path | None = None) -> None:
        """Run `flwr ARGUMENTS` against the SuperLink at that address."""
        trust = {"root-certificates": str(authority)} if authority else {"insecure": True}
        connections = {"superlink": {"default": "lab", "lab": {"address": address, **trust}}}
        (self.folder / "flwr").mkdir(exist_ok=True)
        (self.folder / "flwr/config.toml").write_text(tomlkit.dumps(connections), encoding="utf-8")
        self.spawn("flwr", ["flwr", *arguments, "lab"])
        self.wait_for_exit("flwr")

    def kill(self, party: str) -> None:
        self.processes[party].kill()
        self.processes.pop(party).wait()

    def entries(self, kind: str | None = None) -> list[dict[str, Any]]:
        """The ledger's whole lines, unchecked, while it is being written."""
        ledger = self.run / paths.LEDGER
        every = map(json.loads, ledger.read_bytes().split(b"\n")[:-1] if ledger.exists() else [])
        return [entry for entry in every if kind in (None, entry["kind"])]

    @property
    def finished_rounds(self) -> int:
        return max((entry["round"] for entry in self.entries("checkpoint")), default=0)

    def wait_until(self, happened: Callable[[], object], what: str) -> None:
        until = time.monotonic() + PATIENCE
        while not happened():
            failed = [party for party, process in self.processes.items() if process.poll()]
            if (failed or time.monotonic() > until) and not happened():
                logs = "".join(f"\n{party}:\n{self.log(party)[-1500:]}" for party in failed or self.processes)
                raise Failed(f"Waited in vain until {what}.{logs}")
            time.sleep(0.05)

    def wait_for_exit(self, *parties: str) -> None:
        parties = parties or tuple(self.processes)
        self.wait_until(lambda: all(self.processes[each].poll() == 0 for each in parties), f"{parties} ended")

    def close(self) -> None:
        for party, process in list(self.processes.items()):
            with suppress(psutil.NoSuchProcess):
                family = (
                    psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
                )
                for child in family:
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            self.kill(party)

    def audit(self) -> dict[str, int]:
        """Raises unless the run is whole, and each copy on a site's disk traces to that site alone."""
        run = Evidence.open(self.run)
        receipts = check_everything(run).receipts
        rounds = [checkpoint.round for checkpoint in run.checkpoints if checkpoint.finishes_round]
        measured = [
            json.loads(line)["round"] for line in (self.run / paths.METRICS).read_bytes().splitlines()
        ]
        if not rounds == measured == list(range(1, self.config["rounds"] + 1)):
            raise Failed(f"The ledger has rounds {rounds}, and the metrics {measured}.")
        verifier, traced = Verifier(self.run), 0
        for site in self.sites:
            received = self.kit(site) / RECEIVED
            check_ledger(find_pages(received), self.run)
            if not any(received.glob(f"*/{FINAL_MODEL}")):
                raise Failed(f"{site} has no final model.")
            for copy in received.glob("*/*.safetensors"):
                if (accused := verifier.trace(copy).accused) != [site]:
                    raise Failed(f"{copy} traces to {accused}.")
                traced += 1
        return {"rounds": len(rounds), "recorded": len(run.copies), "receipts": receipts, "traced": traced}


@contextmanager
def open_lab(
    config: Mapping[str, Any], sites: Sequence[str] = SITES, host: str = LOOPBACK, model_code: str = ""
) -> Iterator[Lab]:
    """`model_code` becomes the module `lab_model`. `OWN_APP` in `config` runs `stateful_app`."""
    folder = Path(tempfile.mkdtemp(prefix="fedwitness-lab-"))
    try:
        (folder / "lab_model.py").write_text(model_code, encoding="utf-8")
        (folder / "app").mkdir()
        for name, text in APP_FILES.items():
            (folder / "app" / name).write_text(text, encoding="utf-8")
        lab = Lab(folder, {"device": "cpu", "data": DATA, **config}, sites, host)
        try:
            yield lab
        finally:
            lab.close()
    finally:
        shutil.rmtree(folder)
