"""Every certificate for some runs, on labelled examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedwitness.certify.certificate import Certificate
from fedwitness.certify.copies import Copies, open_copies
from fedwitness.certify.history import SAME_MODEL
from fedwitness.certify.kinds import KINDS
from fedwitness.certify.recorded_attack import resolve_threat, unknown_code
from fedwitness.certify.request import Sampling, Threat
from fedwitness.certify.subject import Runs, Subject, open_runs
from fedwitness.certify.workload import default_examples
from fedwitness.data import load_local
from fedwitness.data.labels import spread
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Copy
from fedwitness.evidence.reading import Evidence

FORMAT = 1  # of the JSON document, and not of the run folder
COPY_FIELDS = {"client", "round", "stage", "digest"}
COPIES_DIFFER = (
    "The answers come from unmarked weights, which no client has. A client's marked copy can answer "
    "otherwise: see --copy."
)


@dataclass(frozen=True)
class Certification:
    """The certificates of some runs against one threat."""

    runs: list[Evidence]
    threat: Threat
    certificates: list[Certificate]
    rows: np.ndarray  # which examples of the test data were used
    labels: np.ndarray
    available: int
    copies: dict[Evidence, Copy] = field(default_factory=dict)  # certified in place of the unmarked models

    def __getitem__(self, kind: str) -> Certificate:
        return {certificate.kind: certificate for certificate in self.certificates}[kind]

    def document(self) -> dict[str, Any]:
        """What `certify --json` prints."""
        return {
            "format": FORMAT,
            "runs": [
                {
                    "folder": str(run.folder),
                    "public_key": run.start.public_key,
                    "round": run.latest.round,
                    "model_digest": run.latest.digest,
                    "copy": self.copies[run].model_dump(include=COPY_FIELDS) if self.copies else None,
                }
                for run in self.runs
            ],
            "examples": len(self.rows),
            "examples_available": self.available,
            "threat": self.threat.model_dump(mode="json"),
            "certificates": list(map(self._described, self.certificates)),
        }

    def _described(self, certificate: Certificate) -> dict[str, Any]:
        correct, predictions = certificate.correct(self.labels), certificate.predictions
        return {
            "kind": certificate.kind,
            "proved": certificate.proved,
            "covers": certificate.covers,
            "assumptions": certificate.assumptions,
            "obstacles": certificate.obstacles,
            "certified_accuracy": certificate.certified_accuracy(self.labels),
            "accuracy": None if predictions is None else float(correct.mean()),
            "abstained": None if predictions is None else float((predictions < 0).mean()),
            "error": certificate.error,
            "levels": [
                {
                    "level": level.name,
                    "unit": level.unit,
                    "asked": level.asked,
                    "median": level.median(correct),
                    "curve": level.curve(correct),
                }
                for level in certificate.levels
            ],
            "facts": certificate.facts,
        }


def certify_run(
    runs: Runs,
    threat: Threat | None = None,
    sampling: Sampling | None = None,
    *,
    data: str | Path | tuple[Tensor, Tensor] | None = None,
    examples: int | None = None,
    copy: Copies = (),
    model: nn.Module | None = None,
    public_keys: Sequence[str | Path] = (),
    trust_model_code: bool = False,
    device: str = "auto",
    progress: Callable[[str], None] = lambda _: None,
) -> Certification:
    """Work out every kind of certificate for one run's model, or for the vote of several.

    A certificate is `proved` only if the ledger shows that its conditions held. Then, under its
    `assumptions`, no attack that it `covers` changes a certified prediction, except with a chance of `error`
    for each example. That is `sampling.alpha` where votes are sampled, plus 1e-12 where an attack could
    change the level of noise, and otherwise 0. A certificate that is not proved guarantees nothing. The
    result's `document()` gives what `certify --json` prints.

    Args:
        runs: A run folder, or several, which vote.
        threat: The attack to certify against.
        sampling: How the model is smoothed.
        data: Labelled data: a path, or a tuple of inputs and labels. By default, the ledger's test split.
        examples: The size of a fixed random subset. By default, all, or under a minute's worth.
        copy: A marked copy's file, in place of the unmarked model. With several runs, one for each.
        model: The architecture, for a run that was started with a model object.
        public_keys: For exports: the operator's key file for each run, in order.
        trust_model_code: Run the model code in an export.
        device: Where the model runs.
        progress: Is called with each line that the command would print as it works.
    """
    opened = open_runs(runs, public_keys, trust_model_code or model is not None)
    threat = resolve_threat(threat or Threat(), opened)
    copies = open_copies(copy, opened)
    subject = Subject(opened, threat, sampling or Sampling(), model, device, progress, copies=copies)
    inputs, labels = data if isinstance(data, tuple) else _test_data(subject, data)
    shape = opened[0].start.input_shape
    if inputs.shape[1:] != shape or not 0 < len(inputs) == len(labels):
        raise InputError(f"The test data must be inputs of shape {shape}, each with a label.")
    if examples is None and len(opened) == 1:
        examples = default_examples(subject.first_model, shape, subject.samples)
    rows = spread(len(labels), examples or len(labels))
    subject.examine(inputs[torch.from_numpy(rows)])
    found = [certificate for assess in KINDS if (certificate := assess(subject))]
    shared = [COPIES_DIFFER] * (subject.is_marked and not copies) + [SAME_MODEL] * (model is not None)
    found = [
        replace(
            each,
            assumptions=[*each.assumptions, *shared],
            obstacles=list(dict.fromkeys([*unknown_code(opened), *each.obstacles])),
        )
        for each in found
    ]
    entries = {run: given.entry for run, given in copies.items()}
    return Certification(opened, threat, found, rows, labels.cpu().numpy()[rows], len(labels), entries)


def _test_data(subject: Subject, path: str | Path | None) -> tuple[Tensor, Tensor]:
    run, start = subject.runs[0], subject.runs[0].start
    try:
        data = (
            subject.dataset
            if path is None
            else load_local(path, start.input_shape, start.classes, run.encoding)
        )
    except InputError as error:
        raise error if path else InputError(f"{error} Give labelled test data with --data.") from None
    return (data.x_test, data.y_test) if len(data.y_test) else (data.x_train, data.y_train)
