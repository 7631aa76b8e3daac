"""Plots as inline SVG, in one style."""

import io
import re
import warnings
from collections.abc import Callable

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from fedwitness.reports.terminal import visible

# Okabe and Ito's colours, which readers with any colour vision can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9")
BLUE, RED, GREEN, AMBER = COLOURS[:4]
GREY, INK = "#9aa3ad", "#1c2430"
WIDTH = 8.0  # inches, about the width of a printed page
MAX_LABEL_LENGTH = 32  # a longer name would crowd the plot out

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedwitness",
    "text.parse_math": False,  # a name such as "$a$" is not a formula
    "text.color": INK,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


def plot(draw: Callable[[Axes], object], description: str, height: float = 3.0) -> Markup:
    """The picture that `draw` makes, ready for a template. `description` is read out in its place."""
    svg = io.StringIO()
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # the user's own settings might send labels through TeX
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        figure = Figure(figsize=(WIDTH, height), layout="constrained")
        draw(figure.add_subplot())
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    body = svg.getvalue().partition("<svg")[2].partition(">")[2]
    body = re.sub(r'<g id="[\w.]+"', "<g", body)  # these names would repeat in a page of several plots
    opening = Markup('<svg role="img" aria-label="{}" viewBox="0 0 {:g} {:g}">')
    return opening.format(visible(description), WIDTH * 72, height * 72) + Markup(body)


def legend(axes: Axes, columns: int = 3) -> None:
    """Add a legend above the plot, where it hides nothing."""
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderaxespad=0.2)


def label(name: str) -> str:
    """A user's name for something, short enough for an axis or a legend."""
    name, half = visible(name), MAX_LABEL_LENGTH // 2
    return name if len(name) <= MAX_LABEL_LENGTH else f"{name[: half - 1]}…{name[-half:]}"
