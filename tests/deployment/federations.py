"""A small provisioned federation, and its parties as threads of the test's process."""

import sys
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, Future, wait

import numpy as np
from flwr.proto.node_pb2 import NodeInfo
from runs import small_settings

from fedwitness.data import load_dataset
from fedwitness.deployment.common.kit import Kit
from fedwitness.deployment.common.site_keys import as_pem
from fedwitness.deployment.common.task import Task
from fedwitness.deployment.coordinator.serving import coordinating, serve
from fedwitness.deployment.provisioning.folder import provision
from fedwitness.deployment.site.app_participant import AppParticipant, kits_app
from fedwitness.deployment.site.participant import Participant
from fedwitness.deployment.site.receipt_book import check_ledger, find_pages
from fedwitness.deployment.site.running import take_part
from fedwitness.deployment.site.supernode import free_port
from fedwitness.evidence.checking import check_everything
from fedwitness.evidence.reading import Evidence
from fedwitness.flower._internals import simulated_run
from fedwitness.settings import load_settings
from fedwitness.simulation.inline import InlineGrid
from fedwitness.verification.trace import Verifier

PATIENCE = 300  # never reached unless a test fails
QUICK = {"data": {"train_limit": 300, "test_limit": 50}, "training": {"steps": 4}}


def wait_until(happened):
    until = time.monotonic() + PATIENCE
    while not happened():
        assert time.monotonic() < until
        time.sleep(0.02)


def in_background(function, *arguments, **keywords):
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def outcome_of(server, *sites):
    """What the server returns, once every site has the final model."""
    for ended in wait([server, *sites], PATIENCE, FIRST_EXCEPTION).done:
        ended.result()  # a site's failure, for which the server would wait in vain
    assert all(site.result(0) for site in sites)
    return server.result(0)


def start_app_site(kit_folder, node_config):
    """Returns once the site has started, since these threads share one import system."""

    started = threading.Event()

    def take_part_as_site():
        kit = Kit.open(kit_folder)
        with kits_app(kit) as (app, outline):
            site = AppParticipant(kit, app, outline, node_config, kit.folder / "received", keep_copies=True)
            site.prepare()
            started.set()
            return take_part(site, PATIENCE)

    site = in_background(take_part_as_site)
    wait_until(lambda: site.done() or started.is_set())
    if site.done():
        site.result()  # a failure, for which the server would wait in vain
    return site


def deploy_app(lab):
    """A lab's whole run, with the parties as threads. They save the seconds that a process takes to start."""
    for name in ("task", "client", "server"):  # another app's, which its threads may have left
        sys.modules.pop(name, None)
    server = in_background(serve, load_settings(lab.config_file), lab.federation, lab.run)
    wait_until(lambda: server.done() or (lab.run / "status.json").exists())  # it has imported all it needs
    sites = []
    for at, name in enumerate(lab.sites):
        config = {"data": str(lab.data(name)), "partition-id": at, "num-partitions": 2}
        sites.append(start_app_site(lab.kit(name), config))
    assert outcome_of(server, *sites) == {}
    return lab.audit()


class Sandbox:
    def __init__(self, folder, sites=("a", "b"), **changes):
        self.folder, self.federation, self.run = folder, folder / "fed", folder / "run"
        self.settings = small_settings(**QUICK | changes)
        self.address = f"127.0.0.1:{free_port()}"
        self.said = []
        provision(self.settings, self.federation, self.address, sites)
        data, self.data = load_dataset(self.settings.data), folder / "data.npz"
        np.savez(self.data, x_train=data.x_train.numpy(), y_train=data.y_train.numpy())

    def kit(self, site, **keywords):
        return Kit.open(self.federation / "kits" / site, **keywords)

    def participant(self, site, kind=Participant):
        return kind(self.kit(site), self.data, self.folder / site, "cpu", keep_copies=True)

    def start_server(self, **keywords):
        return in_background(
            serve, self.settings, self.federation, self.run, say=self.said.append, **keywords
        )

    def start_site(self, participant):
        return in_background(take_part, participant, PATIENCE)

    def entries(self, kind):
        return list(Evidence.open(self.run).of_kind(kind))

    def check(self, *sites):
        """The run is finished and verifies, and every copy that these sites got traces to its site."""
        run = Evidence.open(self.run)
        check_everything(run)
        rounds = [checkpoint.round for checkpoint in run.checkpoints if checkpoint.finishes_round]
        assert rounds == list(range(1, self.settings.rounds + 1))
        verifier = Verifier(self.run)
        for site in sites:
            check_ledger(find_pages(self.folder / site), self.run)
            copies = list((self.folder / site).glob("*/*.safetensors"))
            assert copies
            assert [verifier.trace(copy).accused for copy in copies] == [[site]] * len(copies)

    def contributors(self):
        return [{c.client for c in each.contributions} for each in Evidence.open(self.run).checkpoints[1:]]


class KeyedGrid(InlineGrid):
    def __init__(self, participants, run):
        def app(message, context):
            return participants[context.node_config["partition-id"]](message, context)

        super().__init__(app, len(participants), run)
        self.keys = [as_pem(each.kit.description.public_key) for each in participants]

    def get_nodes(self):
        return [NodeInfo(node_id=n, public_key=self.keys[at], name="a") for n, at in self.partitions.items()]


def coordinate(box, participants, on_round=lambda *_, **__: None):
    with simulated_run() as run:
        grid, task = KeyedGrid(participants, run), Task.of_server(box.settings)
        with coordinating(box.settings, box.federation, box.run, grid, task, box.said.append) as coordinator:
            return coordinator.run(on_round)
