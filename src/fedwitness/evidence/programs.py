"""The digests of what a client is asked to run. The server and each site compute them apart, with this."""

import hashlib
import json
from collections.abc import Mapping

from fedwitness.evidence.entries import Digests

Table = Mapping[str, object]

ROUND_KEY = "server-round"  # Flower's strategies put it in every message, and the ledger has it already


def digests_of(code: str | None, settings: Table, *config_records: Table) -> Digests:
    """Give the digests of one message's program.

    Args:
        code: The digest of the code that kits hold, as `Outline.code` has it.
        settings: The whole of `[training]`, or an own app's run config.
        config_records: Those of an own app's message, as its ClientApp gets them. Their names do not count.
    """
    told = [pair for record in config_records for pair in record.items() if pair[0] != ROUND_KEY]
    return Digests(code=code, settings=_digest(list(settings.items())), message=_digest(told))


def _digest(pairs: list[tuple[str, object]]) -> str:
    lines = sorted(json.dumps(pair, sort_keys=True, default=lambda b: {"bytes": b.hex()}) for pair in pairs)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
