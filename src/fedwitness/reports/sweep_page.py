"""The page of `fedwitness report` for a sweep: one table, and each metric's mean by round."""

from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedwitness.evidence.sweeps import shown
from fedwitness.reports import plots
from fedwitness.reports.page import write_page
from fedwitness.reports.sweep_summary import MOST_COLUMNS, SHARES, SweepSummary

STYLES = list(product(("-", "--", ":", "-."), plots.COLOURS))  # no more curves can be told apart


def write_sweep_report(path: Path, sweep: SweepSummary) -> None:
    """Write the sweep's page to `path`."""
    header, lines = sweep.table()
    height = 3 + 0.2 * (min(len(sweep.rows), len(STYLES)) // 2)  # the legend takes the rest
    write_page(
        path,
        "sweep.html",
        sweep=sweep,
        header=header,
        lines=lines,
        most=len(STYLES),
        plots=[
            plots.plot(partial(_curves, sweep, name), f"{SHARES.get(name, name)} by round", height)
            for name in sweep.metrics[:MOST_COLUMNS]
        ],
        left_out=[trial for row in sweep.rows for trial in row.trials if not trial.finished],
    )


def _curves(sweep: SweepSummary, metric: str, axes: Axes) -> None:
    for number, (row, (style, colour)) in enumerate(zip(sweep.rows, STYLES, strict=False), start=1):
        if curve := row.curve(metric):
            means = np.array([each.mean for each in curve.values()])
            errors = np.array([each.standard_error or 0 for each in curve.values()])
            name = plots.label(", ".join(map(shown, row.choice.values())) or "mean")
            marks = {"marker": "o", "markersize": 3, "markevery": max(1, len(curve) // 20)}
            axes.plot([*curve], means, style, color=colour, label=f"{number}: {name}", **marks)  # type: ignore[arg-type]
            axes.fill_between([*curve], means - errors, means + errors, color=colour, alpha=0.15, linewidth=0)
    if metric in SHARES:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="round", ylabel=plots.label(SHARES.get(metric, metric)))
    if axes.lines:
        plots.legend(axes, columns=2)
