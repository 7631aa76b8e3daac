"""A user's own ServerApp among provisioned sites."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from flwr.app import ConfigRecord, Message, Metadata, RecordDict

from fedwitness.deployment.common.probe import Outline
from fedwitness.deployment.common.roster import LiveRoster
from fedwitness.deployment.coordinator.attendance import EVERYONE, Attendance
from fedwitness.deployment.coordinator.final_copies import deliver
from fedwitness.deployment.coordinator.link import node_id_of
from fedwitness.deployment.coordinator.link_grid import LinkGrid, reply_limit
from fedwitness.deployment.coordinator.quorum import require_quorum, until_quorate
from fedwitness.deployment.coordinator.status import publishing
from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.activity import Activity
from fedwitness.evidence.copies import sendings
from fedwitness.evidence.creation import is_run
from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.run_folder import RunFolder
from fedwitness.flower._internals import NodeInfo, make_message
from fedwitness.flower.base_grid import GridBase
from fedwitness.flower.records import OUR_RECORD, RELEASE, carries_arrays
from fedwitness.server.exchange import exchange
from fedwitness.server.host import NOT_WRAPPED, Guest, Host, current_host
from fedwitness.server.rounds import Round
from fedwitness.server.training_round import TrainingRound
from fedwitness.settings import Settings
from fedwitness.tensors import size_in_bytes


class AppHost(Host):
    """Runs a user's ServerApp on the sites, and hands out its final model."""

    window = EVERYONE

    def __init__(
        self,
        settings: Settings,
        folder: Path,
        grid: LinkGrid,
        roster: LiveRoster,
        say: Callable[[str], None],
        on_round: Callable[[Checkpoint], None],
    ) -> None:
        super().__init__(settings, folder, True, on_round)
        self.outline = Outline.of_app(self.code)
        self.sites, self.delivered = Attendance(settings, grid, roster, say), set[str]()
        self._link_grid, self._grid, self._roster, self._say = grid, SiteGrid(grid, self), roster, say
        self._until_the_end = ExitStack()
        # Sites leave once they have the final model, so after that there may never be a quorum again.
        releases = sendings(RunFolder.open(folder), stage="release") if is_run(folder) else []
        self._was_delivered = any(each.receipt for each in releases)

    def serve(self) -> dict[str, str]:
        """Finish the run and hand out its model. Returns the sites that did not get it, with the reasons."""
        with self.app.importable(), self._until_the_end:
            # A repeated round starts the app again, which resumes.
            guest = until_quorate(lambda: self.run(self._grid))
            self._until_the_end.callback(guest.close)
            with guest.hook(watch=False):
                if not guest.engine.run.latest.round:
                    raise InputError("The ServerApp ended before it had finished a round.")
                seconds = self.settings.deployment.round_timeout
                return deliver(guest.engine, self.sites, self._release, seconds, self.delivered)

    def welcome(self, guest: Guest) -> None:
        is_first, run = self.guest is None, guest.engine.run
        super().welcome(guest)
        self.sites.follow(run)
        size = size_in_bytes(guest.engine.issuer.reference)
        self._link_grid.reply_limit = reply_limit(self.settings.deployment, size)
        if is_first:
            self.sites.check_count()
            self._until_the_end.enter_context(publishing(self.folder, self._activity))
            if run.latest.round:
                self._say(f"Resuming after round {run.latest.round}.")

    def name_of(self, node: int) -> str:
        _, names = self._roster.current()
        name = next((name for key, name in names.items() if node_id_of(key) == node), None)
        if name is None:
            raise InputError(
                f"The ServerApp sends a model to node {node}, which is no site of the federation."
            )
        self.sites.enrol(name)
        return name

    def online(self) -> dict[int, str]:
        """The sites that the app sees. Its first look waits for them, as its first round would."""
        is_finished = self.guest and self.rounds and self.guest.engine.run.latest.round >= self.rounds
        # Flower's classic server also looks from a thread of its own, which must not be held up.
        if current_host.get() is self and not is_finished:
            self.sites.wait_for_app(needs_quorum=not self._was_delivered)
            self.sites.doing = "", ()
        return self.sites.online()

    def before_training(self, number: int) -> None:
        self.sites.wait_for_sites(number)
        self.sites.doing = "", ()

    def before_aggregating(self, round: TrainingRound) -> None:
        if asked := len(round.costs.clients):
            require_quorum(round, asked, self.sites, asked)

    def _activity(self) -> Activity:
        assert self.guest
        activity, round = self.sites.activity(self.rounds), self.guest.engine.round
        if activity.doing:
            return activity
        # With no copy out, the app is at work, or its strategy waits for more nodes.
        awaited = sorted(round.outstanding) or sorted({*activity.members} - {*activity.connected})
        return activity.model_copy(
            update={"doing": f"round {round.number}: {round.stage}", "waiting_for": awaited}
        )

    def _release(self, round: Round, chosen: Mapping[int, str]) -> Iterator[tuple[str, RecordDict]]:
        assert self.guest
        engine, about = self.guest.engine, ConfigRecord()
        if engine.run.shares_adapters:
            about["adapter"] = engine.run.fixed_file(paths.ADAPTER_CONFIG)
            if paths.ADAPTER_REST in engine.run.start.files:
                about["adapter-rest"] = engine.run.fixed_file(paths.ADAPTER_REST)
        messages = (
            engine.send(client, Message(RecordDict({"config": about}), node, RELEASE), "arrays")
            for node, client in chosen.items()
        )
        for reply in exchange(self._grid, messages, None, EVERYONE):
            if (client := engine.receive(reply)) and client not in round.dropped:
                yield client, reply.content


class SiteGrid(GridBase):
    """The app's grid. It shows admitted sites only, sets the deadline, and lets no plain model out."""

    def __init__(self, grid: LinkGrid, host: AppHost) -> None:
        self._grid, self._host, self._run = grid, host, grid.run
        self._workflows: list[Metadata] = []  # the copies that a workflow sent, whose replies are still out

    def get_node_ids(self) -> list[int]:
        return list(self._host.online())

    def get_nodes(self) -> list[NodeInfo]:
        online = self._host.online()
        return [node for node in self._grid.get_nodes() if node.node_id in online]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return self._grid.push_messages(map(self._for_site, messages))

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return self._received(self._grid.pull_messages(message_ids))

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return self._received(self._grid.send_and_receive(map(self._for_site, messages), timeout=timeout))

    def _for_site(self, message: Message) -> Message:
        if carries_arrays(message) and "head" not in message.content.config_records.get(OUR_RECORD, {}):
            message = self._posted(message)
        host, ours = self._host, message.content.config_records.get(OUR_RECORD, ConfigRecord())
        about = {
            "run": host.guest.engine.run.start.public_key if host.guest else "",
            "outline": host.outline.model_dump_json(),
            "run-config": json.dumps(host.run_config),
        }
        message.metadata.ttl = min(message.metadata.ttl, host.settings.deployment.round_timeout)
        content = RecordDict({**message.content, OUR_RECORD: ConfigRecord({**ours, **about})})
        return make_message(message.metadata, content)

    def _posted(self, message: Message) -> Message:
        """Have the engine post a copy that one of Flower's classic workflows sends. No other array may go."""
        guest, (arrays, *others) = self._host.guest, filter(None, message.content.array_records.values())
        client = guest and self._host.name_of(message.metadata.dst_node_id)
        if not (guest and client) or others or not guest.engine.is_unposted_copy(client, arrays):
            raise InputError(NOT_WRAPPED)
        self._workflows.append(message.metadata)
        return guest.engine.post(client, message)

    def _received(self, replies: list[Message]) -> list[Message]:
        """Take the receipts out of the replies to a workflow's copies."""
        awaited = {sent.message_id: sent for sent in self._workflows}
        for reply in replies:
            if self._host.guest and awaited.pop(reply.metadata.reply_to_message_id, None):
                self._host.guest.engine.receive(reply)
        self._workflows = list(awaited.values())
        return replies
