from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fedwitness.cli import smoothing_options as shared
from fedwitness.cli.options import ModelFactory, model_from
from fedwitness.reports.terminal import progress, say_json, say_table


def predict(
    inputs: Annotated[Path, typer.Argument(help="An image, a folder of images, or an .npz file.")],
    runs: Annotated[
        list[Path], typer.Option("--run", metavar="RUN", help="The run; repeat for several that vote.")
    ],
    copies: shared.CopyFiles = None,
    vote: Annotated[
        str, typer.Option(metavar="majority|run-off", help="How the models of several groups decide.")
    ] = "majority",
    as_json: shared.AsJson = False,
    sigma: shared.Sigma = None,
    samples: shared.Samples = None,
    alpha: shared.Alpha = 0.001,
    bound: shared.VoteBound = shared.BoundName.clopper_pearson,
    model: ModelFactory = None,
    public_keys: shared.PublicKeys = None,
    trust_model_code: shared.TrustModelCode = False,
    device: shared.Device = shared.DeviceName.auto,
) -> None:
    """Label inputs with the smoothed model, or with the vote of disjoint groups."""
    from fedwitness.certify.prediction import predict
    from fedwitness.certify.request import Sampling
    from fedwitness.certify.results import rounded_down
    from fedwitness.encoding import ENCODING, Encoding
    from fedwitness.evidence.groups import run_folders

    predictions = predict(
        runs,
        inputs,
        Sampling.given(sigma=sigma, samples=samples, alpha=alpha, bound=bound.value),
        copy=copies or (),
        vote=vote,
        model=model_from(model),
        public_keys=public_keys or (),
        trust_model_code=trust_model_code,
        device=device.value,
        progress=progress,
    )
    # A label numbers an output, which alone would mislead for classes such as -1 and 1.
    stored = run_folders(runs[0])[0] / ENCODING
    names: dict[int | None, str] = dict(enumerate(Encoding.read(stored).classes if stored.exists() else ()))
    records: list[dict[str, Any]] = [asdict(each) | {"class": names.get(each.label)} for each in predictions]
    if as_json:
        say_json({"predictions": records})
        return
    columns = [name for name in ("share", "reach", "attackers") if any(r[name] is not None for r in records)]
    rows = [
        [
            r["input"],
            "abstains" if r["label"] is None else str(r["label"]),
            *([r["class"] or ""] if names else []),
            *(rounded_down(r[c]) for c in columns),
        ]
        for r in records
    ]
    say_table(["input", "label", *["class"] * bool(names), *columns], rows)


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(predict)
