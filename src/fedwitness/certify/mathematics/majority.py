"""A vote among models, of which no client can touch more than one."""

import numpy as np


def majority(labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Give each input's class, and how many models may answer anything. `labels` is models by inputs.

    A tie goes to the lower class.
    """
    inputs = np.arange(labels.shape[1])
    votes = np.zeros((len(inputs), classes), np.int64)
    np.add.at(votes, (inputs, labels), 1)
    winners = votes.argmax(1)
    leads = votes[inputs, winners][:, None] - votes - (np.arange(classes) < winners[:, None])
    leads[inputs, winners] = len(labels)
    return winners, leads.min(1) // 2
