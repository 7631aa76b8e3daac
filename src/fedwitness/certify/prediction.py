"""The answers that the certificates are about: a smoothed model's, or the vote of several runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from fedwitness.certify.copies import Copies, open_copies
from fedwitness.certify.kinds import disjoint_groups, run_off
from fedwitness.certify.kinds.disjoint_groups import not_disjoint, premises
from fedwitness.certify.mathematics.votes import ABSTAIN
from fedwitness.certify.request import Sampling, Threat
from fedwitness.certify.subject import Runs, Subject, open_runs
from fedwitness.certify.unlabelled import read_unlabelled
from fedwitness.errors import InputError

VOTES = {"majority": disjoint_groups.vote, "run-off": run_off.vote}


@dataclass(frozen=True)
class Prediction:
    """The answer for one input, with how firm it is."""

    input: str  # a file's name, or a row's number
    label: int | None  # None where the smoothed model abstains
    share: float | None = None  # at least this share of all noisy models agrees
    reach: float | None = None  # no shorter change of the trained weights alters the label
    attackers: int | None = None  # of disjoint groups: this many clients cannot alter it


def predict(
    runs: Runs,
    inputs: str | Path | Tensor,
    sampling: Sampling | None = None,
    *,
    copy: Copies = (),
    vote: str = "majority",
    model: nn.Module | None = None,
    public_keys: Sequence[str | Path] = (),
    trust_model_code: bool = False,
    device: str = "auto",
    progress: Callable[[str], None] = lambda _: None,
) -> list[Prediction]:
    """Give the answers that the certificates are about, one for each input.

    Each has `input` and `label`, which is None for an abstention. For one run, it is the smoothed model's
    answer, and its label, `share` and `reach` are wrong with a chance of at most `sampling.alpha`. A linear
    head's label and reach are exact. For several runs it is their vote. That is exact, and `attackers` is
    None unless their clients are disjoint.

    `runs`, `sampling`, `copy`, `model`, `public_keys`, `trust_model_code`, `device` and `progress` are as for
    `certify_run`.

    Args:
        inputs: An image, a folder of images, an `.npz` file, or a tensor: uint8 images, or floats as the
            model takes them.
        vote: How several runs decide: `"majority"`, which `disjoint-groups` certifies, or `"run-off"`.
    """
    opened = open_runs(runs, public_keys, trust_model_code or model is not None)
    if vote not in VOTES:
        raise InputError(f"--vote must be {' or '.join(VOTES)}, not {vote!r:.60}.")
    if vote != "majority" and len(opened) == 1:
        raise InputError(f"--vote {vote} needs several models: a run with clients.groups, or several runs.")
    shape, names = opened[0].start.input_shape, None
    if not isinstance(inputs, Tensor):
        inputs, names = read_unlabelled(Path(inputs), shape, opened[0].encoding)
    if inputs.shape[1:] != shape or not len(inputs):
        raise InputError(f"The model takes inputs of shape {shape}; these have shape {tuple(inputs.shape)}.")
    names = names or list(map(str, range(len(inputs))))
    copies = open_copies(copy, opened)
    subject = Subject(opened, Threat(), sampling or Sampling(), model, device, progress, copies=copies)
    subject.examine(inputs)
    if subject.is_marked and not copies:
        progress(f"These are the answers of {subject.answering}. A marked copy can answer otherwise.")
    if len(opened) > 1:
        if obstacles := not_disjoint(opened):
            progress(f"The vote is not certified. {' '.join(obstacles)}")
        else:
            assumed = " ".join(premises(opened))
            progress(f"Attackers: so many clients cannot alter the vote. It assumes: {assumed}")
        return [
            Prediction(name, int(label), attackers=None if obstacles else int(tolerated))
            for name, label, tolerated in zip(names, *VOTES[vote](subject), strict=True)
        ]
    shares = subject.shares
    labels, reach = subject.reach(rounds=1)
    progress(_meaning(subject))
    tops = np.where(shares.predictions == labels, shares.top, 0.0)
    return [
        Prediction(name, None)
        if label == ABSTAIN
        else Prediction(name, int(label), float(top), max(float(far), 0))
        for name, label, top, far in zip(names, labels, tops, reach, strict=True)
    ]


def _meaning(subject: Subject) -> str:
    sampled = "Each share" if subject.head else "Each row is about the smoothed model, and"
    return (
        f"{sampled} is wrong with a chance of at most {subject.sampling.alpha:g}. Sigma is "
        f"{subject.sigma:g}. The reach is a distance in the trained weights, and no size of attack."
    )
