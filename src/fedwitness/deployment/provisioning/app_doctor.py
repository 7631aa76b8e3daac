"""Whether a site can run the Flower app in its kit."""

from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from flwr.clientapp import ClientApp
from packaging.requirements import InvalidRequirement, Requirement

from fedwitness.deployment.common.code import Code
from fedwitness.deployment.common.kit import Kit
from fedwitness.deployment.common.probe import Hello, Outline, check_outline
from fedwitness.deployment.provisioning.finding import Finding, failure_of
from fedwitness.deployment.site.app_participant import kits_app, node_config_of
from fedwitness.deployment.site.standing_terms import StandingTerms
from fedwitness.errors import InputError


def examine_app(kit: Kit, hello: Hello | None, data: Path | None, terms: StandingTerms) -> Iterator[Finding]:
    """Yield the findings on a kit's Flower app."""
    check = "model"
    try:
        with kits_app(kit) as (app, code):
            terms.check_code(code)
            if hello:
                check_outline(hello, Outline.of_app(code.digest))
            files = len(kit.description.app or ())
            yield Finding(check, True, f"an app of {files} files" + (", as on the server" if hello else ""))
            yield examine_code(code, terms)
            yield _examine_dependencies(app.dependencies)
            check = "app"
            app.load("clientapp", ClientApp)
            yield Finding(check, True, f"{app.components['clientapp']} loads")
    except InputError as error:
        yield failure_of(check, error, "Install what the app imports, or ask the operator for a new kit.")
    try:
        node_config_of(None, data)
    except InputError as error:
        yield failure_of("data", error, "Give the path of the site's examples as --data.")
    else:
        found = f"{data} is there; " * bool(data)
        yield Finding("data", None, f"{found}the app reads its own data, when a round asks for it")


def examine_code(code: Code, terms: StandingTerms) -> Finding:
    """Give the digest of code that the site's terms allow, and say whether it is pinned."""
    pinned = f", as {terms.pins.path} pins it" if terms.pins and terms.pins.check_code(code) else ""
    return Finding("code", True, code.digest + pinned)


def _examine_dependencies(declared: list[str]) -> Finding:
    missing, other = [], []
    for text in declared:
        try:
            needed = Requirement(text)
            if needed.marker is None or needed.marker.evaluate():
                installed = version(needed.name)
                if not needed.specifier.contains(installed, prereleases=True):
                    other.append(f"{needed.name} is {installed}, and the app asks for {needed.specifier}")
        except InvalidRequirement:
            other.append(f"{text!r} is no requirement")
        except PackageNotFoundError:
            missing.append(text)
    if missing:
        fix = "Install that beside fedwitness, with pip."
        return Finding("dependencies", False, f"The app needs {', '.join(missing)}.", fix)
    return Finding("dependencies", True, "; ".join([f"all {len(declared)} are installed", *other]))
