"""Reading text against one run's unmarked models.

The vector for the search is the gradient of the replies' log-likelihood with respect to the marked weights.
Nothing here is given a code, so for text that was made without a copy, the vector is independent of that
copy's code, whatever is fitted on the way.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.rnn import pad_sequence

from fedwitness.errors import InputError
from fedwitness.evidence.anchors import anchors_of
from fedwitness.evidence.gains import release_gain
from fedwitness.evidence.reading import Evidence
from fedwitness.models.evaluation import device_of, dtype_of, on_device_of
from fedwitness.models.outputs import main_scores
from fedwitness.models.pretrained import context_of
from fedwitness.models.running import borrowed, probing, widened, widened_model
from fedwitness.tensors import State
from fedwitness.verification.references import References
from fedwitness.verification.statistics.scoring import LayerReading, Reading
from fedwitness.verification.text.passages import LONGEST_PASSAGE, Passage, Repeats, reply_tokens
from fedwitness.verification.text.rounding import ROUNDINGS, Rounding
from fedwitness.verification.text.sampler import CLEARLY_BETTER, Picks, Sampler, binned
from fedwitness.verification.whitebox.nearness import rank_models
from fedwitness.watermark.code.calibration import calibrate
from fedwitness.watermark.metric import Metric

# Each step would gain so many nats on its own tokens, were they to count in full. Tuned on SmolLM2.
STEP_NATS, STEP_TOKENS = 30.0, 256
REMEMBERED_PICKS = 1024  # enough to tell the samplers apart
HEAD_START = 10.0  # in nats. A mark alone often makes the round before its own fit better by a few.
ROUNDING_BATCHES = (4, 16)  # after so many, the picks tell whether the server's model is the reference
LEAST_DIFFERENCE = 1e-4  # in squared log-probabilities: what rounding alone leaves


@dataclass(frozen=True)
class Fit:
    """A reference that text may be read against, and how well it explains the first replies."""

    weights: State
    sampler: Sampler
    log_likelihood: float


class TextReader:
    """Fits a stand-in for the server's model, in one pass over the text. Its change is the reading.

    A plain sum of gradients would grow without end along every steady difference from the server, such as its
    system prompt, until that drowned the mark. The stand-in soon learns those, and then they add no more.
    """

    def __init__(self, evidence: Evidence, references: References, model: nn.Module) -> None:
        self._evidence, self._references, self._layout = evidence, references, evidence.marked_layout
        self._model = model if _is_fast(model) else widened_model(borrowed(model))
        self.context = context_of(model) or evidence.interface.inputs[0].shape[-1]
        released = [copy.model for copy in evidence.copies.where(stage="release")]
        self._likeliest = references.whole_near(released[-1] if released else evidence.latest.model)[0]
        self.ranked: list[int] = []  # the run's models, the likeliest first
        self.rounding = ""  # how the reference is rounded, in words
        self._slopes: dict[str, Tensor] = {}  # of rounded weights, against a change before the rounding
        self._repeats, self._energies = Repeats(), list[float]()
        self._picks: Picks | None = None
        self._taken = 0
        self._early: list[Sequence[Passage]] = []  # the batches to read again, if a rounding is found

    def mean_likelihood(self, passages: Sequence[Passage]) -> float:
        """How well the likeliest model explains a token of the first replies, in nats."""
        fit = self._fit(self._state(self._likeliest), first := _first(passages))
        return fit.log_likelihood / reply_tokens(first)

    def read(self, passages: Sequence[Passage]) -> None:
        """Take the stand-in one step further for each batch of the passages."""
        if not self.ranked:
            self._choose_reference(_first(passages))
        for batch in _batches(passages):
            is_due = self._taken in ROUNDING_BATCHES and not self.rounding
            if is_due and self._picks and not self.fit.sampler.is_sharp(self._picks):
                self._try_roundings(batch)
            if self._taken < max(ROUNDING_BATCHES):
                self._early.append(batch)
            self._learn(batch)

    def reading(self) -> Reading:
        """For each carrier, the code that would make the stand-in of the reference."""
        return {
            layer: LayerReading(range(len(code)), code.flatten().to("cpu", copy=True))
            for layer, code in self._code.items()
        }

    def _learn(self, batch: Sequence[Passage]) -> None:
        changes = {layer: self._shaped(layer, code).requires_grad_() for layer, code in self._code.items()}
        weights = torch.tensor([each for passage in batch for each in self._repeats.weights(passage)])
        with probing(self._model), torch.enable_grad():
            stand_in = self.fit.weights | dict(map(self._changed, changes, changes.values()))
            logits, tokens = self._logits(stand_in, batch)
            surprise = self._surprise(logits.detach().float(), tokens, batch)
            surprise = surprise.mul_(weights[:, None].to(surprise)).to(logits)
            found = torch.autograd.grad(logits, list(changes.values()), surprise, materialize_grads=True)
        self._step(dict(zip(changes, found, strict=True)), float(weights.square().sum()))

    def _choose_reference(self, passages: Sequence[Passage]) -> None:
        """Find the round that explains these first replies best. The likeliest has a head start."""
        samplers: dict[int, Sampler] = {}

        def nearness(number: int) -> float | None:
            if not (weights := self._references.whole(number)):
                return None
            fit = self._fit(self._runnable(weights), passages)
            samplers[number] = fit.sampler
            return fit.log_likelihood + HEAD_START * (number == self._likeliest)

        self._references.note_missing()
        numbers = range(self._evidence.latest.model + 1)
        whole = rank_models(numbers, nearness)[0]
        self.ranked = whole + sorted(set(numbers) - set(whole), key=lambda number: abs(number - whole[0]))
        self._start(Fit(self._state(whole[0]), samplers[whole[0]], 0.0))

    def _try_roundings(self, batch: Sequence[Passage]) -> None:
        """Read all again from the first rounded reference that explains the text clearly better, if any.

        The batch only proposes one, cheaply: a single loop in it can favour any reference by many nats. The
        batches before it decide. Rounding may have misled the choice of the round, and only the right round
        is rounded alike.
        """
        before = [passage for each in self._early[-min(ROUNDING_BATCHES) :] for passage in each]
        to_beat = self._fit(self.fit.weights, batch).log_likelihood + CLEARLY_BETTER
        for number, tool in product(dict.fromkeys([self._likeliest, self.ranked[0]]), ROUNDINGS):
            whole = {**self._model.state_dict(), **self._state(number)}
            merges = (True, False) if self._layout.adapters else (True,)
            forms = [Rounding(self._layout, whole, tool, merged) for merged in merges]
            if not any(self._fit(each.weights(), batch).log_likelihood > to_beat for each in forms):
                continue
            gain = release_gain(self._evidence, number) or 1.0
            amplitudes = {layer: gain * each for layer, each in self._amplitudes(number).items()}
            # Only as the mean over codes does the merged form fit merged text better than the other does.
            means = ((each.description, *each.expected(amplitudes)) for each in forms)
            fits = ((self._fit(weights, before), how, slopes) for how, weights, slopes in means)
            fit, how, slopes = max(fits, key=lambda each: each[0].log_likelihood)
            if fit.log_likelihood > self._fit(self.fit.weights, before).log_likelihood + CLEARLY_BETTER:
                self.ranked.insert(0, self.ranked.pop(self.ranked.index(number)))
                self.rounding, self._slopes = how, slopes
                return self._start(fit)

    def _start(self, fit: Fit) -> None:
        """Begin a stand-in at that reference, and bring it up to the text that was read so far."""
        self.fit, self._picks, self._energies, self._repeats = fit, None, [], Repeats()
        self._shapes = self._code_shapes()
        self._code = {
            layer: torch.zeros_like(self._layout.carrier(layer, fit.weights).flatten(1), dtype=torch.float32)
            for layer in self._shapes
        }
        for batch in self._early:
            self._learn(batch)

    def _state(self, number: int) -> State:
        return self._runnable(self._references.whole_near(number)[1])

    def _amplitudes(self, near: int) -> dict[str, float]:
        """Those of the model nearest to that one that has marked copies."""
        recorded = {number: each for number, each in self._evidence.amplitudes.items() if each}
        return recorded[min(recorded, key=lambda number: abs(number - near))]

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
        amplitudes, metrics = self._amplitudes(nearest), dict[str, Metric]()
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

    def _changed(self, layer: str, rows: Tensor) -> tuple[str, Tensor]:
        """The name and the value of the reference's tensor that such a change to the carrier moves."""
        layout, weights = self._layout, self.fit.weights
        stored = weights[layout.coded(layer)]
        change = layout.as_stored(layer, rows.reshape(layout.as_coded(layer, stored).shape), stored.shape)
        if layer not in self._slopes:
            return layout.coded(layer), (stored + change).to(stored)
        if adapter := layout.adapters.get(layer):
            factors = weights | {adapter.up: (adapter.scale * change).to(stored)}
            change = layout.upright(layer, factors[adapter.b] @ factors[adapter.a].to(stored))
        weight = weights[name := layout.weight(layer)]
        return name, weight.addcmul(self._slopes[layer], change.to(weight))

    def _step(self, gradients: dict[str, Tensor], tokens: float) -> None:
        slopes = {layer: self._shaped(layer, each.to_dense()) for layer, each in gradients.items()}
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
    """About one step's worth of the passages. Long replies give many, and short ones mostly prompts."""
    starts = (passages[:count] for count in range(1, len(passages)))
    enough = (p for p in starts if reply_tokens(p) >= STEP_TOKENS or sum(map(len, p)) >= 2 * LONGEST_PASSAGE)
    return next(enough, passages)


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
