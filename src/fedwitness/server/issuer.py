"""The one way for weights to leave the server: marked, and on record first. Needs no Flower."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from fedwitness.defences.standings import Standings
from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.anchors import anchors_of, ordinary_inputs
from fedwitness.evidence.entries import Copy, Stage, Strength
from fedwitness.evidence.gains import release_gain
from fedwitness.evidence.origins import id_of
from fedwitness.evidence.recording import Recorder
from fedwitness.models.interface import Batch
from fedwitness.models.running import widened, widened_model
from fedwitness.server.tracking import Tracker
from fedwitness.settings.app import MetricsSettings
from fedwitness.tensors import State, digest, norm, parts_of, pick_device
from fedwitness.watermark.code.calibration import Calibration
from fedwitness.watermark.code.for_text import SPECIMENS, gain_for_text
from fedwitness.watermark.keys import CopyId
from fedwitness.watermark.marker import Marker
from fedwitness.watermark.metric import Metric
from fedwitness.watermark.triggers.common_mark import embed_common_mark
from fedwitness.watermark.triggers.paper_solver import PaperSolver

logger = logging.getLogger(__name__)


class Issuer:
    """Marks copies of a run's latest model, or of the model `number`, and records each before it leaves."""

    def __init__(
        self, run: Recorder, model: nn.Module, device: str = "auto", number: int | None = None
    ) -> None:
        self.run, self._number = run, number
        # Hugging Face's own `to` refuses any model that was loaded in 8 bits.
        self.model = widened_model(nn.Module.to(model, pick_device(device))).eval()
        self._settings = run.settings.watermark
        self.tracker = Tracker(MetricsSettings(), run)
        self.warned: set[tuple[str, str]] = set()  # topics that this process has logged
        self.standings = Standings(run)
        self.thawed: list[str] = []  # the frozen tensors that learnt in the last round
        self._reference: tuple[int, State] | None = None
        self._marker: tuple[int, Marker] | None = None
        if self._settings.enabled and self._settings.start_round > 1:
            logger.warning(
                "watermark.start_round is %d: the copies of earlier rounds carry no mark, and a leak of one "
                "cannot be traced.",
                self._settings.start_round,
            )

    @property
    def number(self) -> int:
        """The number of the model that is copied: the one that was given, or else the run's latest."""
        return self.run.latest.model if self._number is None else self._number

    @property
    def reference(self) -> State:
        """That model, unmarked."""
        number = self.number
        if self._reference is None or self._reference[0] != number:
            self._reference = self._marker = None  # frees the last round's before the next is read
            self._reference = number, self.run.weights(number)
        return self._reference[1]

    def issue(self, client: str, round: int, stage: Stage) -> State:
        """The client's copy of the model. It is in the ledger, on the disk, when this returns."""
        row = self.run.enrol(client).row
        marked = self.marks(round, stage)
        copy = reference = self.reference
        origin = None
        if marked:
            with _finite_activations():
                marker, origin = self._current_marker(), self.run.origin(self.number)
                gain = self._release_gain(marker) if stage == "release" else 1.0
                copy = marker.mark(CopyId(client, round, stage, origin), row, len(self.run.clients), gain)
        with ThreadPoolExecutor(1) as pool:  # each reads the whole copy, on one core
            hashed, mark_norm = pool.submit(digest, copy), _distance(copy, reference)
        if marked and not 0 < mark_norm < float("inf"):
            raise InputError(
                "This model cannot be marked: its weights are all zero, or training has diverged."
            )
        self.run.record(
            Copy(
                client=client,
                round=round,
                stage=stage,
                model=self.number,
                digest=hashed.result(),
                marked=marked,
                mark_norm=mark_norm,
                origin=origin,
            )
        )
        return copy

    def specimen(self) -> tuple[Copy, State]:
        """A copy like the first round's, and the entry that it would have. It must not leave the server.

        No client can have the empty name, so its code is nobody's.
        """
        with _finite_activations():
            marker, latest = self._current_marker(), self.run.latest
            entry = Copy(
                client="",
                round=latest.round + 1,
                stage="train",
                model=latest.model,
                digest="",
                marked=True,
                mark_norm=0,
                origin=self.run.origin(),
            )
            return entry, marker.mark(id_of(entry), 0, 1)

    def marks(self, round: int, stage: Stage) -> bool:
        """Whether the copies of that stage carry a mark."""
        return self._settings.enabled and (stage == "release" or round >= self._settings.start_round)

    def sensitivity(self, is_classifier: bool) -> float:
        """How far noise on the latest model's weights moves its outputs, as `Calibration` has it."""
        with _finite_activations():
            return self._current_marker().sensitivity(is_classifier)

    def thaw(self, names: list[str]) -> None:
        """From now on these frozen tensors get noise too, and so count in the sensitivity."""
        if names != self.thawed:
            self.thawed, self._marker = names, None

    def with_common_mark(self, state: State) -> State:
        """Embed the mark that all copies share."""
        return embed_common_mark(self.run.scheme, self.model, state, self.anchors[0])

    def _current_marker(self) -> Marker:
        number = self.number
        if self._marker is None or self._marker[0] != number:
            marker = self._new_marker(number)
            if number not in self.run.amplitudes:
                self.run.record(Strength(model=number, amplitudes=marker.amplitudes))
            self._marker = number, marker
        return self._marker[1]

    def _new_marker(self, number: int) -> Marker:
        settings, scheme = self._settings, self.run.scheme
        paper = (
            PaperSolver(settings.steps, settings.lr, settings.beta) if settings.solver == "paper" else None
        )
        return Marker(
            scheme,
            self.model,
            self.reference,
            self.anchors,
            budget=settings.budget,
            trained=[*self.run.start.trainable, *self.thawed],
            previous=self._model_before(number) if number and scheme.layout.feature_layer else None,
            code=settings.has_code,
            paper_solver=paper,
            against_distillation=None
            if self._ordinary is None
            else (self._ordinary, settings.distillation_strength),
        )

    def _release_gain(self, marker: Marker) -> float:
        """How many times stronger the code is in a released copy than in a training copy.

        A language model's is measured at its first release, unless the operator chose a budget.
        """
        run, number = self.run, self.number
        if gain := release_gain(run, number):
            return gain
        # No client can have the empty name, so these codes are nobody's.
        specimens = (marker.mark(CopyId("", at, "train"), 0, 1) for at in range(SPECIMENS))
        gain = gain_for_text(run.scheme, self._writer, self.reference, specimens)
        run.record(Strength(model=number, amplitudes=run.amplitudes[number], release_gain=gain))
        return gain

    def _writer(self) -> nn.Module:
        return self.model

    def _model_before(self, number: int) -> State | None:
        if self.run.is_pruned(number - 1):  # only an earlier round's release meets this
            return None
        try:
            return self.run.weights(number - 1)
        except EvidenceError as error:
            logger.warning("%s Without it, the triggers may cost these copies a little more accuracy.", error)
            return None

    @cached_property
    def _ordinary(self) -> Tensor | None:
        return ordinary_inputs(self.run) if self._settings.against_distillation else None

    @cached_property
    def anchors(self) -> Batch:
        return anchors_of(self.run, self.model)


class _WhiteIssuer(Issuer):
    """Marks without the model, such as an adapter's large base: a white code needs only its amplitudes."""

    def _new_marker(self, number: int) -> Marker:
        layout, recorded = self.run.marked_layout, self.run.amplitudes
        amplitudes = recorded[min(recorded, key=lambda each: abs(each - number))]
        metrics = {layer: Metric.plain(layout.carrier(layer, self.reference).float()) for layer in amplitudes}
        calibration = Calibration(metrics, amplitudes, 0.0, None)
        return Marker(self.run.scheme, self.model, self.reference, [], budget=0.0, calibration=calibration)

    def _writer(self) -> nn.Module:
        model = self.run.architecture.language_model(self.run.fixed_file(paths.MODEL_CONFIG))
        return widened_model(model.to(pick_device()))


def issuer_for(run: Recorder, model: nn.Module | None, number: int | None = None) -> Issuer:
    """An issuer for a stored run. Without `model`, it builds the run's own if marking needs one."""
    if model is not None:
        return Issuer(run, run.architecture.fitted(model), number=number)
    layout = run.layout
    if not layout or (
        all(map(layout.is_white, layout.changed)) and not layout.feature_layer and run.amplitudes
    ):
        return _WhiteIssuer(run, nn.Module(), number=number)
    return Issuer(run, run.architecture.build(), number=number)


@contextmanager
def _finite_activations() -> Iterator[None]:
    try:
        yield
    except torch.linalg.LinAlgError as error:
        raise InputError("This model cannot be marked: its activations are not finite.") from error


def _distance(copy: State, reference: State) -> float:
    return norm(
        widened(ours) - theirs
        for name in copy
        if copy[name] is not reference[name]
        for ours, theirs in zip(parts_of(copy[name]), parts_of(reference[name]), strict=True)
    )
