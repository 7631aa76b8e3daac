"""Which rule the settings ask for."""

from flwr.serverapp.strategy import FedMedian, FedTrimmedAvg, MultiKrum

from fedwitness.defences.recorded_rules import bounds_of
from fedwitness.server.issuer import Issuer
from fedwitness.server.rules.base import Rule
from fedwitness.server.rules.flower import FlowerRule
from fedwitness.server.rules.mean import Mean
from fedwitness.server.rules.private import PrivateMean
from fedwitness.server.rules.rfa import Rfa
from fedwitness.server.rules.topagg import TopAgg


def rule_for(issuer: Issuer) -> Rule:
    """A fresh rule for one round."""
    settings = issuer.run.settings.aggregation
    if settings.rule == "topagg":
        return TopAgg(issuer.run, issuer.reference)
    if issuer.run.settings.privacy:
        return PrivateMean(issuer.run, issuer.reference)
    if settings.rule == "rfa":
        return Rfa()
    if settings.rule == "median":
        return FlowerRule(settings.rule, FedMedian())
    if settings.rule == "trimmed-mean":
        return FlowerRule(settings.rule, FedTrimmedAvg(beta=settings.trim))
    if settings.rule == "krum":
        krum = MultiKrum(num_malicious_nodes=settings.krum_malicious, num_nodes_to_select=settings.krum_keep)
        return FlowerRule(settings.rule, krum)
    # Clipping updates is no use if one reply can set the buffers.
    return Mean("clipped mean" if bounds_of(issuer.run).clips_updates else "mean")
