"""How much stronger a language model's released copies are marked, so that their text shows the code."""

import logging
import math
from typing import Any

import torch
from torch.func import functional_call

from fedwitness.models.evaluation import device_of, on_device_of
from fedwitness.models.outputs import main_scores
from fedwitness.models.pretrained import context_of
from fedwitness.models.running import probing, widened
from fedwitness.tensors import State
from fedwitness.watermark.scheme import Scheme

# Nats a token: about the share of perplexity that it costs. n tokens then score about sqrt(2 n nats).
DIVERGENCE = 0.008
MOST_GAIN = 8.0  # beyond it, the model is too flat or untrained for the measurement to mean anything
TEXTS, LENGTH = 8, 48  # enough to measure a divergence to within a tenth

logger = logging.getLogger(__name__)


@torch.no_grad()
def gain_for_text(scheme: Scheme, model: Any, unmarked: State, copy: State) -> float:
    """The multiple of the copy's code that moves next-token probabilities by `DIVERGENCE`, and at least 1.

    It is measured on text that the model writes, since the anchors are mostly random tokens.
    """
    stream, length = scheme.keys.stream("text"), min(LENGTH, context_of(model) or LENGTH) - 1
    starts = torch.tensor(stream.below(len(model.get_input_embeddings().weight), TEXTS))[:, None]
    lengths = {"min_new_tokens": length, "max_new_tokens": length, "pad_token_id": 0}
    with probing(model):
        torch.default_generator.manual_seed(stream.below(1 << 32, 1)[0])
        try:
            starts = starts.to(device_of(model))
            texts = model.generate(
                input_ids=starts, attention_mask=torch.ones_like(starts), do_sample=True, **lengths
            )
        except Exception as error:  # generation is the library's code, and no run depends on it
            logger.warning("Releases get no stronger mark for text, as the model writes none: %.200s", error)
            return 1.0
        states = (scheme.interface.with_aliases(on_device_of(model, each)) for each in (unmarked, copy))
        outputs = (
            functional_call(model, {n: widened(t) for n, t in state.items()}, (texts,), tie_weights=False)
            for state in states
        )
        plain, marked = (main_scores(each).float().log_softmax(-1) for each in outputs)
    divergence = float((plain.exp() * (plain - marked)).nan_to_num(0, 0, 0).sum(-1).mean())
    return round(min(MOST_GAIN, max(1.0, math.sqrt(DIVERGENCE / max(divergence, 1e-12)))), 2)
