"""Which rule the settings ask for."""

from fedwitness.data import Dataset
from fedwitness.defences.recorded_rules import bounds_of
from fedwitness.server.issuer import Issuer
from fedwitness.server.rules.base import Rule
from fedwitness.server.rules.holding import Holding
from fedwitness.server.rules.mean import Mean
from fedwitness.server.rules.own import OwnRule
from fedwitness.server.rules.private import PrivateMean
from fedwitness.server.rules.robust import built_in
from fedwitness.server.rules.topagg import TopAgg


def rule_for(issuer: Issuer, test_data: Dataset | None = None) -> Rule:
    """A fresh rule for one round. A user's own may read the server's `test_data`."""
    settings = issuer.run.settings.aggregation
    if settings.rule == "topagg":
        return TopAgg(issuer.run, issuer.reference)
    if issuer.run.settings.privacy:
        return PrivateMean(issuer.run, issuer.reference)
    if own := settings.own_rule:
        return OwnRule(own, issuer, test_data)
    if settings.rule != "fedavg":
        return Holding(settings.rule, built_in(settings.rule, settings))
    # Clipping updates is no use if one reply can set the buffers.
    return Mean("clipped mean" if bounds_of(issuer.run).clips_updates else "mean")
