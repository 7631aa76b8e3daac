"""The page of `fedwitness report`: accuracy, time and traffic, for one run or several."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, cycle
from pathlib import Path

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from fedwitness.reports import plots
from fedwitness.reports.page import write_page
from fedwitness.reports.run_summary import ACCURACY, ACTIVITIES, ATTACK_SUCCESS, RunSummary

MAX_NAMED_CLIENTS = 24  # more named bars would not be legible
MAX_METRIC_PLOTS = 12  # the table has all
COLOUR_OF = dict(zip(ACTIVITIES, (plots.RED, plots.BLUE, plots.GREEN, plots.AMBER, "#d3d9df"), strict=True))
SERVER_ACTIVITIES = [name for name in ACTIVITIES if name != "training"]


def write_run_report(path: Path, runs: Sequence[RunSummary]) -> None:
    """Write the page that compares these runs to `path`."""
    scored = any(run.accuracy is not None or run.own_data_accuracy for run in runs)
    curves = [(False, "Accuracy by round"), (True, "Accuracy by time")][: min(len(runs), 2) * scored]
    plotted = [name for name in _metrics(runs) if not _is_in_accuracy_plot(runs, name)]
    write_page(
        path,
        "runs.html",
        runs=runs,
        activities=ACTIVITIES,
        most=MAX_NAMED_CLIENTS,
        accuracy_plots=[plots.plot(partial(_accuracy, runs, by_time), text) for by_time, text in curves],
        metrics=_metrics(runs),
        metric_plots=[
            plots.plot(partial(_metric, runs, name), f"{name} by round", 2.2)
            for name in plotted[:MAX_METRIC_PLOTS]
        ],
        comparison_plot=len(runs) > 1
        and plots.plot(partial(_servers, runs), "The server's time, by run", 1 + 0.3 * len(runs)),
        differences=_differences(runs),
        round_plots=[plots.plot(partial(_rounds, run), "The server's time, by round", 2.4) for run in runs],
        client_plots=[_clients_plot(run) for run in runs],
    )


def _differences(runs: Sequence[RunSummary]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {
        key: ["not set" if value is None else json.dumps(value, ensure_ascii=False) for value in row]
        for key, row in values.items()
        if any(value != row[0] for value in row)
    }


def _accuracy(runs: Sequence[RunSummary], by_time: bool, axes: Axes) -> None:
    for number, (run, colour) in enumerate(zip(runs, cycle(plots.COLOURS)), start=1):
        numbers = [each.round for each in run.rounds]
        across = list(accumulate(each.seconds for each in run.rounds)) if by_time else numbers
        curves = [
            ("global model", "-", [each.accuracy for each in run.rounds]),
            ("clients' copies, own data", "--", [run.own_data_accuracy.get(n) for n in numbers]),
            ("attack success", ":", [each.attack_success for each in run.rounds]),
        ]
        marker = "os^D"[(number - 1) // len(plots.COLOURS) % 4]
        for what, style, values in curves:
            if points := [(x, y) for x, y in zip(across, values, strict=True) if y is not None]:
                name = _numbered(number, run) if style == "-" else f"{number}: {what}"
                axes.plot(
                    *zip(*points, strict=True),
                    linestyle=style,
                    color=colour,
                    marker=marker,
                    markersize=3.5,
                    markevery=max(1, len(points) // 20),
                    label=name if len(runs) > 1 else what,
                )
    axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.4g}%"))
    axes.xaxis.set_major_locator(MaxNLocator(integer=not by_time, min_n_ticks=1))
    axes.set(xlabel="seconds spent in rounds" if by_time else "round", ylabel="accuracy")
    plots.legend(axes)


def _metrics(runs: Sequence[RunSummary]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.curves))


def _is_in_accuracy_plot(runs: Sequence[RunSummary], name: str) -> bool:
    if name in (ACCURACY, ATTACK_SUCCESS):
        return any(run.accuracy is not None for run in runs)
    return name == "sites/accuracy" and any(run.own_data_accuracy for run in runs)


def _metric(runs: Sequence[RunSummary], name: str, axes: Axes) -> None:
    for number, (run, colour) in enumerate(zip(runs, cycle(plots.COLOURS)), start=1):
        if curve := run.curves.get(name):
            # A client's figure may be near the largest float, where the axis' arithmetic overflows.
            values = np.clip(np.array([*curve.values()], float), -1e100, 1e100)
            axes.plot(
                [*curve],
                values,
                color=colour,
                marker="o",
                markersize=3.5,
                markevery=max(1, len(curve) // 20),
                label=_numbered(number, run),
            )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="round", ylabel=plots.label(name))
    if len(runs) > 1:
        plots.legend(axes)


def _servers(runs: Sequence[RunSummary], axes: Axes) -> None:
    names = [_numbered(number, run) for number, run in enumerate(runs, start=1)]
    _named_bars(axes, names, [run.server for run in runs], SERVER_ACTIVITIES)


def _rounds(run: RunSummary, axes: Axes) -> None:
    edges = [each.round - 0.5 for each in run.rounds] + [run.rounds[-1].round + 0.5]
    _stairs(
        axes, edges, {name: [each.server.get(name, 0) for each in run.rounds] for name in SERVER_ACTIVITIES}
    )
    axes.set(xlabel="round", ylabel="seconds")


def _clients_plot(run: RunSummary) -> Markup | None:
    if not run.clients:
        return None
    ranked = sorted(run.clients.items(), key=lambda item: -item[1]["training"] / item[1]["rounds"])

    def few(axes: Axes) -> None:
        names, parties = [plots.label(name) for name, _ in ranked], [party for _, party in ranked]
        _named_bars(axes, names, parties, ("training", "waiting"))

    def many(axes: Axes) -> None:
        layers = {"training": [party["training"] / party["rounds"] for _, party in ranked]}
        _stairs(axes, [place + 0.5 for place in range(len(ranked) + 1)], layers)
        axes.set(xlabel="clients, slowest first", ylabel="mean seconds a round")

    if len(ranked) > MAX_NAMED_CLIENTS:
        return plots.plot(many, "Each client's time", 2.4)
    return plots.plot(few, "Each client's time", 1 + 0.2 * len(ranked))


def _named_bars(
    axes: Axes, names: list[str], parties: list[dict[str, float]], activities: Sequence[str]
) -> None:
    left = np.zeros(len(names))
    for name in activities:
        widths = [party[name] / max(party["rounds"], 1) for party in parties]
        axes.barh(range(len(names)), widths, 0.7, left=left, color=COLOUR_OF[name], label=name)
        left = left + widths
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="mean seconds a round", ylim=(len(names) - 0.5, -0.5))
    axes.grid(visible=False, axis="y")
    plots.legend(axes, columns=4)


def _stairs(axes: Axes, edges: list[float], layers: dict[str, list[float]]) -> None:
    """Stacked bars as one shape a layer, which stays small and sharp for thousands."""
    bottom = np.zeros(len(edges) - 1)
    for name, heights in layers.items():
        axes.stairs(bottom + heights, edges, baseline=bottom, fill=True, color=COLOUR_OF[name], label=name)
        bottom = bottom + heights
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlim(edges[0], edges[-1])
    axes.grid(visible=False, axis="x")
    plots.legend(axes, columns=4)


def _numbered(number: int, run: RunSummary) -> str:
    return f"{number}: {plots.label(run.name)}"
