from pathlib import Path
from typing import Annotated, Any

import typer

from fedwitness.cli import smoothing_options as shared
from fedwitness.cli.options import ModelFactory, model_from
from fedwitness.errors import InputError
from fedwitness.reports.terminal import progress, say, say_json

RESULTS = "certificates"


def _threat(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(
        *names, help=help, rich_help_panel="Threat (defaults: the run's attack table)", **more
    )


def certify(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="One run, or several that vote.")],
    data: Annotated[
        Path | None,
        typer.Option(
            help="Labelled data in any form that data.path takes; its test split, if it has one. Default: "
            "the test split that the ledger names."
        ),
    ] = None,
    examples: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Use a fixed random subset. Default: all, or under a minute's worth by a count of "
            "operations, and at least 50.",
        ),
    ] = None,
    copies: shared.CopyFiles = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help=f"For examples.csv and certificates.json. Default: {RESULTS}/ in the first RUN.",
        ),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a page with curves.")
    ] = None,
    as_json: shared.AsJson = False,
    attackers: Annotated[
        int | None, _threat("Malicious clients: those that would do most harm. Default: 1.")
    ] = None,
    suspects: Annotated[
        list[str] | None,
        _threat(
            "Count this client among them; repeat for more. For coupling and crfl, as are the next five.",
            "--suspect",
            metavar="NAME",
        ),
    ] = None,
    round: Annotated[
        int | None,
        _threat("The poisoned round. Default: any one. With an attack on record, only its round is proved."),
    ] = None,
    scale: Annotated[
        float | None,
        _threat(
            "Largest factor on an attacker's update. Default, and the least: 1. A shrunk update is not "
            "covered."
        ),
    ] = None,
    poison_ratio: Annotated[float | None, _threat("Poisoned share of each batch. Default: 0.05.")] = None,
    radius: Annotated[
        float | None,
        _threat(
            "L2 norm of the trigger, with pixels from 0 to 1. On a frozen backbone, coupling measures "
            "it in the features. Default: 0.1."
        ),
    ] = None,
    label_flips: Annotated[
        bool | None,
        _threat(
            "Whether poisoning may change labels. Default: yes. crfl ignores labels.",
            "--label-flips/--keep-labels",
        ),
    ] = None,
    sigma: shared.Sigma = None,
    samples: shared.Samples = None,
    alpha: shared.Alpha = 0.001,
    bound: shared.VoteBound = shared.BoundName.clopper_pearson,
    model: ModelFactory = None,
    public_keys: shared.PublicKeys = None,
    trust_model_code: shared.TrustModelCode = False,
    device: shared.Device = shared.DeviceName.auto,
) -> None:
    """Say which predictions malicious clients cannot have changed, and whether that is proved."""
    from fedwitness.certify.request import Sampling, Threat

    threat = Threat.given(
        attackers=attackers,
        suspects=suspects or None,
        round=round,
        scale=scale,
        poison_ratio=poison_ratio,
        radius=radius,
        label_flips=label_flips,
    )
    sampling = Sampling.given(sigma=sigma, samples=samples, alpha=alpha, bound=bound.value)
    if report and (report.is_dir() or report.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"--report must name an .html file, not {report}.")
    if out and out.exists() and not out.is_dir():
        raise InputError(f"--out must name a folder, and {out} is a file.")

    from fedwitness.certify.certification import certify_run
    from fedwitness.certify.results import EXAMPLES, write_results
    from fedwitness.cli.certificate_tables import show_certificates

    result = certify_run(
        runs,
        threat,
        sampling,
        data=data,
        examples=examples,
        copy=copies or (),
        model=model_from(model),
        public_keys=public_keys or (),
        trust_model_code=trust_model_code,
        device=device.value,
        progress=progress,
    )
    folder: Path | None = out or runs[0] / RESULTS
    try:
        write_results(result, out or runs[0] / RESULTS)
    except OSError as error:
        progress(
            f"Cannot write per-example results to {folder}: {error.strerror}. Choose a place with --out."
        )
        folder = None
    if as_json:
        say_json(result.document() | {"per_example": folder and str(folder / EXAMPLES)})
    else:
        show_certificates(result)
        if folder:
            say(f"\nPer-example results are in {folder / EXAMPLES}.")
    if report:
        from fedwitness.reports.certificate_page import write_certificate_page

        write_certificate_page(result, report)
    if out and not folder:
        raise typer.Exit(InputError.exit_code)


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(certify)
