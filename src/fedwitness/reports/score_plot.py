"""Every client's score against the threshold, for two clients or for thousands."""

from functools import partial
from itertools import cycle
from typing import Any

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from fedwitness.reports import plots
from fedwitness.verification.text.trace import TextVerdict
from fedwitness.verification.verdict import Verdict

MAX_BARS = 20  # more would not be legible, so they become dots
MAX_NAMED_DOTS = 3  # more labels would overlap
DESCRIPTION = "Each client's score, against the threshold for naming a client"
THRESHOLD_STYLE: dict[str, Any] = {"color": plots.INK, "linestyle": "--", "linewidth": 1.2}


def score_plot(verdict: Verdict) -> Markup:
    """Plot the clients' scores: as bars, or as dots if there are many."""
    if len(verdict.clients) <= MAX_BARS:
        return plots.plot(partial(_bars, verdict), DESCRIPTION, 1.0 + 0.24 * len(verdict.clients))
    return plots.plot(partial(_dots, verdict), DESCRIPTION, 3.2)


def curve_plot(verdict: Verdict) -> Markup | None:
    """Plot the strongest clients' scores against the tokens read, for a verdict on text."""
    if not isinstance(verdict, TextVerdict) or not verdict.curve[-1]["scores"]:
        return None
    return plots.plot(partial(_curves, verdict), "The strongest clients' scores, against the tokens read")


def _curves(verdict: TextVerdict, axes: Axes) -> None:
    axes.axhline(verdict.threshold, label=f"threshold, {verdict.threshold:.1f}", **THRESHOLD_STYLE)
    others = cycle([plots.BLUE, plots.GREY, plots.GREEN])
    for name in verdict.curve[-1]["scores"]:
        points = [(0, 0), *((each["tokens"], each["scores"][name]) for each in verdict.curve)]
        colour = plots.RED if name in verdict.accused else next(others)
        label = f" {plots.label(name)}"  # a legend leaves out a label that starts with an underscore
        axes.plot(*zip(*points, strict=True), "o-", color=colour, markersize=3, label=label, clip_on=False)
    axes.set(xlabel="tokens read", ylabel="score", xlim=(0, None), ylim=(0, None))
    plots.legend(axes, 4)


def is_compressed(verdict: Verdict) -> bool:
    """Whether the scale bends above the threshold, so that a very high score leaves the rest legible."""
    return any(client.score > 3 * verdict.threshold for client in verdict.clients)


def _bars(verdict: Verdict, axes: Axes) -> None:
    clients, places = verdict.clients, range(len(verdict.clients))
    colours = [plots.RED if client.name in verdict.accused else plots.GREY for client in clients]
    bars = axes.barh(places, [client.score for client in clients], 0.65, color=colours)
    axes.bar_label(bars, [f"{client.score:.1f}" for client in clients], padding=3)
    axes.set_yticks(places, [plots.label(client.name) for client in clients])
    axes.axvline(verdict.threshold, label=f"threshold, {verdict.threshold:.1f}", **THRESHOLD_STYLE)
    if is_compressed(verdict):
        axes.set_xscale("symlog", linthresh=verdict.threshold, linscale=0.7)
    axes.set(xlabel="score", xlim=(0, _ticks(verdict, axes.xaxis)), ylim=(max(len(clients), 1) - 0.5, -0.5))
    axes.grid(visible=False, axis="y")
    plots.legend(axes)


def _dots(verdict: Verdict, axes: Axes) -> None:
    by_name = sorted(verdict.clients, key=lambda client: (len(client.name), client.name))
    dots = {client.name: (place, client.score) for place, client in enumerate(by_name, start=1)}
    named = {name: dots.pop(name) for name in verdict.accused}
    axes.axhline(verdict.threshold, label=f"threshold, {verdict.threshold:.1f}", **THRESHOLD_STYLE)
    for group, what, colour, marker, size in (
        (named, "named", plots.RED, "D", 6),
        (dots, "not named", "#6f7a86", "o", 4 if len(dots) < 200 else 1.8),
    ):
        if group:
            style: dict[str, Any] = {
                "color": colour,
                "markersize": size,
                "markeredgewidth": 0,
                "clip_on": False,
            }
            axes.plot(*zip(*group.values(), strict=True), marker, label=f"{what} ({len(group):,})", **style)
    for name, dot in named.items() if len(named) <= MAX_NAMED_DOTS else ():
        offset, side = (-7, "right") if dot[0] > len(by_name) / 2 else (7, "left")
        axes.annotate(plots.label(name), dot, (offset, 0), textcoords="offset points", ha=side, va="center")
    if is_compressed(verdict):
        axes.set_yscale("symlog", linthresh=verdict.threshold, linscale=0.7)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.set(xlabel="clients, in order of name", ylabel="score", ylim=(0, _ticks(verdict, axes.yaxis)))
    axes.grid(visible=False, axis="x")
    plots.legend(axes)


def _ticks(verdict: Verdict, axis: Axis) -> float:
    """Marks the score axis, and returns where it ends."""
    highest = max([verdict.threshold, *(client.score for client in verdict.clients)])
    if not is_compressed(verdict):
        return highest * 1.15
    ticks = [tick for tick in (0, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000) if tick <= highest * 1.5]
    axis.set_ticks(ticks, list(map(str, ticks)))
    axis.set_ticks([], minor=True)
    return highest * 1.5
