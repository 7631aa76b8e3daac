"""The run-off election of Rezaei et al. (2023), among models of which no client can touch more than one."""

import numpy as np


def run_off(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each input's class, and a number of models that may give any scores without changing it.

    `scores` is models by inputs by classes, with no NaN.

    The two classes that most models put first meet in a final, where each model votes for the one that it
    scores higher. Every tie goes to the lower class. docs/explanation/certificates.md has the proof.
    """
    models, count, classes = scores.shape
    inputs, labels = np.arange(count), np.arange(classes)
    if classes == 1:
        return np.zeros(count, np.int64), np.full(count, models // 2)
    votes = np.zeros((count, classes), np.int64)
    np.add.at(votes, (inputs, scores.argmax(2)), 1)
    ranking = np.argsort(-votes, axis=1, kind="stable")

    def first_round_gaps(leader: np.ndarray) -> np.ndarray:
        return votes[inputs, leader][:, None] - votes + (leader[:, None] < labels)

    def final_gaps(leader: np.ndarray) -> np.ndarray:
        wins_ties, backing = leader[:, None] < labels, np.zeros_like(votes)
        for ballot in scores:
            own = ballot[inputs, leader][:, None]
            backing += (own > ballot) | ((own == ballot) & wins_ties)
        return 2 * backing - models + wins_ties

    first, second = ranking[:, 0], ranking[:, 1]
    winners = np.where(final_gaps(first)[inputs, second] > 0, first, second)
    rivals = ranking[ranking != winners[:, None]].reshape(count, classes - 1)

    # To win the final, a rival must pass the other finalist in the first round, and the winner in the second.
    needed = _to_close(np.maximum(first_round_gaps(rivals[:, 0]), final_gaps(winners)))
    fewest = np.take_along_axis(needed, rivals, 1).min(1)
    if classes > 2:  # or two rivals pass the winner in the first round
        near, far = np.take_along_axis(first_round_gaps(winners), rivals[:, :2], 1).T
        fewest = np.minimum(fewest, np.maximum(_to_close(far), _to_close(near + far, each=3)))
    return winners, fewest - 1


def _to_close(gap: np.ndarray, each: int = 2) -> np.ndarray:
    """How many changed models it takes, if each narrows the gap by that much."""
    return -(-gap // each)
