"""Makes the copies of one unmarked model."""

from functools import cache, partial

import torch
from torch import Tensor, nn

from fedwitness.models.evaluation import device_of
from fedwitness.models.interface import Batch
from fedwitness.models.running import widened
from fedwitness.tensors import State
from fedwitness.watermark.code.calibration import Calibration, calibrate
from fedwitness.watermark.keys import GAUSSIAN_LEVELS, CopyId, Stream
from fedwitness.watermark.scheme import Scheme
from fedwitness.watermark.triggers.closed_form import ClosedFormSolver
from fedwitness.watermark.triggers.paper_solver import PaperSolver


class Marker:
    """A copy gets a fresh code in every carrier, and its client's lasting triggers in the feature layer."""

    @torch.no_grad()
    def __init__(
        self,
        scheme: Scheme,
        model: nn.Module,
        reference: State,
        anchors: Batch,
        *,
        budget: float,
        previous: State | None = None,
        code: bool = True,
        paper_solver: PaperSolver | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        """`previous` is the model of the round before. With it, triggers disturb real inputs less."""
        self._scheme, self._model, self._reference = scheme, model.eval(), reference
        self._paper_solver = paper_solver
        self._weights = {name: widened(tensor.to(device_of(model))) for name, tensor in reference.items()}
        self.amplitudes: dict[str, float] = {}
        if paper_solver and not code:
            return
        self._calibration = calibration or calibrate(scheme, model, self._weights, anchors, budget)
        if code:
            self.amplitudes = self._calibration.amplitudes
        # One for training copies and one for the others, each built when it is first needed.
        shared = scheme, model, self._weights, self._calibration, anchors, previous or reference
        self._closed_form = cache(partial(ClosedFormSolver, *shared))

    @torch.no_grad()
    def mark(self, copy: CopyId, index: int, clients: int) -> State:
        """The copy for the client with decoder row `index`, of `clients` so far."""
        scheme = self._scheme
        changed = {scheme.layout.coded(layer): self._coded(copy, layer) for layer in self.amplitudes}
        if scheme.layout.feature_layer is not None:
            weights, rows = self._weights | changed, scheme.decoder(clients)
            if self._paper_solver:
                triggers = scheme.as_inputs(scheme.triggers(copy.client), self._model)
                changed |= self._paper_solver.solve(
                    self._model, scheme.layout, weights, triggers, rows, index
                )
            else:
                solver = self._closed_form(for_training=copy.stage == "train")
                changed |= solver.solve(weights, copy.client, rows[index])
        changed = scheme.interface.with_aliases(changed)
        marked = {
            name: changed[name].to(plain).contiguous() if name in changed else plain
            for name, plain in self._reference.items()
        }
        return scheme.interface.as_held(marked)

    def _coded(self, copy: CopyId, layer: str) -> Tensor:
        layout = self._scheme.layout
        weight = layout.carrier(layer, self._weights)
        code = _values_like(weight, self._scheme.keys.code(copy, layer))
        if layer in layout.tables:  # the row for padding is zero, and training would never bring it back
            code *= weight.any(1, keepdim=True)
        softened = self._calibration.metrics[layer].soften(code).view(weight.shape)
        return layout.as_coded(layer, torch.add(weight, softened, alpha=self.amplitudes[layer], out=softened))


def _values_like(weight: Tensor, code: Stream) -> Tensor:
    if weight.is_cpu:
        return code.gaussian(len(weight), weight[0].numel()).to(weight)
    # The same values, from a quarter of the bytes on the bus.
    octets = torch.tensor(code.octets(weight.numel()), device=weight.device)
    return weight.new_tensor(GAUSSIAN_LEVELS)[octets.int()].view(len(weight), -1)
