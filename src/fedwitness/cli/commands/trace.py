from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedwitness.cli import querying
from fedwitness.cli.invocation import command_words
from fedwitness.cli.options import ModelFactory, model_from
from fedwitness.errors import EXIT_NOBODY_TRACED, InputError
from fedwitness.reports.terminal import progress, say_json

if TYPE_CHECKING:
    from fedwitness.verification.verdict import Verdict


def trace(
    context: typer.Context,
    suspects: Annotated[
        list[str],
        typer.Argument(metavar="SUSPECT...", help="Checkpoint files or folders, or http(s) model endpoints."),
    ],
    run: Annotated[
        list[Path],
        typer.Option("--run", metavar="RUN", help="A run folder or an export. Repeat for several."),
    ],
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
    public_key: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE.pem", help="The run's key, from a source that you trust. Once, or for each run."
        ),
    ] = None,
    all_rounds: Annotated[
        bool, typer.Option("--all-rounds", help="In a large run, go on to the rounds far from the suspect.")
    ] = False,
    model: ModelFactory = None,
    trust_model_code: Annotated[
        bool, typer.Option("--trust-model-code", help="Run the model code that came with an export.")
    ] = False,
    black_box: querying.BlackBox = False,
    queries: querying.Queries = 1000,
    batch_size: querying.BatchSize = 32,
    timeout: querying.Timeout = 30.0,
    retries: querying.Retries = 3,
    token_env: querying.TokenEnv = None,
    ca_file: querying.CaFile = None,
    input_range: querying.InputRange = None,
    output_name: querying.OutputName = None,
) -> None:
    """Tell whose copy a leaked model was made from. Exits 0 if traced, 3 if nobody is."""
    from fedwitness.cli.verdicts import joint_document, show_verdict
    from fedwitness.verification.blackbox.endpoint import Endpoint
    from fedwitness.verification.blackbox.trace import trace_endpoint
    from fedwitness.verification.trace import Verifier

    endpoints = {
        suspect: Endpoint(
            suspect,
            timeout=timeout,
            retries=retries,
            token_env=token_env,
            ca_file=ca_file,
            input_range=querying.black_and_white(input_range),
            output=output_name,
        )
        for suspect in suspects
        if suspect.lower().startswith(("http://", "https://"))
    }
    verifier = Verifier(
        run, public_key, model=model_from(model), trust_model_code=trust_model_code, error_bound=error_bound
    )

    def verdict_on(suspect: str) -> "Verdict":
        if suspect not in endpoints and not black_box:
            return verifier.trace(suspect, all_rounds=all_rounds, suspects=len(suspects))
        progress(f"Putting {queries:,} queries to {suspect}")
        return trace_endpoint(
            endpoints.get(suspect, Path(suspect)),
            verifier,
            queries=queries,
            batch_size=batch_size,
            all_rounds=all_rounds,
            suspects=len(suspects),
        )

    verdicts: list[Verdict] = []
    unusable: list[dict[str, str]] = []
    for suspect in suspects:
        try:
            verdicts.append(verdict_on(suspect))
        except InputError as error:
            if len(suspects) == 1:
                raise
            progress(f"error: {error}")
            unusable.append({"name": suspect, "error": str(error)})
    # The verdict comes first, so that a page that cannot be written does not lose it.
    if as_json:
        say_json(verdicts[0].to_json() if len(suspects) == 1 else joint_document(verdicts, unusable))
    else:
        for verdict in verdicts:
            show_verdict(verdict)
    if report:
        from fedwitness.reports.trace_page import write_trace_report

        write_trace_report(
            report,
            verdicts,
            verifier.runs,
            command_words(context, without=("as_json", "report", "show_triggers")),
            key_supplied=bool(public_key),
            show_triggers=show_triggers,
            unusable=unusable,
        )
        progress(f"The report is {report}.")
    if unusable:
        raise typer.Exit(InputError.exit_code)
    if not any(verdict.accused for verdict in verdicts):
        raise typer.Exit(EXIT_NOBODY_TRACED)


def register(app: typer.Typer) -> None:
    app.command()(trace)
