"""Simulated sites' privacy accounts. They lie in the run's folder, so a resumed run cannot spend twice."""

from pathlib import Path

from fedwitness.client.account import Account, AccountFiles
from fedwitness.data import Dataset, partition
from fedwitness.evidence.groups import group_folder
from fedwitness.settings import Settings
from fedwitness.simulation.nodes import client_name

ACCOUNTS = "site-accounts"


def accounts_of(settings: Settings, run: Path) -> dict[int, AccountFiles]:
    """Give each member's account by its number. Without [site_privacy] there are none."""
    groups, holds_groups = (
        settings.clients.groups,
        settings.clients.groups > 1 and settings.clients.group is None,
    )

    def path(index: int) -> Path:
        folder = group_folder(run, index % groups, groups) if holds_groups else run
        return folder.absolute() / ACCOUNTS / f"{client_name(index)}.json"

    return {index: AccountFiles([path(index)]) for index in settings.clients.members if settings.site_privacy}


def open_accounts(settings: Settings, data: Dataset, run: Path) -> None:
    """Start the accounts of a run that has sent nothing yet."""
    if settings.site_privacy and settings.data:
        shares = partition(data, settings.data, settings.clients.count, settings.seed)
        for index, files in accounts_of(settings, run).items():
            files.write(Account.opened(settings.site_privacy, "", len(shares[index])))
