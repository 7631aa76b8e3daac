"""Flower's SuperLink state, kept in memory and in step with the roster.

It holds nothing that a crash could lose: the ledger is the only record.
"""

import hashlib
import threading
from datetime import UTC, datetime
from pathlib import Path

from flwr.app import Message

from fedwitness.deployment.common.bundle import PYPROJECT
from fedwitness.deployment.common.probe import VERSION
from fedwitness.deployment.common.roster import LiveRoster, Roster
from fedwitness.deployment.coordinator.transfers import Transfers
from fedwitness.flower._internals import (
    FLWR_IN_MEMORY_DB_NAME,
    HEARTBEAT_DEFAULT_INTERVAL,
    NOOP_FEDERATION_ID,
    NOOP_FLWR_AID,
    Fab,
    InMemoryLinkState,
    LinkStateFactory,
    NodeInfo,
    NodeStatus,
    NoOpFederationManager,
    ObjectStoreFactory,
    Run,
    TaskType,
    build_fab_from_files,
)


def node_id_of(key: bytes) -> int:
    """Derive a node's id from its key, so that a SuperNode can carry on after the server restarts."""
    return 2 + int.from_bytes(hashlib.sha256(key).digest()[:7])


class Link(InMemoryLinkState):
    """The SuperLink's state, with the roster's sites as its nodes."""

    def __init__(self, roster: LiveRoster, folder: Path) -> None:
        """Large messages wait in `folder`."""
        manager, objects = NoOpFederationManager(), ObjectStoreFactory()
        objects.store_instance = self.transfers = Transfers(folder)
        super().__init__(manager, objects.store())
        self.factory = LinkStateFactory(FLWR_IN_MEMORY_DB_NAME, manager, objects)
        self.factory.state_instance = self
        self.folder = folder
        self.posted = 0  # messages so far: a cheap way to see that there may be a new one
        self._roster, self._following = roster, threading.Lock()
        self._followed: Roster | None = None

    def follow_roster(self) -> tuple[Roster, dict[bytes, str]]:
        """Admit and remove nodes as the roster now says, and return it with its names by key."""
        with self._following:
            roster, names = self._roster.current()
            if roster is not self._followed:
                self._admit({key: name for key, name in names.items() if not roster.sites[name].revoked})
                self._followed = roster
        return roster, names

    def _admit(self, names: dict[bytes, str]) -> None:
        with self.lock:
            for key, node in self.node_public_key_to_node_id.items():
                if key not in names and self.nodes[node].status != NodeStatus.UNREGISTERED:
                    self.delete_node(NOOP_FLWR_AID, node)
            for key, name in names.items():
                if self.get_node_id_by_public_key(key) is None:
                    node = self.node_public_key_to_node_id[key] = node_id_of(key)
                    self.nodes[node] = NodeInfo(
                        node_id=node,
                        public_key=key,
                        name=name,
                        owner_aid=NOOP_FLWR_AID,
                        status=NodeStatus.REGISTERED,
                        registered_at=datetime.now(UTC).isoformat(),
                        heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL,
                    )

    def start_run(self) -> Run:
        """Start a run whose ServerApp is this process."""
        content, _ = build_fab_from_files({"pyproject.toml": PYPROJECT})
        fab = self.store_fab(Fab(hashlib.sha256(content).hexdigest(), content, {}))
        run_id = self.create_run(
            "fedwitness/fedwitness-app",
            VERSION,
            fab,
            {},
            NOOP_FEDERATION_ID,
            None,
            NOOP_FLWR_AID,
            TaskType.SERVER_APP,
        )
        task = self.get_run_info(run_ids=[run_id])[0].primary_task_id
        assert task is not None
        self.claim_task(task)
        self.activate_task(task)
        # The app cannot outlive the link, or the link the app, so it owes no heartbeats.
        self.task_token_store[task].active_until = datetime.max.replace(tzinfo=UTC)
        return self.get_run_info(run_ids=[run_id])[0]

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        """Admit a node even if it seems online. Flower would lock a killed site out for a minute."""
        return self.acknowledge_node_heartbeat(node_id, heartbeat_interval)

    def store_message_ins(self, message: Message) -> str | None:
        stored = super().store_message_ins(message)
        self.posted += 1
        return stored

    def has_mail(self, node: int) -> bool:
        """Whether a message waits for the node."""
        with self.lock:
            waiting = (message.metadata for message in self.message_ins_store.values())
            return any(each.dst_node_id == node and not each.delivered_at for each in waiting)
