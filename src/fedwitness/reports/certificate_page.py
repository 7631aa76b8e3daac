"""The certificates of a run, with their curves."""

from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedwitness.certify.certification import Certification
from fedwitness.certify.results import SUMMARY_HEADER, SUMMARY_NOTE, percent_down, summary_rows
from fedwitness.reports import plots
from fedwitness.reports.page import write_page

LEVELS = {"feature": "trigger norm", "sample": "poisoned share of each batch", "agent": "number of attackers"}


def write_certificate_page(result: Certification, path: Path) -> None:
    """Write the page of a run's certificates to `path`."""
    used = {level.name for certificate in result.certificates for level in certificate.levels}
    curves = [
        (unit, plots.plot(partial(_draw, result, name), f"Certified accuracy against the {unit}"))
        for name, unit in LEVELS.items()
        if name in used
    ]
    holding = [
        (certificate, percent_down(accuracy))
        for certificate in result.certificates
        if certificate.proved and (accuracy := certificate.certified_accuracy(result.labels))
    ]
    write_page(
        path,
        "certificates.html",
        result=result,
        holding=holding,
        header=SUMMARY_HEADER,
        rows=summary_rows(result),
        note=SUMMARY_NOTE,
        curves=curves,
    )


def _draw(result: Certification, name: str, axes: Axes) -> None:
    for certificate, colour in zip(result.certificates, plots.COLOURS, strict=False):
        for level in (level for level in certificate.levels if level.name == name):
            sizes, shares = zip(*level.curve(certificate.correct(result.labels)), strict=True)
            axes.step(
                [*sizes, sizes[-1]],
                [*shares, 0],
                where="pre",  # between two points, only the larger attack's share is known to hold
                color=colour,
                linestyle="-" if certificate.proved else "--",
                label=certificate.kind + ("" if certificate.proved else " (not proved)"),
            )
            axes.axvline(level.asked, color=plots.GREY, linestyle=":", linewidth=1)
    if name == "feature":
        axes.set_xscale("symlog", linthresh=0.01)
        axes.xaxis.set_major_formatter("{x:g}")
    if name == "agent":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel=LEVELS[name], ylabel="certified accuracy", ylim=(0, 1), xlim=(0, None))
    axes.legend()
