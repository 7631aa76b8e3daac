"""Asking a suspect, and reading what it says as class probabilities."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedwitness.errors import InputError
from fedwitness.watermark.code.calibration import centred

ROUNDING = 5e-4  # a probability below this may have been sent as 0

# Takes uint8 images, (N, channels, height, width), or given inputs of another kind as float32.
# Gives N class numbers, or N rows of class scores.
Predict = Callable[[npt.NDArray[Any]], Any]


class Questioner:
    """Asks a suspect about images in [0, 1]. Each gets a row of probabilities, one-hot for a label."""

    def __init__(self, predict: Predict, classes: int, batch_size: int) -> None:
        self._predict, self._classes, self._batch_size = predict, classes, batch_size
        self._gives_logits: bool | None = None
        self.asked = 0

    def __call__(self, images: Tensor, *, as_given: bool = False) -> Tensor:
        """Ask about the images. `as_given` is for a table's rows or signals, which eight bits cannot hold."""
        batches = (
            (images.clone() if as_given else images.mul(255).round().byte()).cpu().split(self._batch_size)
        )
        rows = torch.cat(
            [_rows(self._predict(batch.numpy()), len(batch), self._classes) for batch in batches]
        )
        self.asked += len(images)
        if self._gives_logits is None:  # decided once: on later, tied queries, logits can pass for shares
            self._gives_logits = not _are_shares(rows)
        if self._gives_logits:
            return rows.softmax(1)
        return torch.nn.functional.normalize(rows.clamp(0, 100), p=1, dim=1)


def _are_shares(rows: Tensor) -> bool:
    """Whether the rows are probabilities, perhaps rounded or cut to the top few, or percentages."""
    totals = rows.sum(1)
    return bool(rows.min() >= 0 and (totals.max() < 1.5 or (totals - 100).abs().max() < 5))


def _rows(answer: Any, count: int, classes: int) -> Tensor:
    try:
        values = (
            answer.detach().cpu().double() if isinstance(answer, Tensor) else np.array(answer, np.float64)
        )
        rows = torch.as_tensor(values).reshape(count, -1)
    except (ValueError, TypeError, OverflowError, RuntimeError):
        raise InputError(
            f"The suspect must answer {count} images with {count} class numbers or rows of scores. If it "
            "answers with class names, trace a Python function that turns them into the run's numbers."
        ) from None
    if rows.isnan().any() or rows.isposinf().any() or not rows.isfinite().any(1).all():
        raise InputError("The suspect's answers hold NaN or infinity, or are empty.")
    if rows.shape[1] == 1:
        return _from_single_numbers(rows[:, 0], classes)
    if rows.shape[1] != classes:
        raise InputError(f"The suspect scores {rows.shape[1]} classes, and the run's model {classes}.")
    return rows


def _from_single_numbers(numbers: Tensor, classes: int) -> Tensor:
    if numbers.min() >= 0 and numbers.max() <= classes - 1:
        if classes == 2:  # a label, or the probability of class 1
            return torch.stack([1 - numbers, numbers], dim=1)
        if torch.equal(numbers, numbers.round()):
            return one_hot(numbers.long(), classes).double()
    raise InputError(f"The suspect's labels must be whole numbers from 0 to {classes - 1}.")


def are_labels(answers: Tensor) -> bool:
    """Whether every answer is a bare label."""
    return bool((answers.amax(1) == 1).all())


def likeness(answers: Tensor, scores: Tensor) -> float:
    """How well a model's scores explain the answers, as a correlation that ignores class bias."""
    if are_labels(answers):
        pair = [answers, one_hot(scores.argmax(1), scores.shape[1]).double()]
    else:
        pair = [centred((each + ROUNDING).log()) for each in (answers, scores.double().softmax(1))]
    first, second = ((each - each.mean(0)).flatten() for each in pair)
    return float(torch.cosine_similarity(first, second, dim=0).nan_to_num(0))
