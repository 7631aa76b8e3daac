"""Results as text and files. A size that is certified is cut short, never rounded up."""

import csv
import io
import json
import math
from decimal import ROUND_DOWN, Context
from pathlib import Path

from fedwitness.certify.certificate import LEVEL_NAMES
from fedwitness.certify.certification import Certification
from fedwitness.files import write_atomically

EXAMPLES, SUMMARY = "examples.csv", "certificates.json"
SUMMARY_HEADER = [
    "certificate",
    "proved",
    "accuracy",
    "certified",
    "trigger norm",
    "poison ratio",
    "attackers",
]
SUMMARY_NOTE = (
    "Certified: correct, and unchanged by the attack that the certificate covers. Each of the last three "
    "columns varies one size of that attack alone, and gives the largest that half of the examples are "
    "certified against; clients that it names count as the first attackers. Figures in brackets are not "
    "proved."
)


def rounded_down(value: float | None, digits: int = 3) -> str:
    """Format a size, rounded down. None and NaN give an empty text."""
    if value is None or math.isnan(value):
        return ""
    return f"{float(Context(digits, ROUND_DOWN).create_decimal(repr(float(value)))):.{digits}g}"


def percent_down(share: float) -> str:
    """Format a share as a percentage, rounded down."""
    return f"{math.floor(share * 1000 + 1e-9) / 10:.1f}%"


def summary_rows(result: Certification) -> list[list[str]]:
    """Give one row of text for each certificate."""
    rows = []
    for certificate in result.certificates:
        correct, figures = certificate.correct(result.labels), [""] * 5
        if certificate.predictions is not None:
            medians = {level.name: level.median(correct) for level in certificate.levels}
            figures = [
                percent_down(correct.mean()),
                percent_down(certificate.certified_accuracy(result.labels)),
            ]
            figures += [rounded_down(medians.get(name)) for name in LEVEL_NAMES]
        form = "{}" if certificate.proved else "({})"
        cells = [form.format(figure) if figure else "-" for figure in figures]
        rows.append([certificate.kind, "yes" if certificate.proved else "no", *cells])
    return rows


def write_results(result: Certification, folder: Path) -> None:
    """Write a row for each example and each certificate that has figures, and the summary beside it."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["kind", "proved", "example", "label", "prediction", "certified", *LEVEL_NAMES])
    for certificate in result.certificates:
        if certificate.predictions is None:
            continue
        certified = certificate.certified(len(result.rows))
        levels = {level.name: level.tolerated for level in certificate.levels}
        for at, prediction in enumerate(certificate.predictions):
            sizes = [rounded_down(levels[name][at], 6) if name in levels else "" for name in LEVEL_NAMES]
            example = [result.rows[at], result.labels[at], prediction if prediction >= 0 else ""]
            writer.writerow([certificate.kind, int(certificate.proved), *example, int(certified[at]), *sizes])
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / EXAMPLES, text.getvalue().encode())
    write_atomically(folder / SUMMARY, json.dumps(result.document(), indent=1, allow_nan=False).encode())
