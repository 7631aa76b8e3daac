"""The clients' evaluations as one figure for each metric, in which no claim of size can own the mean."""

from fedwitness.defences.recorded_rules import metric_weights
from fedwitness.evidence.evaluations import EXAMPLES, Evaluation, Scores
from fedwitness.evidence.run_record import RunRecord


def mean_scores(run: RunRecord, evaluation: Evaluation) -> Scores:
    """Average each metric over the clients that report it, with their claims cut as for weights."""
    claims = {name: max(1, int(scores.get(EXAMPLES, 1))) for name, scores in evaluation.clients.items()}
    weights, means = metric_weights(run, claims), {}
    for metric in evaluation.metrics:
        given = {name: scores[metric] for name, scores in evaluation.clients.items() if metric in scores}
        total = sum(weights[name] for name in given)
        means[metric] = sum(value * (weights[name] / total) for name, value in given.items())
    return means
