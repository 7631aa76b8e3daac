"""Disjoint groups of sites on one server.

A group has its own run, keys, bounds, quorum and pace. Nothing that a site does decides anything for another
group, which the certificates of the groups' vote rest on.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from flwr.serverapp import Grid

from fedwitness.deployment.common.roster import LiveRoster, Roster
from fedwitness.deployment.common.task import Task
from fedwitness.deployment.coordinator.round_loop import Coordinator
from fedwitness.deployment.coordinator.turns import Turns
from fedwitness.errors import InputError
from fedwitness.server.issuer import Issuer
from fedwitness.settings import Settings

logger = logging.getLogger(__name__)


def groups_of(roster: Roster, settings: Settings) -> dict[str, int]:
    """Assign the sites to groups, by the order of provisioning.

    A site cannot choose its place, and a revoked one keeps it, so no site's doings move another.
    """
    placed, groups = settings.deployment.site_groups, settings.clients.groups
    return {name: placed.get(name, at % groups) for at, name in enumerate(roster.sites)}


def check_groups(roster: Roster, settings: Settings) -> None:
    """Refuse groups that do not go with the roster."""
    groups, placed = settings.clients.groups, settings.deployment.site_groups
    for name, group in placed.items():
        if group >= groups:
            raise InputError(
                f"deployment.site_groups puts {name} in group {group}; the last is {groups - 1}."
            )
        if name not in roster.sites:
            logger.warning("deployment.site_groups names %s, which is not provisioned.", name)
    if groups > 1 and (empty := set(range(groups)) - set(groups_of(roster, settings).values())):
        raise InputError(
            f"Group {min(empty)} would have no site: clients.groups is {groups}, and {len(roster.sites)} "
            "are provisioned. Provision more, or use fewer groups."
        )


class GroupRoster(LiveRoster):
    """The federation as one group sees it."""

    def __init__(self, federation: Path, settings: Settings) -> None:
        self._settings = settings
        super().__init__(federation)

    def current(self) -> tuple[Roster, dict[bytes, str]]:
        roster, names = super().current()
        groups, own = groups_of(roster, self._settings), self._settings.clients.group
        sites = {name: member for name, member in roster.sites.items() if groups[name] == own}
        return roster.model_copy(update={"sites": sites}), {k: n for k, n in names.items() if n in sites}


class Groups:
    """Runs one round loop for each group."""

    def __init__(
        self,
        runs: Sequence[tuple[Settings, Issuer]],
        grid: Grid,
        federation: Path,
        task: Task,
        say: Callable[[str], None],
    ) -> None:
        self._turns, self.delivered, self._coordinators = Turns(), set[str](), list[Coordinator]()
        encodings: dict[str, str] = {}
        for group, (settings, issuer) in enumerate(runs):
            roster, tell = GroupRoster(federation, settings), partial(_labelled, say, group)
            _refuse_moves(issuer, roster.current()[0].sites)
            own = Coordinator(issuer, settings, grid, roster, task, tell, self._turns.sleep)
            own.delivered, own.encodings = self.delivered, encodings
            self._coordinators.append(own)
            tell(f"{', '.join(roster.current()[0].active) or 'no sites'}; {_progress(issuer)}")

    def run(self, on_round: Callable[..., None]) -> dict[str, str]:
        """As `Coordinator.run`. `on_round` also gets `group`. A group's failure is raised once all end."""
        jobs = [
            partial(_finish, own, partial(on_round, group=at)) for at, own in enumerate(self._coordinators)
        ]
        missed, failures = dict[str, str](), ""
        for group, ended in enumerate(self._turns.run(jobs)):
            try:
                missed |= ended.result()
            except InputError as error:
                failures += f"\n  group {group}: {error}"
        if failures:
            failures += "".join(f"\n  {name} lacks the final model: {why}" for name, why in missed.items())
            raise InputError(f"These groups did not finish, and vote with their last models:{failures}")
        return missed


def _finish(coordinator: Coordinator, on_round: Callable[..., None]) -> dict[str, str]:
    with coordinator.issuer.run:  # so that `release` need not wait for a stalled group
        try:
            return coordinator.run(on_round)
        except Exception as error:
            logger.error(
                "Group %s stops, and the others go on. %s", coordinator.settings.clients.group, error
            )
            raise


def _refuse_moves(issuer: Issuer, sites: Mapping[str, object]) -> None:
    for name, enrolment in issuer.run.clients.items():
        if enrolment.public_key and name not in sites:
            raise InputError(
                f"{name} has taken part in {issuer.run.folder}, and now belongs to another group or to none. "
                "Put back the federation folder and the deployment.site_groups that the run had."
            )


def _progress(issuer: Issuer) -> str:
    return f"resuming after round {done}" if (done := issuer.run.latest.round) else "starting"


def _labelled(say: Callable[[str], None], group: int, text: str) -> None:
    say(f"group {group}: {text}")
