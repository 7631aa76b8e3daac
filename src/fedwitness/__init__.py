"""Accountable federated learning on Flower.

The names in `__all__` are the whole public interface. They load on first use, so that importing the
package costs neither torch nor Flower.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedwitness.errors import EvidenceError, FedwitnessError, InputError

if TYPE_CHECKING:
    from fedwitness.certify.certification import certify_run
    from fedwitness.certify.prediction import predict
    from fedwitness.certify.request import Sampling, Threat
    from fedwitness.data.columns import read_table
    from fedwitness.models.layers import register_layer
    from fedwitness.secure.mod import SecureMod
    from fedwitness.server.release import release
    from fedwitness.server.rule_round import RuleRound
    from fedwitness.settings import load_settings
    from fedwitness.simulation.attack_round import AttackRound
    from fedwitness.simulation.backends import run_apps
    from fedwitness.simulation.simulate import simulate
    from fedwitness.verification.blackbox.endpoint import Endpoint
    from fedwitness.verification.blackbox.trace import trace_endpoint
    from fedwitness.verification.bundles.checking import check_verdict
    from fedwitness.verification.text.server import TextEndpoint
    from fedwitness.verification.text.trace import trace_text
    from fedwitness.verification.trace import Verifier, trace
    from fedwitness.verification.verdict import Verdict
    from fedwitness.wrappers.classic import ClassicWitnessStrategy
    from fedwitness.wrappers.strategy import WitnessStrategy

_HOMES = {
    "AttackRound": "simulation.attack_round",
    "ClassicWitnessStrategy": "wrappers.classic",
    "Endpoint": "verification.blackbox.endpoint",
    "RuleRound": "server.rule_round",
    "Sampling": "certify.request",
    "SecureMod": "secure.mod",
    "TextEndpoint": "verification.text.server",
    "Threat": "certify.request",
    "Verdict": "verification.verdict",
    "Verifier": "verification.trace",
    "WitnessStrategy": "wrappers.strategy",
    "check_verdict": "verification.bundles.checking",
    "certify_run": "certify.certification",
    "load_settings": "settings",
    "predict": "certify.prediction",
    "read_table": "data.columns",
    "register_layer": "models.layers",
    "release": "server.release",
    "run_apps": "simulation.backends",
    "simulate": "simulation.simulate",
    "trace": "verification.trace",
    "trace_endpoint": "verification.blackbox.trace",
    "trace_text": "verification.text.trace",
}

__all__ = [
    "AttackRound",
    "ClassicWitnessStrategy",
    "Endpoint",
    "EvidenceError",
    "FedwitnessError",
    "InputError",
    "RuleRound",
    "Sampling",
    "SecureMod",
    "TextEndpoint",
    "Threat",
    "Verdict",
    "Verifier",
    "WitnessStrategy",
    "certify_run",
    "check_verdict",
    "load_settings",
    "predict",
    "read_table",
    "register_layer",
    "release",
    "run_apps",
    "simulate",
    "trace",
    "trace_endpoint",
    "trace_text",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
