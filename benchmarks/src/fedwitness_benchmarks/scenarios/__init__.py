"""One module a scenario, named as on the command line, each with `run(bench: Bench) -> None`."""

import pkgutil

NAMES = [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)]


def module_of(name: str) -> str:
    """The full name of a scenario's module."""
    return f"{__name__}.{name.replace('-', '_')}"
