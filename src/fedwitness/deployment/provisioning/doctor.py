"""Checking a kit, or a federation's folder, with a fix for each failure."""

import socket
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fedwitness.deployment.common import roster
from fedwitness.deployment.common.address import Address
from fedwitness.deployment.common.kit import MODEL_CODE, Kit
from fedwitness.deployment.common.probe import (
    FLOWER,
    TIMEOUT,
    VERSION,
    Hello,
    Problem,
    check_outline,
    check_versions,
    explain,
    greet,
    trusting,
)
from fedwitness.deployment.common.roster import LiveRoster
from fedwitness.deployment.common.tls import RENEW_WITHIN, load_certificate, time_left
from fedwitness.deployment.provisioning.finding import Finding, failure_of
from fedwitness.deployment.site.terms import NO_TERMS, Terms
from fedwitness.encoding import listed
from fedwitness.errors import InputError
from fedwitness.evidence.fingerprint import fingerprint

if TYPE_CHECKING:  # these import torch, which a quick check does without
    from fedwitness.deployment.common.task import Task
    from fedwitness.deployment.site.standing_terms import StandingTerms


def examine_kit(
    folder: Path,
    key: Path | None,
    address: str | None,
    data: Path | None,
    out: Path,
    quick: bool,
    terms: Terms = NO_TERMS,
) -> Iterator[Finding]:
    """Yield the findings on a site's kit, and on its way to the server."""
    try:
        kit = Kit.open(folder, key, address)
    except InputError as error:
        yield Finding("kit", False, str(error), "Mend that, or ask the operator for a fresh copy of the kit.")
        return
    yield Finding("kit", True, f"{kit.name}, key {fingerprint(kit.description.public_key)}")
    hello, failure = None, None
    try:
        if hello := greet(kit):
            check_versions(hello)
    except Problem as problem:
        failure = problem
    admitted = hello is not None  # a plain SuperLink says nothing of keys or versions
    passes = {
        "address": f"{kit.address} answers",
        "TLS": "the server's certificate is from the kit's authority",
        "key": "the server admits it" if admitted else None,
        "clock": "close enough to the server's" if admitted else None,
        "versions": _versions(hello) if hello else None,
    }
    yield from _in_order(passes, failure)
    if not quick:
        from fedwitness.deployment.provisioning.app_doctor import examine_app  # slow to import
        from fedwitness.deployment.site.standing_terms import StandingTerms

        try:
            standing = StandingTerms(kit, out, terms)
        except InputError as error:
            yield Finding("terms", False, str(error), "Mend that first: no code of the kit's was run.")
        else:
            yield from (examine_app if kit.description.app else _examine_work)(kit, hello, data, standing)
        yield _examine_output(out)


def _versions(hello: Hello) -> str:
    return f"fedwitness {VERSION} (server {hello.fedwitness}), Flower {FLOWER} (server {hello.flower})"


def _in_order(passes: dict[str, str | None], failure: Problem | None) -> Iterator[Finding]:
    """Each check needs those before it."""
    blocked = False
    for check, detail in passes.items():
        if failure and check == failure.check:
            blocked = True
            yield Finding(check, False, failure.what, failure.fix)
        elif blocked or not detail:
            yield Finding(check, None, "the server did not say")
        else:
            yield Finding(check, True, detail)


def _examine_work(
    kit: Kit, hello: Hello | None, data: Path | None, terms: "StandingTerms"
) -> Iterator[Finding]:
    from fedwitness.client.site import Site
    from fedwitness.deployment.common.task import Task
    from fedwitness.deployment.provisioning.app_doctor import examine_code
    from fedwitness.deployment.site.participant import ONE_STEP, rehearse
    from fedwitness.tensors import pick_device

    try:
        task = Task.of_site(kit, terms.check_code)
        if hello:
            check_outline(hello, task.outline)
    except InputError as error:
        yield failure_of("model", error, "Install what the model imports, or ask for a new kit.")
        yield Finding("data", None, "it is read as the model needs it")
        return
    size = sum(parameter.numel() for parameter in task.model.parameters())
    is_installed = "factory" in kit.description.model and not (kit.folder / MODEL_CODE).is_dir()
    likeness = "; its code is installed, and not compared" if is_installed else ", as on the server"
    yield Finding("model", True, f"{size:,} parameters" + (likeness if hello else ""))
    yield examine_code(task.code, terms)
    if terms.budget:
        yield _examine_privacy(task, terms)
    if data is None:
        yield Finding("data", None, "give --data to check it")
        return
    try:
        examples, task = task.reading(data, private=bool(terms.budget))
        if hello:
            check_outline(hello, task.outline)
    except InputError as error:
        known = listed(task.encoding.classes) or f"from 0 to {task.classes - 1}"
        form = "a .csv or .tsv file" if task.encoding.columns else "an .npz file or a folder"
        yield failure_of("data", error, f"Give {form}, with labels {known}.")
        return
    count, classes = len(examples.y_train), len(examples.y_train.unique())
    yield Finding("data", True, f"{count:,} examples of {classes} of the {task.classes} classes")
    site = Site(kit.name, task.model, examples, ONE_STEP, pick_device())
    try:
        rehearse(site)
        yield Finding("training", True, f"one step ran on {site.device}")
    except InputError as error:
        yield Finding("training", False, str(error), "Show this to whoever wrote the model.")


def _examine_privacy(task: "Task", terms: "StandingTerms") -> Finding:
    from fedwitness.client.private_training import UnfitModel, check_private_model

    try:
        check_private_model(task.model, task.input_shape)
    except UnfitModel as unfit:
        return Finding("privacy", False, unfit.what, unfit.fix)
    if not terms.account.exists():
        return Finding("privacy", True, "Opacus can train the model; the first start opens the account")
    return Finding(
        "privacy", True, f"{terms.account.read()}, by {' and '.join(map(str, terms.account.paths))}"
    )


def _examine_output(out: Path) -> Finding:
    nearest = next(each for each in (out.absolute(), *out.absolute().parents) if each.exists())
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        return Finding(
            "output", False, f"Cannot write to {out}: {error.strerror}.", "Give another with --out."
        )
    return Finding("output", True, f"{out} can be written")


def examine_federation(folder: Path, address: str | None, quick: bool) -> Iterator[Finding]:
    """Yield the findings on the operator's federation folder."""
    try:
        known, _ = LiveRoster(folder).current()
        days = time_left(load_certificate(folder / roster.SERVER_CERTIFICATE)).days
        load_certificate(folder / roster.SERVER_AUTHORITY)
    except InputError as error:
        yield Finding("folder", False, str(error), "Restore the server/ folder from a copy.")
        return
    if not quick:
        yield _examine_certificate(folder, known.hosts, days)
        active = len(known.active)
        fix = None if active else "Add one with `fedwitness provision --site NAME`."
        yield Finding("sites", active > 0, f"{active} admitted, {len(known.sites) - active} revoked", fix)
    public = Address.parse(known.address)
    target, failure = Address.parse(address, public.port) if address else public, None
    try:
        with socket.create_connection(target, TIMEOUT) as connection:
            trusting(folder / roster.SERVER_AUTHORITY).wrap_socket(
                connection, server_hostname=public.host
            ).close()
    except OSError as error:
        failure = explain(error, target)
    yield from _in_order({"address": f"{target} answers", "TLS": "it has this folder's certificate"}, failure)


def _examine_certificate(folder: Path, hosts: list[str], days: int) -> Finding:
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / roster.SERVER_CERTIFICATE, folder / roster.SERVER_KEY)
    except OSError:
        fix = f"Delete {roster.SERVER_CERTIFICATE}, and run `fedwitness provision` for a new pair."
        return Finding("certificate", False, f"{roster.SERVER_KEY} is missing, or is not its key.", fix)
    renew = "Run `fedwitness provision` to renew it. A running server takes it up."
    fresh = days >= RENEW_WITHIN.days
    return Finding(
        "certificate", fresh, f"for {', '.join(hosts)}; {days} days left", None if fresh else renew
    )
