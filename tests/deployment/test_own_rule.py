"""A deployed server aggregates by the operator's own rule, which no site gets."""

from deployment.federations import Sandbox, coordinate

from fedwitness.evidence.reading import Evidence

RULE = """
def smallest(round):
    round.state["rounds"] = [*round.state.get("rounds", []), round.number]
    assert round.state["rounds"] == list(range(1, round.number + 1))
    return round.updates[round.updates.norm(dim=1).argmin()]
"""


def test_only_the_server_has_the_rule_and_the_sites_copies_trace(tmp_path):
    (tmp_path / "operators_rule.py").write_text(RULE)
    own = {"rule": "operators_rule:smallest", "folder": str(tmp_path), "resembles": "krum"}
    box = Sandbox(tmp_path, ["a", "b"], aggregation=own)
    coordinate(box, list(map(box.participant, "ab")))
    box.check("a", "b")
    assert Evidence.open(box.run).latest.rule == "operators_rule:smallest"
    holders = [path for path in tmp_path.rglob("*.py") if b"def smallest" in path.read_bytes()]
    assert set(holders) == {tmp_path / "operators_rule.py", box.run / "code/aggregation/operators_rule.py"}
