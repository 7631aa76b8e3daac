from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedwitness.cli import querying
from fedwitness.cli.invocation import command_words
from fedwitness.cli.options import ModelFactory, TimestampCa, model_from
from fedwitness.errors import EXIT_NOBODY_TRACED, EvidenceError, InputError
from fedwitness.reports.terminal import complain, progress, say_json

if TYPE_CHECKING:
    from fedwitness.verification.verdict import Verdict

# These change no verdict, so the command that repeats one leaves them out.
FOR_OUTPUT_ONLY = (
    "as_json",
    "report",
    "show_triggers",
    "bundle",
    "examiner",
    "case",
    "found_where",
    "found_when",
    "headers",  # and one may be a secret all the same
)


def _stated(what: str) -> Any:
    return typer.Option(metavar="TEXT", help=what, rich_help_panel="For the report")


def trace(
    context: typer.Context,
    suspects: Annotated[
        list[str],
        typer.Argument(
            metavar="SUSPECT...", help="Checkpoint files or folders, http(s) model endpoints, or transcripts."
        ),
    ],
    run: Annotated[
        list[Path],
        typer.Option("--run", metavar="RUN", help="A run folder or an export. Repeat for several."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html",
            help="Also write a page that explains the verdict. If that fails, the verdict is still printed, "
            "and the exit code is 2.",
        ),
    ] = None,
    show_triggers: Annotated[
        bool,
        typer.Option(
            "--show-triggers",
            help="Put six of each accused's secret triggers on that page. Whoever sees them can train a "
            "model to imitate or avoid them.",
        ),
    ] = False,
    examiner: Annotated[str | None, _stated("Who examined the suspect.")] = None,
    case: Annotated[str | None, _stated("The case's name or number.")] = None,
    found_where: Annotated[str | None, _stated("Where the suspect was found.")] = None,
    found_when: Annotated[str | None, _stated("When it was found.")] = None,
    bundle: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Also write what `check-verdict` needs to check this one verdict. If that fails, the "
            "verdict is still printed, and the exit code is 2.",
        ),
    ] = None,
    timestamp_ca: TimestampCa = None,
    error_bound: Annotated[
        float,
        typer.Option(
            help="The highest acceptable chance of naming any innocent client, at most 0.05. Several "
            "suspects share it."
        ),
    ] = 1e-6,
    public_key: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE.pem",
            help="The run's key, from a source that you trust. Once, or for each run in order. An export "
            "needs it.",
        ),
    ] = None,
    all_rounds: Annotated[
        bool,
        typer.Option(
            "--all-rounds",
            help="Search every round. Otherwise the search goes outwards from the round most like the "
            "suspect, and stops with a note after 12 rounds, or fewer in a large run, that name nobody "
            "new. It goes on while a suspect that resembles the model has named nobody.",
        ),
    ] = False,
    model: ModelFactory = None,
    trust_model_code: Annotated[
        bool,
        typer.Option(
            "--trust-model-code",
            help="With --public-key, run the model code that came with the evidence. Read it first, in "
            "model/.",
        ),
    ] = False,
    black_box: querying.BlackBox = False,
    inputs: querying.Inputs = None,
    queries: querying.Queries = 1000,
    batch_size: querying.BatchSize = 32,
    timeout: querying.Timeout = 30.0,
    retries: querying.Retries = 3,
    token_env: querying.TokenEnv = None,
    token_header: querying.TokenHeader = None,
    headers: querying.Headers = None,
    ca_file: querying.CaFile = None,
    input_range: querying.InputRange = None,
    output_name: querying.OutputName = None,
    text: querying.Text = False,
    served_model: querying.ServedModel = None,
    prompts: querying.Prompts = None,
    transcript: querying.Transcript = None,
    tokenizer: querying.Tokenizer = None,
    tokens: querying.Tokens = None,
    reply_tokens: querying.ReplyTokens = 128,
    parallel: querying.Parallel = 1,
    logprobs: querying.Logprobs = False,
) -> None:
    """Tell whose copy a leaked model was made from. Exits 0 if traced, 3 if nobody is."""
    from fedwitness.certify.unlabelled import read_unlabelled
    from fedwitness.cli.verdicts import joint_document, show_verdict
    from fedwitness.evidence.timestamps import load_roots
    from fedwitness.verification.blackbox.endpoint import Endpoint
    from fedwitness.verification.blackbox.trace import trace_endpoint
    from fedwitness.verification.text.server import TextEndpoint
    from fedwitness.verification.text.trace import trace_text
    from fedwitness.verification.trace import Verifier

    urls = [suspect for suspect in suspects if suspect.lower().startswith(("http://", "https://"))]
    black_box = black_box or inputs is not None
    for_server = any((served_model, prompts, transcript, logprobs))
    text = text or for_server or tokenizer is not None or tokens is not None
    _check_text(text, for_server, bool(urls), bool(served_model and prompts), black_box)
    link: dict[str, Any] = {
        "timeout": timeout,
        "retries": retries,
        "ca_file": ca_file,
        "token_env": token_env,
    }
    link |= {"token_header": token_header, "headers": querying.headers_in(headers)}
    endpoints = {
        url: Endpoint(url, input_range=querying.black_and_white(input_range), output=output_name, **link)
        for url in urls
        if not text
    }
    interviews = {
        url: TextEndpoint(
            url, served_model, reply_tokens=reply_tokens, logprobs=logprobs, parallel=parallel, **link
        ).ask(prompts, transcript)
        for url in urls
        if served_model and prompts
    }
    stated = examiner, case, found_where, found_when
    if any(stated) and not report:
        raise InputError("--examiner, --case, --found-where and --found-when go on the page: add --report.")
    if bundle:
        _check_bundle(bundle, run, len(suspects), by_queries=bool(urls) or black_box or text)
    roots = load_roots(timestamp_ca)
    verifier = Verifier(
        run, public_key, model=model_from(model), trust_model_code=trust_model_code, error_bound=error_bound
    )
    first = verifier.runs[0]
    given = read_unlabelled(inputs, first.start.input_shape, first.encoding)[0] if inputs else None

    def verdict_on(suspect: str) -> "Verdict":
        if text:
            if interview := interviews.get(suspect):
                progress(f"Asking {interview.endpoint.url}. Every exchange goes into {interview.transcript}.")
            return trace_text(
                interview or Path(suspect),
                verifier,
                tokenizer=tokenizer,
                tokens=tokens,
                all_rounds=all_rounds,
                suspects=len(suspects),
                say=progress,
            )
        if suspect.lower().endswith(".jsonl"):
            raise InputError(f"To trace the transcript {suspect}, add --text.")
        if suspect not in endpoints and not black_box:
            return verifier.trace(suspect, all_rounds=all_rounds, suspects=len(suspects))
        progress(f"Putting up to {queries:,} queries to {suspect}")
        return trace_endpoint(
            endpoints.get(suspect, Path(suspect)),
            verifier,
            inputs=given,
            queries=queries,
            batch_size=batch_size,
            all_rounds=all_rounds,
            suspects=len(suspects),
        )

    verdicts: list[Verdict] = []
    unusable: list[dict[str, str]] = []
    failure = 0
    for suspect in suspects:
        try:
            verdicts.append(verdict_on(suspect))
        except (InputError, EvidenceError) as error:
            if len(suspects) == 1:
                raise
            complain(str(error))
            failure = max(failure, error.exit_code)
            unusable.append({"name": suspect, "error": str(error)})
    # The verdict comes first, so that a page that cannot be written does not lose it.
    if as_json:
        say_json(verdicts[0].to_json() if len(suspects) == 1 else joint_document(verdicts, unusable))
    else:
        for verdict in verdicts:
            show_verdict(verdict)
    if report:
        from fedwitness.reports.trace_page import Particulars, write_trace_report

        write_trace_report(
            report,
            verdicts,
            verifier.runs,
            command_words(context, without=FOR_OUTPUT_ONLY),
            key_supplied=bool(public_key),
            show_triggers=show_triggers,
            unusable=unusable,
            particulars=Particulars(*stated),
            roots=roots,
        )
        progress(f"The report is {report}.")
    if bundle and not verdicts[0].accused:
        progress("No bundle was written: the verdict names nobody.")
    elif bundle:
        for each in verifier.bundle(verdicts[0], suspects[0], bundle):
            progress(f"The bundle on {each.accused} is {each.folder}. {each.revealed}")
    if failure:
        raise typer.Exit(failure)
    if not any(verdict.accused for verdict in verdicts):
        raise typer.Exit(EXIT_NOBODY_TRACED)


def _check_text(text: bool, for_server: bool, has_url: bool, can_ask: bool, black_box: bool) -> None:
    if text and black_box:
        raise InputError("--black-box and --inputs are for classifiers, and do not go with --text.")
    if text and has_url and not can_ask:
        raise InputError("To trace a server's text, give --served-model NAME and --prompts FILE.")
    if for_server and not has_url:
        raise InputError("--served-model, --prompts, --transcript and --logprobs go with a server's address.")


def _check_bundle(out: Path, runs: list[Path], suspects: int, by_queries: bool) -> None:
    from fedwitness.evidence.outputs import check_new_folder

    if by_queries:
        raise InputError(
            "A verdict from queries or text cannot be bundled: a checker would need the whole unmarked "
            "model, and the operator's word for the answers. Trace the model's file, or give an auditor an "
            "export."
        )
    if suspects > 1:
        raise InputError("A bundle is for one verdict. Give one suspect.")
    check_new_folder(out, runs)


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(trace)
