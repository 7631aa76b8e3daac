"""Starting, joining, losing and leaving Ray."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import psutil
import pytest
import ray
import torch
from flwr.clientapp import ClientApp
from ray.cluster_utils import Cluster
from runs import small_settings
from simulation.probe_app import ask, make_app

from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.settings.task import SimulationSettings
from fedwitness.simulation import ray_session
from fedwitness.simulation.ray_backend import ray_grid
from fedwitness.simulation.ray_guard import NO_TPU, guarded
from fedwitness.simulation.ray_home import is_alive, kill_processes, private_home
from fedwitness.simulation.simulate import simulate

ONE = SimulationSettings(workers=1)
NET = """
import os
from torch import nn
from sizes import WIDTH

def make():
    open(os.path.join({marks!r}, str(os.getppid())), "w").close()
    return nn.Sequential(nn.Flatten(), nn.Linear(144, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10))
"""


@contextmanager
def leaving_nothing():
    """Gives a function to call once Ray is up."""
    noted = {}
    before = (
        set(psutil.Process().children(recursive=True)),
        dict(os.environ),
        signal.getsignal(signal.SIGTERM),
    )

    def note():
        noted["processes"] = set(psutil.Process().children(recursive=True)) - before[0]
        noted["folder"] = Path(ray._private.worker._global_node.temp_dir)
        assert len(noted["processes"]) >= 2 and noted["folder"].exists()

    yield note
    assert not any(map(is_alive, noted["processes"])) and not noted["folder"].exists()
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == before[1:] and not ray.is_initialized()


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_leaves_nothing_behind(number, ending):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with leaving_nothing() as note, pytest.raises(ending), ray_grid(make_app(), 2, ONE, "cpu", 0):
            note()
            signal.raise_signal(number)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    ("victim", "code", "message"),
    [("simulation", -signal.SIGKILL, "was killed"), ("gcs_server", 2, "no longer answers")],
)
def test_a_sudden_death_is_reported_and_leaves_nothing_behind(victim, code, message, tmp_path):
    config, ledger = tmp_path / "config.toml", tmp_path / "run/ledger.jsonl"
    config.write_text('rounds = 1000\n[data]\nname = "fashion-mnist-sample"\n[simulation]\nworkers = 1\n')
    command = [sys.executable, "-m", "fedwitness", "simulate", config, "--out", tmp_path / "run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as simulation:
        try:
            while not ledger.exists() or '"copy"' not in ledger.read_text():
                assert simulation.poll() is None, simulation.stderr.read()
                time.sleep(0.1)
            processes = psutil.Process(simulation.pid).children(recursive=True)
            named = {p.name(): p for p in psutil.Process(simulation.pid).children()}
            folder = Path(named["raylet"].environ()["HOME"])
            named.get(victim, simulation).kill()
            out, err = simulation.communicate(timeout=240)
        finally:
            simulation.kill()
    assert (simulation.returncode, out) == (code, "") and message in err and "Traceback" not in err
    deadline = time.monotonic() + 120
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert not folder.exists()


def test_our_own_ray_answers_only_those_who_can_read_its_token():
    with ray_grid(make_app(), 1, ONE, "cpu", 0) as grid:
        assert ask(grid, grid.get_node_ids()[0]).has_content()
        home = Path(ray._private.worker._global_node.temp_dir).parent
        token = (home / "auth_token").read_text()
        head, node = ray_session.lifelines()
        calls = {head: "NodeInfoGcsService/GetClusterId", node: "NodeManagerService/GetSystemConfig"}
        for address, method in calls.items():
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                call = channel.unary_unary(f"/ray.rpc.{method}")
                with pytest.raises(grpc.RpcError) as refusal:
                    call(b"", timeout=60)
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
                assert call(b"", timeout=60, metadata=[("authorization", f"Bearer {token}")])
        assert home.stat().st_mode & 0o077 == 0
        shown = [path.read_text(errors="replace") for path in home.glob("*/session_2*/logs/*.*")]
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                shown += [*process.cmdline(), *process.environ().values()]
        assert len(shown) > 50 and not any(token in text for text in shown)


def test_an_unreachable_cluster_is_an_error(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{closed.getsockname()[1]}", "no-port", "ray://127.0.0.1:1"):
            settings = small_settings(simulation={"backend": "ray", "ray_address": address})
            with pytest.raises(InputError, match="No Ray cluster answers"):
                simulate(settings, tmp_path, resume=True)
    assert Evidence.open(tmp_path).latest.round == 0


@pytest.fixture(scope="module")
def cluster():
    with private_home() as home:
        options = {"num_cpus": 1, "num_gpus": 0, "temp_dir": str(home), "include_dashboard": False}
        (home / "ray").mkdir()  # where the head leaves its address
        try:
            with guarded(home):
                nodes = Cluster(shutdown_at_exit=False)
                for _ in range(2):
                    nodes.add_node(resources=dict(NO_TPU), node_ip_address="127.0.0.1", **options)
            yield nodes.address
        finally:
            kill_processes(home)
            ray.experimental.internal_kv._internal_kv_reset()


def test_a_users_model_trains_on_both_nodes_of_a_cluster_as_it_does_inline(cluster, tmp_path):
    code, marks = tmp_path / "code", tmp_path / "marks"
    for folder in (code, marks):
        folder.mkdir()
    (code / "net.py").write_text(NET.format(marks=str(marks)))
    (code / "sizes.py").write_text("WIDTH = 32")
    exact = {
        "model": {"factory": "net:make", "folder": code},
        "watermark": {"enabled": False},
        "aggregation": {"noise": "off"},
    }
    inline = Evidence.open(simulate(small_settings(rounds=1, **exact), tmp_path / "inline"))

    class BothNodesTrained(Exception):
        pass

    def until_both_nodes_trained(checkpoint):
        assert len(checkpoint.contributions) == 4
        if len(list(marks.iterdir())) == 3:  # the parents of this process and of the two workers
            raise BothNodesTrained
        time.sleep(0.5)

    def remove_the_code_once_joined():
        while not ray.is_initialized():
            time.sleep(0.01)
        shutil.rmtree(code)  # as on a node that never had it

    threading.Thread(target=remove_the_code_once_joined, daemon=True).start()
    settings = small_settings(rounds=400, simulation={"backend": "ray", "ray_address": cluster}, **exact)
    with suppress(BothNodesTrained):
        simulate(settings, tmp_path / "ray", on_round=until_both_nodes_trained)

    assert len(list(marks.iterdir())) == 3 and not code.exists()
    torch.testing.assert_close(Evidence.open(tmp_path / "ray").weights(1), inline.weights(1))
    assert ray_session.why_unreachable(cluster) is None and not ray.is_initialized()


def test_an_app_that_workers_cannot_load_is_an_error(cluster):
    class Unloadable(ClientApp):
        def __reduce__(self):
            return __import__, ("a_package_that_only_the_server_has",)

    there = SimulationSettings(ray_address=cluster, workers=1)
    with (
        pytest.raises(InputError, match="only_the_server_has"),
        ray_grid(Unloadable(), 1, there, "cpu", 0) as grid,
    ):
        ask(grid, grid.get_node_ids()[0])
