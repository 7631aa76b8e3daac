from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.cli.site_options import Amend, Delta, Epsilon, Key, Out, Pin, ServerAddress
from fedwitness.errors import InputError
from fedwitness.reports.terminal import say, say_json

MARKS = {True: "ok", False: "FAILED", None: "skipped"}


def doctor(
    folder: Annotated[
        Path, typer.Argument(metavar="KIT|FED", help="A site's kit, or a federation's folder.")
    ],
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="The site's examples.")] = None,
    out: Out = None,
    key: Key = None,
    address: ServerAddress = None,
    epsilon: Epsilon = None,
    delta: Delta = None,
    amend: Amend = False,
    pin: Pin = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only the connection, as a health check.")] = False,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print healthy, and checks: a list of {check, passed, detail, fix}, as JSON. passed is "
            "null for a check that was skipped.",
        ),
    ] = False,
) -> None:
    """Check a site's kit or a federation's folder, with a fix for each failure. Exits 2 if any check fails.

    For a kit: address, TLS, key, clock, versions, model, data, one training step, the site's privacy budget
    and pins, and the output folder. For a federation: the certificate, the list of sites, and that the server
    answers. It opens no account and pins nothing.
    """
    from fedwitness.deployment.common.kit import RECEIVED
    from fedwitness.deployment.common.roster import ROSTER
    from fedwitness.deployment.provisioning.doctor import examine_federation, examine_kit
    from fedwitness.deployment.site.terms import Terms

    if (folder / ROSTER).exists():
        examination = examine_federation(folder, address, quick)
    else:
        terms = Terms(epsilon, delta, None, amend, pin)
        examination = examine_kit(folder, key, address, data, out or folder / RECEIVED, quick, terms)
    findings = []
    for finding in examination:
        findings.append(finding)
        if not as_json:
            say(f"{MARKS[finding.passed]:8}{finding.check:13}{finding.detail}")
            if finding.fix:
                say(f"{'':21}Fix: {finding.fix}")
    healthy = all(finding.passed is not False for finding in findings)
    if as_json:
        say_json({"healthy": healthy, "checks": [asdict(finding) for finding in findings]})
    if not healthy:
        raise typer.Exit(InputError.exit_code)


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(doctor)
