"""How a server picks a token from a model's logits, fitted to the text alone.

No code enters the fit, so it costs the error bound nothing.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

# A token is known by its gap below the likeliest one, in bins that are finest where greedy choices are made.
BINS, BINS_PER_ROOT = 192, 32
GAPS = ((torch.arange(BINS) + 0.5) / BINS_PER_ROOT).square()
# A cut-off moves by less than a token's own logit does, since its neighbours hold most of the tail.
CUT_SLOPE = 0.7
# Between these temperatures lies the greedy text of a rounded model, which may seem to have a sharp cut-off.
GREEDY, SAMPLED = 0.15, 0.45
CLEARLY_BETTER = 5.0  # in nats: seldom reached by chance

Cut = tuple[str, float]
CHOICES: dict[str, list[Any]] = {
    "temperature": [0.05, 0.08, 0.12, 0.17, 0.23, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5],
    "cut": [
        None,
        # Servers differ in whether the temperature comes before top-p or after it.
        *((rule, level) for rule in ("top-p", "top-p first") for level in (0.7, 0.8, 0.85, 0.9, 0.95)),
        *(("top-k", level) for level in (5, 10, 20, 40, 100)),
        *(("min-p", level) for level in (0.02, 0.05, 0.1, 0.2)),
    ],
    "blur": [0.1, 0.2, 0.35],
    "strays": [0.005, 0.02, 0.1],
}


@dataclass(frozen=True)
class Picks:
    """Some tokens of a text, each among its rivals."""

    counts: Tensor  # (tokens, bins): how many of the vocabulary have each gap
    chosen: Tensor  # (tokens, 1): the bin of the token in the text

    @classmethod
    def of(cls, bins: Tensor, tokens: Tensor) -> Self:
        """From the result of `binned`, and the tokens that were picked."""
        counts = torch.stack([row.bincount(minlength=BINS) for row in bins])
        return cls(counts.float().cpu(), bins.gather(1, tokens[:, None]).long().cpu())

    def after(self, earlier: Self | None, most: int) -> Self:
        """The last `most` of both."""
        both = [earlier, self] if earlier else [self]
        return type(self)(
            *(torch.cat(each)[-most:] for each in ([p.counts for p in both], [p.chosen for p in both]))
        )


def binned(logits: Tensor) -> Tensor:
    """The bin of each logit's gap below the highest of its row."""
    roots = (logits.amax(1, keepdim=True) - logits).sqrt_().mul_(BINS_PER_ROOT)
    return roots.nan_to_num_(BINS).clamp_(max=BINS - 1).int()


@dataclass(frozen=True)
class Sampler:
    """A temperature and a cut-off. Greedy text has the temperature at which the models' difference shows."""

    temperature: float = 0.8
    cut: Cut | None = None
    blur: float = 0.2  # of the cut-off, since the server's logits are not quite ours
    strays: float = 0.02  # the share of tokens that fit no such rule, as where the text splits otherwise

    def refitted(self, picks: Picks) -> "Sampler":
        """A sampler that explains the picks at least as well: the best choice for each field in turn."""
        best = self
        for name in (*CHOICES, "temperature"):
            rivals = (replace(best, **{name: value}) for value in CHOICES[name])
            best = max(rivals, key=lambda each: each.log_likelihood(picks))
        return best

    def log_likelihood(self, picks: Picks) -> float:
        """The logarithm of the chance of those picks."""
        regular, stray = self._chances(picks, self._weights(picks)[0])
        return float((regular + stray).log().sum())

    def is_sharp(self, picks: Picks) -> bool:
        """Whether the picks follow the logits so closely that the server's model can differ only a little."""
        sharp, *_, blurred = (replace(self, blur=each).log_likelihood(picks) for each in CHOICES["blur"])
        return self.temperature < GREEDY or (self.temperature > SAMPLED and sharp > blurred + CLEARLY_BETTER)

    def surprise(self, picks: Picks, bins: Tensor, tokens: Tensor) -> Tensor:
        """The gradient of the log-likelihood with respect to the logits. A stray token counts for nothing."""
        chances, slopes = self._weights(picks)
        regular, stray = self._chances(picks, chances)
        trust, own = regular / (regular + stray), slopes.gather(1, picks.chosen)
        # The cut-off follows all logits together, so each row adds up to zero.
        mean = (picks.counts * chances * slopes).sum(1, keepdim=True)
        rivals = (-trust * chances * (slopes + own - mean)).to(bins.device)
        return rivals.gather(1, bins).scatter_add_(1, tokens[:, None], (trust * own).to(bins.device))

    def _weights(self, picks: Picks) -> tuple[Tensor, Tensor]:
        """For one token in each bin: its chance, and how fast its log-weight rises with its logit."""
        inside = self._margins(picks.counts) / self.blur
        chances = _shares(picks.counts, logsigmoid(inside) - GAPS / self.temperature)
        return chances, 1 / self.temperature + CUT_SLOPE * (-inside).sigmoid() / self.blur

    def _chances(self, picks: Picks, chances: Tensor) -> tuple[Tensor, Tensor]:
        """Each pick's chance as a regular token, and as a stray one."""
        plain = _shares(picks.counts, -GAPS)
        return (1 - self.strays) * chances.gather(1, picks.chosen), self.strays * plain.gather(
            1, picks.chosen
        )

    def _margins(self, counts: Tensor) -> Tensor:
        """How far inside the cut-off each bin lies, as a logarithm."""
        rule, level = self.cut or ("", 0.0)
        if rule == "top-k":
            return math.log(level + 0.5) - counts.cumsum(1).log()
        if rule.startswith("top-p"):
            masses = counts * _shares(counts, -GAPS / (self.temperature if rule == "top-p" else 1))
            return (masses.flip(1).cumsum(1).flip(1).clamp(min=1e-30) / (1 - level)).log()
        return ((-math.log(level) if rule == "min-p" else math.inf) - GAPS).expand_as(counts)


def _shares(counts: Tensor, log_weights: Tensor) -> Tensor:
    """The chance of one token in each bin. The likeliest token is in the first, so no sum is zero."""
    weights = log_weights.clamp(min=-60).exp()  # smaller numbers are slow, and change nothing
    return weights / (counts * weights).sum(1, keepdim=True)
