"""Making a federation's folder, and changing who belongs to it."""

import difflib
import hashlib
import re
import shutil
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from fedwitness.deployment.common import kit, roster, tls
from fedwitness.deployment.common.address import DEFAULT_PORT, Address
from fedwitness.deployment.common.bundle import PYPROJECT
from fedwitness.deployment.common.roster import LiveRoster, Member, Roster
from fedwitness.deployment.common.site_keys import as_hex, generate_key, load_public_key
from fedwitness.errors import InputError
from fedwitness.exclusions import keep_from_flower
from fedwitness.files import write_atomically
from fedwitness.settings import Settings

SITE_NAME = re.compile(r"\w([\w.-]{0,62}\w)?")
LOCK = ".lock"


def provision(
    settings: Settings,
    folder: Path,
    address: str | None = None,
    sites: Sequence[str] = (),
    aliases: Sequence[str] = (),
) -> Roster:
    """Create or update the folder. A site is NAME, or NAME=FILE with the public key that it sent."""
    from fedwitness.deployment.provisioning.contents import kit_contents  # slow, and revoking must be quick

    if not (folder / roster.ROSTER).exists():
        if address is None or not sites:
            raise InputError("A new federation needs --address, where sites reach the server, and a --site.")
        # The lock is all that shows a folder to be ours if an earlier call was cut short.
        if folder.exists() and not (folder / LOCK).exists() and (folder.is_file() or any(folder.iterdir())):
            raise InputError(f"{folder} is neither empty nor a federation's folder.")
    wanted = _parse_sites(sites)
    _with_address(_existing(folder), address, aliases)  # a mistake leaves nothing behind
    about, code = kit_contents(settings)
    keep_from_flower(folder)

    with _locked(folder):
        before = _existing(folder)
        now = _with_address(before, address, aliases)
        _refuse_clashes(now, wanted)
        _certify(folder, before, now)
        for name, public_key in wanted.items():
            (folder / roster.KITS / name).mkdir(mode=0o700, exist_ok=True)
            if name not in now.sites:
                key = public_key or as_hex(generate_key(folder / roster.KITS / name / kit.KEY).public_key())
                now.sites[name] = Member(public_key=key, key_made_by="site" if public_key else "operator")
        for name in now.active:
            description = kit.Description(
                name=name, address=now.address, public_key=now.sites[name].public_key, **about
            )
            files = code | {
                kit.AUTHORITY: (folder / roster.AUTHORITY).read_bytes(),
                kit.DESCRIPTION: description.as_bytes(),
            }
            _issue(folder, name, now.sites[name], files)
        if not settings.app:
            (folder / roster.APP).mkdir(mode=0o700, exist_ok=True)
            write_atomically(folder / roster.APP / "pyproject.toml", PYPROJECT)
        now.write(folder / roster.ROSTER)
    return now


def revoke(folder: Path, names: Sequence[str]) -> Roster:
    """Mark these sites as revoked on the roster."""
    live = LiveRoster(folder)
    with _locked(folder):
        now, _ = live.current()
        for name in map(_normal, names):
            if name not in now.sites:
                close = ", ".join(difflib.get_close_matches(name, now.sites, n=3, cutoff=0))
                raise InputError(f'The federation has no site "{name}". Nearest names: {close}.')
            now.sites[name].revoked = True
        now.write(folder / roster.ROSTER)
    return now


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(folder / LOCK):
        for part in (Path(roster.ROSTER).parent, roster.KITS):
            (folder / part).mkdir(mode=0o700, exist_ok=True)
        yield


def _existing(folder: Path) -> Roster:
    path = folder / roster.ROSTER
    return Roster.read(path) if path.exists() else Roster(address="", hosts=[])


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _parse_sites(sites: Sequence[str]) -> dict[str, str | None]:
    wanted: dict[str, str | None] = {}
    for site in sites:
        name, has_key, key_file = site.partition("=")
        name = _normal(name)
        # The vowel signs of Hindi, Thai or Tamil are marks, which \w does not match. None starts a word.
        letters = name[:1] + "".join("a" if unicodedata.category(c) in ("Mn", "Mc") else c for c in name[1:])
        if not SITE_NAME.fullmatch(letters):
            raise InputError(
                f"{name!r:.80} cannot name a site: use up to 64 letters and digits, with . _ or - between "
                "them, and one --site for each."
            )
        if name in wanted:
            raise InputError(f"The site {name} is given twice.")
        wanted[name] = as_hex(load_public_key(Path(key_file).expanduser())) if has_key else None
    return wanted


def _with_address(before: Roster, address: str | None, aliases: Sequence[str]) -> Roster:
    port = Address.parse(before.address).port if before.address else DEFAULT_PORT
    named = [Address.parse(each, port) for each in (address or before.address, *aliases)]
    if wildcard := next((each.host for each in named if each.ip and each.ip.is_unspecified), None):
        raise InputError(f"No site can connect to {wildcard}. Give the server's name or IP address.")
    # Earlier names stay in the certificate, for kits that were handed over with them.
    hosts = list(dict.fromkeys([*before.hosts, *(each.host for each in named)]))
    return Roster(address=str(named[0]), hosts=hosts, sites=dict(before.sites))


def _refuse_clashes(now: Roster, wanted: Mapping[str, str | None]) -> None:
    names = {name.casefold(): name for name in now.sites}
    owners = {member.public_key: name for name, member in now.sites.items()}
    for name, key in wanted.items():
        member = now.sites.get(name)
        if member and member.revoked:
            raise InputError(f"{name} was revoked. To admit it again, use a new name and a new key.")
        if member and key not in (None, member.public_key):
            raise InputError(f"{name} has another key. To replace a key, revoke the site and add a new name.")
        if names.setdefault(name.casefold(), name) != name:
            raise InputError(f"{name} and {names[name.casefold()]} differ only in case.")
        if key and owners.setdefault(key, name) != name:
            raise InputError(f"The key given for {name} belongs to {owners[key]}. Each site needs its own.")


def _certify(folder: Path, before: Roster, now: Roster) -> None:
    authority, key = folder / roster.AUTHORITY, folder / roster.AUTHORITY_KEY
    server, server_key = folder / roster.SERVER_CERTIFICATE, folder / roster.SERVER_KEY
    if not before.hosts:
        tls.create_authority(authority, key)
    if (
        before.hosts != now.hosts
        or not (server.exists() and server_key.exists())
        or tls.time_left(tls.load_certificate(server)) < tls.RENEW_WITHIN
    ):
        tls.issue_server_certificate(authority, key, now.hosts, server, server_key)
        write_atomically(folder / roster.SERVER_AUTHORITY, authority.read_bytes())


def _issue(folder: Path, name: str, member: Member, files: Mapping[str, bytes]) -> None:
    """A kit that was handed over is made again only if it has changed. Its key left with it."""
    target = folder / roster.KITS / name
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()
    if member.kit == digest and not target.is_dir():
        return
    target.mkdir(mode=0o700, exist_ok=True)
    for older in filter(Path.is_dir, (target / kit.MODEL_CODE, target / kit.APP_CODE)):
        shutil.rmtree(older)
    for path, content in files.items():
        (target / path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(target / path, content)
    member.kit = digest
