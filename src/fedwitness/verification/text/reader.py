"""Reading text against one run's unmarked models.

The vector for the search is the gradient of the replies' log-likelihood with respect to the marked weights.
Nothing here is given a code, so for text that was made without a copy, the vector is independent of that
copy's code, whatever is fitted on the way.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.rnn import pad_sequence

from fedwitness.errors import InputError
from fedwitness.evidence.anchors import anchors_of
from fedwitness.evidence.reading import Evidence
from fedwitness.models.evaluation import device_of, dtype_of, on_device_of
from fedwitness.models.outputs import main_scores
from fedwitness.models.pretrained import context_of
from fedwitness.models.running import borrowed, probing, widened, widened_model
from fedwitness.tensors import State
from fedwitness.verification.references import References
from fedwitness.verification.statistics.scoring import LayerReading, Reading
from fedwitness.verification.text.passages import LONGEST_PASSAGE, Passage, Repeats, reply_tokens
from fedwitness.verification.text.rounding import ROUNDINGS, rounded_forms
from fedwitness.verification.text.sampler import CLEARLY_BETTER, Picks, Sampler, binned
from fedwitness.verification.whitebox.nearness import rank_models
from fedwitness.watermark.code.calibration import calibrate
from fedwitness.watermark.metric import Metric

# Each step would gain so many nats on its own tokens, were they to count in full. Tuned on SmolLM2.
STEP_NATS, STEP_TOKENS = 30.0, 256
REMEMBERED_PICKS = 1024  # enough to tell the samplers apart
ROUNDING_BATCH = 4  # after so many, the picks tell whether the server's model is nearly the reference
LEAST_DIFFERENCE = 1e-4  # in squared log-probabilities: what rounding alone leaves


@dataclass(frozen=True)
class Fit:
    """A reference that text may be read against, and how well it explains the first replies."""

    weights: State
    sampler: Sampler
    log_likelihood: float
    rounding: str = ""


class TextReader:
    """Fits a stand-in for the server's model, in one pass over the text. Its change is the reading.

    A plain sum of gradients would grow without end along every steady difference from the server, such as its
    system prompt, until that drowned the mark. The stand-in soon learns those, and then they add no more.
    """

    def __init__(self, evidence: Evidence, references: References, model: nn.Module) -> None:
        self._evidence, self._references, self._layout = evidence, references, evidence.marked_layout
        self._model = model if _is_fast(model) else widened_model(borrowed(model))
        self.context = context_of(model) or evidence.interface.inputs[0].shape[-1]
        self.ranked: list[int] = []  # the run's models, the likeliest first
        self._repeats, self._energies = Repeats(), list[float]()
        self._picks: Picks | None = None
        self._taken = 0

    def mean_likelihood(self, passages: Sequence[Passage]) -> float:
        """How well the latest model explains a token of the first replies, in nats."""
        latest = self._references.whole_near(self._evidence.latest.model)[1]
        return self._fit(self._runnable(latest), _first(passages)).log_likelihood / reply_tokens(
            _first(passages)
        )

    def read(self, passages: Sequence[Passage]) -> None:
        """Take the stand-in one step further for each batch of the passages."""
        if not self.ranked:
            self._choose_reference(_first(passages))
        for batch in _batches(passages):
            if self._taken == ROUNDING_BATCH and self._picks and not self.fit.sampler.is_sharp(self._picks):
                self._try_roundings(batch)
            leaves = {
                self._layout.coded(layer): self._stand_in(layer).requires_grad_() for layer in self._code
            }
            with probing(self._model), torch.enable_grad():
                logits, tokens = self._logits(self.fit.weights | leaves, batch)
                weights = torch.tensor([each for passage in batch for each in self._repeats.weights(passage)])
                surprise = self._surprise(logits.detach().float(), tokens, batch).mul_(
                    weights[:, None].to(logits.device)
                )
                gradients = torch.autograd.grad(
                    logits, list(leaves.values()), surprise.to(logits), allow_unused=True
                )
            found = {name: g.to_dense() for name, g in zip(leaves, gradients, strict=True) if g is not None}
            self._step(found, float(weights.square().sum()))

    def reading(self) -> Reading:
        """For each carrier, the code that would make the stand-in of the reference."""
        return {
            layer: LayerReading(range(len(code)), code.flatten().to("cpu", copy=True))
            for layer, code in self._code.items()
        }

    def _choose_reference(self, passages: Sequence[Passage]) -> None:
        """Find the round and the rounding that explain these first replies best."""
        best: list[Fit] = []

        def nearness(number: int) -> float | None:
            if not (weights := self._references.whole(number)):
                return None
            fit = self._fit(self._runnable(weights), passages)
            best[:] = [max([*best, fit], key=lambda each: each.log_likelihood)]
            return fit.log_likelihood

        self._references.note_missing()
        self._references.whole_near(self._evidence.latest.model)  # refuses a run that has none
        numbers = range(self._evidence.latest.model + 1)
        whole = rank_models(numbers, nearness)[0]
        self.ranked = whole + sorted(set(numbers) - set(whole), key=lambda number: abs(number - whole[0]))
        (self.fit,) = best
        self._shapes = self._code_shapes()
        self._code = {
            layer: torch.zeros_like(
                self._layout.carrier(layer, self.fit.weights).flatten(1), dtype=torch.float32
            )
            for layer in self._shapes
        }

    def _try_roundings(self, batch: Sequence[Passage]) -> None:
        """Go on with the first rounding of the reference that explains the batch clearly better, if any."""
        plain = self._fit(self.fit.weights, batch)
        whole = {**self._model.state_dict(), **plain.weights}
        for rounding in ROUNDINGS:
            forms = rounded_forms(self._layout, whole, rounding)
            fits = (
                replace(self._fit(plain.weights | changed, batch), rounding=how) for how, changed in forms
            )
            best = max(fits, key=lambda each: each.log_likelihood)
            if best.log_likelihood > plain.log_likelihood + CLEARLY_BETTER:
                self.fit, self._picks, self._energies = best, None, []
                return

    @torch.no_grad()
    def _fit(self, weights: State, passages: Sequence[Passage]) -> Fit:
        picks = None
        with probing(self._model):
            for logits, tokens in (self._logits(weights, batch) for batch in _batches(passages)):
                picks = Picks.of(binned(logits.float()), tokens).after(picks, REMEMBERED_PICKS)
        assert picks
        sampler = Sampler().refitted(picks).refitted(picks)
        return Fit(weights, sampler, sampler.log_likelihood(picks))

    def _code_shapes(self) -> dict[str, tuple[float, Metric | None]]:
        """For each carrier, the amplitude and the softening that turn a code into a change of weights."""
        evidence, layout, nearest = self._evidence, self._layout, self.ranked[0]
        coded = [number for number, amplitudes in evidence.amplitudes.items() if amplitudes]
        amplitudes = evidence.amplitudes[min(coded, key=lambda number: abs(number - nearest))]
        metrics: dict[str, Metric] = {}
        if not all(map(layout.is_white, layout.carriers)):
            model = widened_model(borrowed(self._model))
            weights = {
                n: widened(t) for n, t in on_device_of(model, self._references.whole_near(nearest)[1]).items()
            }
            budget = evidence.settings.watermark.budget
            metrics = calibrate(evidence.scheme, model, weights, anchors_of(evidence, model), budget).metrics
        return {layer: (amplitudes[layer], metrics.get(layer)) for layer in layout.carriers}

    def _shaped(self, layer: str, rows: Tensor) -> Tensor:
        """What a code adds to the layer. It is its own transpose, so it also takes a gradient back."""
        amplitude, metric = self._shapes[layer]
        return amplitude * (metric.soften(rows) if metric else rows)

    def _stand_in(self, layer: str) -> Tensor:
        stored = self.fit.weights[self._layout.coded(layer)]
        change = self._shaped(layer, self._code[layer]).reshape(self._layout.as_coded(layer, stored).shape)
        return (stored + self._layout.as_stored(layer, change, stored.shape)).to(stored)

    def _step(self, gradients: State, tokens: float) -> None:
        slopes = {
            layer: self._shaped(layer, self._layout.carrier(layer, gradients).flatten(1).float())
            for layer in self._code
            if self._layout.coded(layer) in gradients  # an expert that no token reached has none
        }
        energy = sum(float(slope.square().sum()) for slope in slopes.values())
        if not 0 < energy < float("inf"):
            return
        # All tokens count alike, unless a batch is so steep or so long that its step could overshoot.
        self._energies = [*self._energies[-7:], energy * STEP_TOKENS / tokens]
        usual = sum(self._energies) / len(self._energies)
        for layer, slope in slopes.items():
            self._code[layer].add_(slope, alpha=STEP_NATS / max(usual, energy / 2))

    def _surprise(self, logits: Tensor, tokens: Tensor, batch: Sequence[Passage]) -> Tensor:
        """The gradient at the logits: from log-probabilities where they are given, else from the picks."""
        bins = binned(logits)
        picks = Picks.of(bins, tokens)
        self._picks = picks.after(self._picks, REMEMBERED_PICKS)
        self._taken += 1
        if self._taken % 2 == 0:
            self.fit = replace(self.fit, sampler=self.fit.sampler.refitted(self._picks))
        surprise = self.fit.sampler.surprise(picks, bins, tokens)
        given = {
            at: top for at, top in enumerate(t for passage in batch for t in passage.rivals) if len(top) > 1
        }
        if given:
            surprise[list(given)] = _differences(logits[list(given)], list(given.values()))
        return surprise

    def _logits(self, weights: State, batch: Sequence[Passage]) -> tuple[Tensor, Tensor]:
        """The logits before each token of the replies, and those tokens. Padding at the end needs no mask."""
        rows = pad_sequence([torch.tensor(each.context + each.reply) for each in batch], batch_first=True)
        places = [(row, at) for row, each in enumerate(batch) for at in range(len(each.context), len(each))]
        row, at = torch.tensor(places, device=device_of(self._model)).T
        rows, weights = rows.to(row.device), self._evidence.interface.with_aliases(weights)
        logits = main_scores(functional_call(self._model, weights, (rows[:, :-1],), tie_weights=False))
        if logits.shape[:2] != rows[:, :-1].shape or logits.shape[-1] <= int(rows.max()):
            raise InputError("Tracing text is for language models, which give logits for every next token.")
        return logits[row, at - 1], rows[row, at]

    def _runnable(self, weights: State) -> State:
        """The weights on the model's device, and all in its base's precision, which is faster."""
        dtype = dtype_of(self._model)
        return {
            n: t.to(dtype) if t.is_floating_point() else t
            for n, t in on_device_of(self._model, weights).items()
        }


def _is_fast(model: nn.Module) -> bool:
    """Whether the model may keep its precision. Older processors take far longer in bfloat16."""
    has_kernels = device_of(model).type != "cpu" or torch.backends.cpu.get_cpu_capability() == "AVX512"
    return dtype_of(model) == torch.bfloat16 and has_kernels


def _first(passages: Sequence[Passage]) -> Sequence[Passage]:
    """About one step's worth of the passages, of which a long reply gives many."""
    starts = (passages[:count] for count in range(1, len(passages)))
    return next((each for each in starts if reply_tokens(each) >= STEP_TOKENS), passages)


def _batches(passages: Sequence[Passage]) -> Iterator[list[Passage]]:
    """The passages in order, with no more tokens in a padded batch than the longest may have alone."""
    batch: list[Passage] = []
    for passage in passages:
        if batch and (len(batch) + 1) * max(map(len, [*batch, passage])) > LONGEST_PASSAGE:
            yield batch
            batch = []
        batch.append(passage)
    yield batch


def _differences(logits: Tensor, given: Sequence[dict[int, float]]) -> Tensor:
    """The gradient of a least-squares fit of the logits to log-probabilities, at any temperature."""
    tokens = pad_sequence([torch.tensor(list(top)) for top in given], batch_first=True).to(logits.device)
    theirs = pad_sequence([torch.tensor(list(top.values())) for top in given], True, -torch.inf).to(logits)
    shares = (theirs / 4).softmax(1)  # nearly even: the unlikelier tokens tell as much, and something else
    ours, theirs = (
        each - (shares * each).sum(1, keepdim=True)
        for each in (logits.gather(1, tokens), theirs.nan_to_num(0, 0, 0))
    )
    slope = (shares * ours * theirs).sum() / (shares * ours.square()).sum().clamp(min=1e-20)
    left = theirs - slope * ours
    sizes = (shares * left.square()).sum(1, keepdim=True)
    scale = sizes + sizes.median().clamp(min=LEAST_DIFFERENCE)  # a wild row counts for less
    return torch.zeros_like(logits).scatter_add_(1, tokens, 2 * slope * shares * left / scale)
