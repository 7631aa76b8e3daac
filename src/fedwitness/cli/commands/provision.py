from pathlib import Path
from typing import Annotated

import typer

from fedwitness.errors import InputError
from fedwitness.reports.terminal import say, say_table


def provision(
    config: Annotated[
        Path, typer.Argument(metavar="CONFIG.toml", help="The configuration that the server will run.")
    ],
    out: Annotated[Path, typer.Option(metavar="FED", help="The federation's folder, new or to update.")],
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST[:PORT]",
            help="Where sites reach the server. Needed the first time. Default port: 9443.",
        ),
    ] = None,
    site: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=KEY.pub]",
            help="A site to add, with its own key if it has one. Repeat for several. A name has up to 64 "
            "letters of any script, digits, full stops, _ and -.",
        ),
    ] = None,
    alias: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="A further name or IP address for the certificate."),
    ] = None,
    revoke: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A site to shut out for good.")
    ] = None,
) -> None:
    """Make the certificates and a start-up kit for each site. Run it again to add or revoke sites."""
    from fedwitness.deployment.common.kit import KEY
    from fedwitness.deployment.common.roster import KITS
    from fedwitness.deployment.provisioning import folder as provisioning
    from fedwitness.evidence.fingerprint import fingerprint
    from fedwitness.settings import load_settings

    if revoke:  # first, and whatever the state of the configuration or its data
        roster = provisioning.revoke(out, revoke)
        say(f"Revoked {', '.join(revoke)}.")
    if not revoke or address or site or alias:
        roster = provisioning.provision(load_settings(config), out, address, site or [], alias or [])
    rows = []
    for name, member in roster.sites.items():
        kit = out / KITS / name
        where = "revoked" if member.revoked else str(kit) if kit.is_dir() else "handed over"
        rows.append([name, fingerprint(member.public_key), where])
    say_table(["site", "key fingerprint", "kit"], rows)
    say(f"\nSend each site its own kit, privately. Sites connect to {roster.address}.")
    kits = [out / KITS / name for name in roster.active]
    if keyless := [kit.name for kit in kits if kit.is_dir() and not (kit / KEY).exists()]:
        say(
            f"The kits of {', '.join(keyless)} hold no key. A site that has an earlier kit copies these "
            "files over it. One that made its own key gives that with --key."
        )
    say(f"At the server: fedwitness server {config} --federation {out} --out RUN")
    say("At each site:  fedwitness client KIT --data PATH")


def keygen(
    file: Annotated[Path, typer.Argument(help="For the private key. The public one gets .pub added.")],
) -> None:
    """Make an OpenSSH ECDSA key, for a site that sends the operator only the public half."""
    from fedwitness.deployment.common.site_keys import as_hex, generate_key, public_path
    from fedwitness.evidence.fingerprint import fingerprint

    if not file.parent.is_dir() or file.is_dir():
        raise InputError(f"Cannot write {file}: it must be a file in a folder that exists.")
    if taken := next(filter(Path.exists, (file, public_path(file))), None):
        raise InputError(f"{taken} exists, and a key is never overwritten.")
    key = generate_key(file)
    say(f"Keep {file} private, and send {public_path(file)} to the operator.")
    say(f"Its fingerprint is {fingerprint(as_hex(key.public_key()))}")


def register(app: typer.Typer) -> None:
    """Add this module's commands to `app`."""
    app.command()(provision)
    app.command()(keygen)
