import numpy as np
import pytest
import torch

from fedwitness.errors import InputError
from fedwitness.verification.blackbox.answers import Questioner, are_labels

LOGITS = torch.tensor([[2.0, -1, 0], [0, 0.5, 3]])
SHARES = LOGITS.softmax(1)


def read(answer, classes=3):
    return Questioner(lambda _: answer, classes, 8)(torch.zeros(2, 1, 4, 4)).float()


@pytest.mark.parametrize(
    "answer",
    [LOGITS, LOGITS + 7, SHARES.log(), SHARES.numpy().round(3), (100 * SHARES).tolist(), SHARES[:, :, None]],
)
def test_every_form_of_scores_reads_the_same(answer):
    torch.testing.assert_close(read(answer), SHARES, atol=1e-3, rtol=0)
    assert not are_labels(read(answer))


@pytest.mark.parametrize("answer", [[0, 2], ["0", "2"], np.array([[0.0], [2.0]]), np.eye(3)[[0, 2]]])
def test_every_form_of_labels_reads_the_same(answer):
    assert read(answer).tolist() == [[1, 0, 0], [0, 0, 1]]
    assert are_labels(read(answer))


def test_one_probability_for_two_classes():
    assert read([0.25, 1], classes=2).tolist() == [[0.75, 0.25], [0, 1]]


def test_tied_logits_are_not_mistaken_for_probabilities():
    tied = torch.tensor([[0.2, 0.3, 0.5]] * 2)
    answers = iter([LOGITS, tied])
    ask, images = Questioner(lambda _: next(answers), 3, 8), torch.zeros(2, 1, 4, 4)
    ask(images)
    torch.testing.assert_close(ask(images).float(), tied.softmax(1))


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (["shirt", "bag"], "class names"),
        (None, "must answer 2 images"),
        ([0, 1, 2], "must answer 2 images"),
        ([0, 3], "from 0 to 2"),
        ([0.5, 1], "whole numbers"),
        (np.ones((2, 5)), "scores 5 classes"),
        (LOGITS / 0, "NaN or infinity"),
        ([], "empty"),
    ],
)
def test_unusable_answers(answer, cause):
    with pytest.raises(InputError, match=cause):
        read(answer)
