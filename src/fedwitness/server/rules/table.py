"""Which rule the settings ask for."""

from fedwitness.server.issuer import Issuer
from fedwitness.server.rules.base import Rule
from fedwitness.server.rules.mean import Mean


def rule_for(issuer: Issuer) -> Rule:
    """A fresh rule for one round."""
    return Mean()
