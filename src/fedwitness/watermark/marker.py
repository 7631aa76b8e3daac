"""Makes the copies of one unmarked model."""

from functools import cache, partial

import torch
from torch import Tensor, nn

from fedwitness.tensors import State
from fedwitness.watermark.code.calibration import calibrate
from fedwitness.watermark.keys import GAUSSIAN_LEVELS, CopyId, Stream
from fedwitness.watermark.layout import weight_name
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
        anchors: Tensor,
        *,
        budget: float,
        previous: State | None = None,
        code: bool = True,
        paper_solver: PaperSolver | None = None,
    ) -> None:
        """`previous` is the model of the round before. With it, triggers disturb real inputs less."""
        self._scheme, self._model, self._reference = scheme, model.eval(), reference
        self._paper_solver = paper_solver
        device = next(model.parameters()).device
        self._weights = {name: tensor.to(device) for name, tensor in reference.items()}
        self.amplitudes: dict[str, float] = {}
        if paper_solver and not code:
            return
        inputs = scheme.as_inputs(anchors, model)
        self._calibration = calibrate(scheme, model, self._weights, inputs, budget)
        if code:
            self.amplitudes = self._calibration.amplitudes
        # One for training copies and one for the others, each built when it is first needed.
        self._closed_form = cache(
            partial(
                ClosedFormSolver,
                scheme,
                model,
                self._weights,
                self._calibration,
                inputs,
                previous or reference,
            )
        )

    @torch.no_grad()
    def mark(self, copy: CopyId, index: int, clients: int) -> State:
        """The copy for the client with decoder row `index`, of `clients` so far."""
        scheme = self._scheme
        changed = {weight_name(layer): self._coded(copy, layer) for layer in self.amplitudes}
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
        return self._reference | {name: tensor.cpu().contiguous() for name, tensor in changed.items()}

    def _coded(self, copy: CopyId, layer: str) -> Tensor:
        weight = self._weights[weight_name(layer)]
        code = _values_like(weight, self._scheme.keys.code(copy, layer))
        softened = self._calibration.metrics[layer].soften(code).view(weight.shape)
        return torch.add(weight, softened, alpha=self.amplitudes[layer], out=softened)


def _values_like(weight: Tensor, code: Stream) -> Tensor:
    if weight.is_cpu:
        return code.gaussian(len(weight), weight[0].numel()).to(weight)
    # The same values, from a quarter of the bytes on the bus.
    octets = torch.tensor(code.octets(weight.numel()), device=weight.device)
    return weight.new_tensor(GAUSSIAN_LEVELS)[octets.int()].view(len(weight), -1)
