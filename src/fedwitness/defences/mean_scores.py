"""The clients' evaluations as one figure for each metric, in which no claim of size can own the mean."""

from collections import defaultdict
from collections.abc import Mapping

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


def curves_of(run: RunRecord, evaluations: Mapping[int, Evaluation]) -> dict[str, dict[int, float]]:
    """Give each of the run's metrics by round, under the name SOURCE/NAME.

    The sources are an app's own, and `sites` for the clients' mean. `central` has the ledger's accuracy too.
    """
    finished = {each.round: each.accuracy for each in run.checkpoints if each.finishes_round}
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for number, accuracy in finished.items():
        reported = evaluations.get(number) or Evaluation(round=number, clients={})
        sources: dict[str, Scores] = {str(source): scores for source, scores in reported.app.items()}
        sources["sites"] = mean_scores(run, reported) if reported.clients else {}
        if accuracy is not None:
            sources["central"] = sources.get("central", {}) | {"accuracy": accuracy}
        for source, scores in sources.items():
            for name, value in scores.items():
                curves[f"{source}/{name}"][number] = value
    return dict(sorted(curves.items(), key=lambda curve: curve[0].partition("/")[0]))
