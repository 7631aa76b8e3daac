"""How much stronger a language model's released copies are marked, so that their text shows the code."""

import logging
import math
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedwitness.models.evaluation import device_of, on_device_of
from fedwitness.models.outputs import main_scores
from fedwitness.models.pretrained import context_of
from fedwitness.models.products import quick_linears
from fedwitness.models.running import probing, widened
from fedwitness.tensors import State
from fedwitness.watermark.scheme import Scheme

# Nats a token: about the share of perplexity that it costs. n tokens then score about sqrt(2 n nats).
DIVERGENCE = 0.008
MOST_GAIN = 10.0  # beyond it, the model is too flat or untrained for the measurement to mean anything
SPECIMENS, TEXTS, LENGTH = 2, 6, 48  # so many texts for each, of so many tokens, measure it to about a tenth

logger = logging.getLogger(__name__)


@torch.no_grad()
def gain_for_text(
    scheme: Scheme, build: Callable[[], Any], unmarked: State, copies: Iterable[State]
) -> float:
    """The multiple of the copies' codes that moves next-token probabilities by `DIVERGENCE`, and at least 1.

    It is measured on text that the model writes, since the anchors are mostly random tokens. A code's effect
    on real text varies severalfold with the family of model, and from round to round.
    """
    try:
        with probing(model := build()), quick_linears(model):
            texts = _written(scheme, model, unmarked).split(TEXTS)
            divergences = [
                _divergence(*(_log_chances(scheme, model, state, own) for state in (unmarked, copy)))
                for copy, own in zip(copies, texts, strict=True)
            ]
    except Exception as error:  # the library's code, on any architecture. The release need not fail with it.
        logger.warning(
            "The model could not write text here, so this release keeps the faint mark of a training copy, "
            "which text hardly shows: %.300s",
            error,
        )
        return 1.0
    return round(min(MOST_GAIN, max(1.0, math.sqrt(DIVERGENCE / max(fmean(divergences), 1e-12)))), 2)


def _written(scheme: Scheme, model: Any, state: State) -> Tensor:
    """Samples from the whole distribution of the model with these weights, after a random first token."""
    stream, length = scheme.keys.stream("text"), min(LENGTH, context_of(model) or LENGTH) - 1
    tokens = stream.below(len(model.get_input_embeddings().weight), SPECIMENS * TEXTS)
    starts = torch.tensor(tokens, device=device_of(model))[:, None]
    torch.default_generator.manual_seed(stream.below(1 << 32, 1)[0])
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "pad_token_id": 0}
    lengths = {"min_new_tokens": length, "max_new_tokens": length}
    options = {"input_ids": starts, "attention_mask": torch.ones_like(starts), **sampling, **lengths}
    weights = {f"model.{name}": each for name, each in _weights(scheme, model, state).items()}
    return functional_call(_Writer(model), weights, (), options, tie_weights=False)


class _Writer(nn.Module):
    """Generates when it is called, since `functional_call` lends weights to nothing but a call."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, **options: Any) -> Any:
        return self.model.generate(**options)


def _weights(scheme: Scheme, model: Any, state: State) -> State:
    return scheme.interface.with_aliases({n: widened(t) for n, t in on_device_of(model, state).items()})


def _log_chances(scheme: Scheme, model: Any, state: State, texts: Tensor) -> Tensor:
    weights = _weights(scheme, model, state)
    return main_scores(functional_call(model, weights, (texts,), tie_weights=False)).float().log_softmax(-1)


def _divergence(plain: Tensor, marked: Tensor) -> float:
    return float((plain.exp() * (plain - marked)).nan_to_num(0, 0, 0).sum(-1).mean())
