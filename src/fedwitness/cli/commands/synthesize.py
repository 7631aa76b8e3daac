from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedwitness.errors import InputError
from fedwitness.files import write_atomically
from fedwitness.reports.terminal import progress, say, say_json

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fedwitness.privacy.synthesis import Synthesis

USUAL_DELTA = 1e-5
TRIAL_STEPS, TRIAL_SIDE = 300, 32  # seconds on a CPU, and enough for the smooth images that are made


class Method(StrEnum):
    """The choices of `--method`."""

    mixture = "mixture"
    datalens = "datalens"


def synthesize(
    data: Annotated[Path, typer.Argument(metavar="DATA.npz", help="The private images and their labels.")],
    epsilon: Annotated[
        float,
        typer.Option(help="The privacy budget for one image and its label: 0.001 to 10,000. All is spent."),
    ],
    out: Annotated[
        Path,
        typer.Option(
            help="The .npz to write. Its contact sheet goes beside it, as .png. It replaces only an .npz "
            "file, and never the data."
        ),
    ],
    delta: Annotated[
        float | None,
        typer.Option(
            help="Under 1 / the number of images. Default: 1e-5; from 100,000 images, 0.1 / their number."
        ),
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(help="Images to make, up to 2 GiB. More cost no privacy. Default: as many as DATA has."),
    ] = None,
    classes: Annotated[
        int | None,
        typer.Option(
            help="Up to 1,000, or 100 for datalens. Default: the highest label, plus 1. Give it if that "
            "label is itself a secret."
        ),
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(
            min=4, max=128, help="Resize to this many pixels a side first. Images may have up to 128."
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print epsilon, delta, top_k, sigma, queries, teachers, images, out, contact_sheet, method "
            "and gain as JSON.",
        ),
    ] = False,
    method: Annotated[
        Method,
        typer.Option(
            help="mixture: Gaussians fitted to nearest-neighbour votes. "
            "datalens: a GAN whose discriminators vote, which is less accurate."
        ),
    ] = Method.mixture,
    teacher_width: Annotated[
        int | None,
        typer.Option(
            min=1, max=4096, help="For datalens: the gates by which a teacher compares images. Default: 32."
        ),
    ] = None,
    unchecked: Annotated[
        bool,
        typer.Option(
            "--unchecked",
            help="Learn from all images, and skip the trial of whether the result teaches anything. For "
            "anchors, whose labels do not matter.",
        ),
    ] = False,
) -> None:
    """Make labelled synthetic images under differential privacy."""
    if teacher_width and method != Method.datalens:
        raise InputError("--teacher-width needs --method datalens. The mixture's teachers have no gates.")
    sheet = _sheet_beside(out, data)
    import torch

    from fedwitness.data.images import conform
    from fedwitness.data.npz import read_npz
    from fedwitness.privacy import synthesis
    from fedwitness.privacy.synthesis.archive import as_npz
    from fedwitness.privacy.synthesis.sheet import contact_sheet
    from fedwitness.settings import parse_settings
    from fedwitness.tensors import pick_device

    chosen = pick_device(parse_settings({"device": device}, source="--device").device)
    # Not load_dataset: it picks a test split by label, so one changed label could move many images.
    found = read_npz(data)
    private = len(found.y) - found.test_count
    if found.x.ndim != 4:
        raise InputError(f"{data} holds a table of {found.x.shape[1]} columns. Synthesis needs images.")
    if found.class_names and classes not in (None, len(found.class_names)):
        raise InputError(f"{data} names {len(found.class_names)} classes, and --classes is {classes}.")
    if delta is None:
        delta = USUAL_DELTA if USUAL_DELTA * private < 1 else 0.1 / private
    if 1 / private <= delta < 1:
        raise InputError(
            f"--delta must be under 1 / {private:,}, the number of images, or whole ones may leak."
        )
    recipe: synthesis.Recipe = synthesis.MixtureRecipe()
    if method == Method.datalens:
        recipe = synthesis.DataLensRecipe(
            teacher_width=teacher_width or synthesis.DataLensRecipe.teacher_width
        )
    made = synthesis.synthesize(
        conform(found.x[:private], None, (size, size) if size else None, str(data)),
        torch.from_numpy(found.y[:private]),
        int(found.y.max()) + 1 if classes is None else classes,
        epsilon,
        delta,
        count=count,
        device=str(chosen),
        progress=progress,
        recipe=recipe,
        classify=None if unchecked else partial(_classify, device=chosen),
    )
    write_atomically(out, as_npz(made, found.class_names))
    write_atomically(sheet, contact_sheet(made.images, made.labels))

    if classes is None or found.class_names:
        listed = "class names" if found.class_names else "highest label"
        progress(
            f"note: the output shows the {listed} of {data} without noise. If a class is itself a secret, "
            "number the labels and give --classes."
        )
    if made.mostly_noise and made.gain is None:
        progress("warning: there are too few images a class for this epsilon. The output is mostly noise.")
    if made.absent_classes:
        progress(f"warning: left out, as they seem to have no images: classes {made.absent_classes}.")
    if made.unused_images:
        progress(f"note: {made.unused_images} of the images fill no whole shard, and were not used.")
    guarantee = made.guarantee
    if json:
        files = {"out": str(out), "contact_sheet": str(sheet)}
        about = {"images": len(made.labels), **files, "method": method.value, "gain": made.gain}
        say_json(asdict(guarantee) | about)
        return
    say(f"Wrote {len(made.labels):,} images to {out}, and a contact sheet to {sheet}.")
    if made.gain is not None:
        say(f"A classifier taught by them beat chance on real images by {100 * made.gain:.0f} points.")
    say(
        f"Spent epsilon {epsilon:g} at delta {delta:g}: {guarantee.queries} queries to "
        f"{guarantee.teachers:,} teachers, top-k {guarantee.top_k}, sigma {guarantee.sigma:.4g}."
    )
    say(
        "That protects each image with its label against whoever sees these files, but not the number of "
        "images or the list of classes. Another call spends more."
    )


def _classify(made: "Synthesis", images: "Tensor", device: "torch.device") -> "Tensor":
    """The classes that a small network gives `images`, after a short training on the synthetic ones."""
    import torch

    from fedwitness.client.training import train_locally
    from fedwitness.data import as_inputs
    from fedwitness.data.images import conform
    from fedwitness.models import build_model
    from fedwitness.settings.task import ModelSettings, TrainingSettings

    height, width = (min(max(side, 4), TRIAL_SIDE) for side in images.shape[2:])
    taught, real = (conform(x, None, (height, width), "The data") for x in (made.images, images))
    model = build_model(ModelSettings(), tuple(real.shape[1:]), int(made.labels.max()) + 1).to(device)
    training = TrainingSettings(steps=TRIAL_STEPS, batch_size=64, optimizer="adam", lr=1e-3)
    train_locally(model, taught, made.labels, training, seed=0)
    with torch.no_grad():
        return torch.cat([model.eval()(as_inputs(x.to(device))).argmax(1).cpu() for x in real.split(256)])


def _sheet_beside(out: Path, data: Path) -> Path:
    """Checked first, so that a slip in a path costs no wait and no data."""
    from fedwitness.evidence.outputs import check_output

    if out.is_dir() or out.suffix.lower() == ".png":
        raise InputError(f"--out must name the .npz file to write, not {out}.")
    sheet = out.with_suffix(".png")
    if not data.is_file():
        raise InputError(f"{data} is not a file. Give an .npz with x_train and y_train, or x and y.")
    if any(path.exists() and path.samefile(data) for path in (out, sheet)):
        raise InputError(f"--out would overwrite {data}, the private data. Choose another name.")
    out.parent.mkdir(parents=True, exist_ok=True)
    check_output(out, ".npz")
    check_output(sheet, ".png")
    return sheet


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(synthesize)
