"""The scale of an adapter, from PEFT's adapter_config.json."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from fedwitness.errors import InputError
from fedwitness.verification.loading.disk import Folder
from fedwitness.verification.loading.limits import MIB, Budget

CONFIG_FILE = "adapter_config.json"
_MAX_CONFIG_BYTES = MIB  # a pattern for each of 10,000 layers fits
# PEFT reads the keys of alpha_pattern as regular expressions, and a crafted one can run for ever. These have
# no more than two repeats and one group of alternatives, which cannot itself be repeated.
_LITERAL = r"(?:[\w.^$-]|\\[.dw]|\[[\w-]+\])"
_SAFE_PATTERN = re.compile(rf"(?:{_LITERAL}[*+?]?|\((?:{_LITERAL}|\|)*+\))*+")
_MAX_REPEATS = 2


@dataclass
class AdapterConfig:
    """What an adapter's configuration says of its scale."""

    alpha: float | None = None  # None where the file does not say
    rank_stabilised: bool = False
    alpha_patterns: dict[re.Pattern[str], float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def scale(self, layer: str, rank: int) -> float:
        """The multiplier of a layer's product. `rank` comes from its factors, so `r` is never needed."""
        if self.alpha is None:
            return 1
        alpha = next((a for pattern, a in self.alpha_patterns.items() if pattern.search(layer)), self.alpha)
        return alpha / (math.sqrt(rank) if self.rank_stabilised else rank)


def unknown_scale(reason: str) -> AdapterConfig:
    """A configuration that gives no scale, with a note that gives the reason."""
    return AdapterConfig(notes=[f"took the adapter's scale as the run's, or else as 1, because {reason}"])


def config_in_gguf(metadata: dict[str, Any]) -> AdapterConfig:
    """The adapter's configuration, from a GGUF file's metadata."""
    try:
        return AdapterConfig(_usable(metadata["adapter.lora.alpha"]))
    except (KeyError, TypeError, ValueError):
        return AdapterConfig()


def read_adapter_config(folder: Folder, budget: Budget, layers: int) -> AdapterConfig:
    """The configuration beside the suspect. The scale hides no mark, so a bad file only earns a note."""
    try:
        if not folder.has(CONFIG_FILE):
            return unknown_scale(f"there is no {CONFIG_FILE} beside it")
        settings = json.loads(folder.open(CONFIG_FILE).head(_MAX_CONFIG_BYTES))
        config = AdapterConfig(_usable(settings["lora_alpha"]), bool(settings.get("use_rslora")))
        for key, alpha in (settings.get("alpha_pattern") or {}).items():
            budget.fields.spend(layers)
            if _SAFE_PATTERN.fullmatch(key) and key.count("(") <= 1 and _repeats(key) <= _MAX_REPEATS:
                config.alpha_patterns[re.compile(rf"(?:^|\.)(?:{key})$")] = _usable(alpha)
            else:
                config.notes.append("ignored an alpha_pattern that is too intricate to match safely")
    except (InputError, OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError, re.error):
        return unknown_scale(f"its {CONFIG_FILE} cannot be used")
    return config


def _repeats(pattern: str) -> int:
    return sum(map(pattern.count, "*+?"))


def _usable(alpha: float) -> float:
    """An alpha of zero would wipe out the factors, which are still there for anyone to use."""
    if not 0 < abs(alpha) < 2**31:  # real ones stay below a few thousand, and this cannot overflow float32
        raise ValueError("impossible alpha")
    return float(alpha)
