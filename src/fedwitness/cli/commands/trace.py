import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedwitness.cli.invocation import command_words
from fedwitness.cli.options import ModelFactory, PublicKey, model_from
from fedwitness.cli.output import progress, say, say_json, say_table
from fedwitness.errors import EXIT_NOBODY_TRACED, InputError

if TYPE_CHECKING:
    from fedwitness.verification.verdict import Verdict

SHOWN_INNOCENTS = 5


def trace(
    context: typer.Context,
    suspects: Annotated[list[str], typer.Argument(metavar="SUSPECT...", help="Checkpoint files or folders.")],
    run: Annotated[Path, typer.Option("--run", metavar="RUN", help="The run folder, or an export of it.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page that explains the verdict.")
    ] = None,
    show_triggers: Annotated[
        bool, typer.Option("--show-triggers", help="Put some of the accused's secret triggers on that page.")
    ] = False,
    error_bound: Annotated[
        float, typer.Option(help="The highest acceptable chance of naming any innocent client.")
    ] = 1e-6,
    public_key: PublicKey = None,
    all_rounds: Annotated[
        bool, typer.Option("--all-rounds", help="In a large run, go on to the rounds far from the suspect.")
    ] = False,
    model: ModelFactory = None,
    trust_model_code: Annotated[
        bool, typer.Option("--trust-model-code", help="Run the model code that came with an export.")
    ] = False,
) -> None:
    """Tell whose copy a leaked model was made from. Exits 0 if traced, 3 if nobody is."""
    from fedwitness.verification.trace import Verifier

    verifier = Verifier(
        run, public_key, model=model_from(model), trust_model_code=trust_model_code, error_bound=error_bound
    )
    verdicts: list[Verdict] = []
    unusable: list[dict[str, str]] = []
    for suspect in suspects:
        try:
            verdicts.append(verifier.trace(suspect, all_rounds=all_rounds, suspects=len(suspects)))
        except InputError as error:
            if len(suspects) == 1:
                raise
            progress(f"error: {error}")
            unusable.append({"name": suspect, "error": str(error)})
    if report:
        from fedwitness.reports.trace_page import write_trace_report

        write_trace_report(
            report,
            verdicts,
            verifier.runs,
            command_words(context, without=("as_json", "report", "show_triggers")),
            key_supplied=public_key is not None,
            show_triggers=show_triggers,
            unusable=unusable,
        )
        progress(f"The report is {report}.")
    if as_json:
        say_json(verdicts[0].to_json() if len(suspects) == 1 else _several(verdicts, unusable))
    else:
        for verdict in verdicts:
            show_verdict(verdict)
    if unusable:
        raise typer.Exit(InputError.exit_code)
    if not any(verdict.accused for verdict in verdicts):
        raise typer.Exit(EXIT_NOBODY_TRACED)


def show_verdict(verdict: "Verdict") -> None:
    from fedwitness.verification.explanation import headline, reasons

    say(f"Suspect: {verdict.suspect.name}")
    for paragraph in (headline(verdict), *reasons(verdict)):
        say(textwrap.fill(paragraph, 100, break_on_hyphens=False) + "\n")
    rows = [
        [c.name, f"{c.score:.1f}", f"{c.log10_p:.1f}", "-" if c.wsr is None else f"{c.wsr:.2f}"]
        for c in verdict.clients[: len(verdict.accused) + SHOWN_INNOCENTS]
    ]
    say_table(["client", "score", "log10 p", "WSR"], rows)
    for note in verdict.notes:
        say(f"Note: {note}.")
    say()


def _several(verdicts: "list[Verdict]", unusable: list[dict[str, str]]) -> dict[str, Any]:
    """The keys of one suspect's document, for all together, and each suspect's own under `suspects`."""
    clients = sorted((c for verdict in verdicts for c in verdict.clients), key=lambda c: -c.score)
    strongest: dict[str, dict[str, Any]] = {}
    for client in clients:
        strongest.setdefault(client.name, vars(client))
    accused = [name for name in strongest if any(name in verdict.accused for verdict in verdicts)]
    cleared = not unusable and all(verdict.verdict == "no-match" for verdict in verdicts)
    return {
        "verdict": "traced" if accused else "no-match" if cleared else "inconclusive",
        "accused": accused,
        "round": strongest[accused[0]]["round"] if accused else None,
        "clients": list(strongest.values()),
        "suspects": [verdict.to_json() for verdict in verdicts],
        "unusable": unusable,
    }


def register(app: typer.Typer) -> None:
    app.command()(trace)
