"""`fedwitness bench`, which comes from the distribution in `benchmarks/`."""

from importlib.metadata import entry_points

import typer

from fedwitness.errors import InputError


def bench() -> None:
    """Run benchmark scenarios. They are installed apart from fedwitness."""
    raise InputError(
        "The benchmarks are not installed. In a checkout of fedwitness, run: pip install -e . -e benchmarks"
    )


def register(app: typer.Typer) -> None:
    if installed := entry_points(group="fedwitness.commands", name="bench"):
        installed["bench"].load()(app)
    else:
        app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(bench)
