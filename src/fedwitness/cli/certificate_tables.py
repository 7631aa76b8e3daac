"""Certificates, for reading in a terminal."""

import textwrap

from fedwitness.certify.certification import Certification
from fedwitness.certify.results import SUMMARY_HEADER, SUMMARY_NOTE, summary_rows
from fedwitness.reports.terminal import say, say_table

WIDTH = 100  # columns, as for verdicts


def show_certificates(result: Certification) -> None:
    """Print a certification as tables and text."""
    say_table(SUMMARY_HEADER, summary_rows(result))
    used = f"{len(result.rows)} of {result.available}" if len(result.rows) < result.available else "all the"
    say("\n" + textwrap.fill(f"On {used} test examples. {SUMMARY_NOTE}", WIDTH))
    for certificate in result.certificates:
        say(f"\n{certificate.kind}: {'proved' if certificate.proved else 'not proved'}")
        _say_items("covers" if certificate.proved else "asked", [certificate.covers])
        _say_items("because", certificate.obstacles)
        if certificate.proved:
            _say_items("assumes", certificate.assumptions)
        if certificate.proved and certificate.error:
            _say_items("error", [f"At most {certificate.error:g} for each example."])


def _say_items(label: str, items: list[str]) -> None:
    for number, item in enumerate(items):
        margin = f"  {'' if number else label:<9}"
        say(textwrap.fill(item, WIDTH, initial_indent=margin, subsequent_indent=" " * len(margin)))
