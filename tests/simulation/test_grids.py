"""Both backends keep Flower's contract. The Ray tests share one Ray, and run in this order."""

import ipaddress
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from flwr.common.constant import ErrorCode
from ray._private import services
from simulation.probe_app import all_workers, ask, make_app, order

from fedwitness.settings.task import SimulationSettings
from fedwitness.simulation import inline_grid
from fedwitness.simulation.ray_backend import ray_grid

pytestmark = pytest.mark.xdist_group("grids")


@pytest.fixture(scope="module")
def on_ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            services, "node_ip_address_from_perspective", lambda *_: pytest.fail("asked a DNS address")
        )
        patch.setenv("RAY_ADDRESS", "127.0.0.1:1")  # not asked for in the settings, so it must be ignored
        torch.set_num_threads(2)
        with ray_grid(make_app(), 4, SimulationSettings(workers=2), "cpu", 0) as grid:
            yield grid
        torch.set_num_threads(1)


@pytest.fixture(params=["inline", "ray"])
def grid(request):
    if request.param == "ray":
        yield request.getfixturevalue("on_ray")
    else:
        with inline_grid(make_app(), 4) as inline:
            yield inline


def test_each_node_answers_for_its_own_partition(grid):
    messages = [order(node) for node in grid.get_node_ids()]
    replies = {reply.metadata.reply_to_message_id: reply for reply in grid.send_and_receive(messages)}
    for message in messages:
        reply, node = replies[message.metadata.message_id], message.metadata.dst_node_id
        assert reply.metadata.src_node_id == node
        assert reply.content["about"]["partition-id"] == grid.partitions[node]
        assert reply.content["about"]["home"] == str(Path.home())
    assert grid.pull_messages(list(replies)) == []
    assert grid.push_messages([order(max(grid.get_node_ids()) + 1)]) == []


def test_a_nodes_state_passes_through_concurrent_messages(grid):
    node = grid.get_node_ids()[0]
    with ThreadPoolExecutor(6) as pool:
        calls = sorted(pool.map(lambda _: ask(grid, node).content["about"]["calls"], range(6)))
    assert calls == list(range(calls[0], calls[0] + 6))


def test_an_exception_is_that_clients_error_reply(grid):
    node = grid.get_node_ids()[1]
    error = ask(grid, node, fail=True).error
    assert (error.code, error.reason) == (ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "ValueError: as asked")
    assert ask(grid, node).has_content()


def test_the_server_and_other_nodes_go_on_while_a_client_works(on_ray, tmp_path):
    slow, quick = on_ray.get_node_ids()[:2]
    all_workers(on_ray, 2)
    ids = on_ray.push_messages([order(slow, until=str(tmp_path / "go"))])
    try:
        assert ask(on_ray, quick).has_content()
        assert on_ray.pull_messages(ids) == []
        assert on_ray.send_and_receive([order(slow)], timeout=0.05) == []
    finally:
        (tmp_path / "go").touch()
    on_ray.wait_for_reply(ids, 240)
    assert len(on_ray.pull_messages(ids)) == 1


def test_the_server_leaves_the_cores_to_busy_workers_and_takes_them_back(on_ray, tmp_path):
    ids = on_ray.push_messages([order(node, until=str(tmp_path / "go")) for node in on_ray.get_node_ids()])
    while_busy, replies = torch.get_num_threads(), []
    (tmp_path / "go").touch()
    while len(replies) < len(ids):
        on_ray.wait_for_reply(ids, 1)
        replies += on_ray.pull_messages(ids)
    assert (while_busy, torch.get_num_threads()) == (1, 2)


def test_ray_stays_on_loopback_without_its_api_server(on_ray):
    raylet = psutil.Process(ask(on_ray, on_ray.get_node_ids()[0]).content["about"]["parent"])
    home = raylet.environ()["HOME"]
    assert "type: local" in Path(home, "ray_bootstrap_config.yaml").read_text()
    assert raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    children = psutil.Process().children()
    started = [child for child in children if f"{home}/r/session_" in str(child.as_dict(["cmdline"]))]
    assert sorted(process.name() for process in started) == ["gcs_server", "raylet"]

    sockets = [each for p in (*started, *raylet.children()) for each in p.net_connections()]
    addresses = {ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end}
    assert addresses and all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses)


def test_a_dead_worker_is_replaced_and_costs_at_most_its_own_reply(on_ray):
    before, (doomed, *others) = all_workers(on_ray, 2), on_ray.get_node_ids()
    replies = on_ray.send_and_receive([order(doomed, die=True), *map(order, others)])
    errors = [(r.metadata.src_node_id, r.error.code) for r in replies if r.has_error()]
    assert len(replies) == 4 and errors == [(doomed, ErrorCode.CLIENT_APP_CRASHED)]

    [survivor] = {reply.content["about"]["pid"] for reply in replies if reply.has_content()} & before
    os.kill(survivor, signal.SIGKILL)  # while it is idle
    assert not all_workers(on_ray, 2) & before


def test_a_worker_short_of_gpu_memory_makes_way_and_costs_no_reply(on_ray):
    crowded, last = all_workers(on_ray, 2)
    nodes = on_ray.get_node_ids()
    while psutil.pid_exists(crowded):
        replies = on_ray.send_and_receive([order(node, crowded_on=crowded) for node in nodes])
        assert [reply.content["about"]["pid"] for reply in replies] == [last] * 4
    assert "out of memory" in ask(on_ray, nodes[0], crowded_on=last).error.reason
