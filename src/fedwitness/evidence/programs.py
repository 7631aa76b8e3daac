"""The digests of what a client is asked to run. The server and each site compute them apart, with this."""

import hashlib
import json
from collections.abc import Mapping

from fedwitness.evidence.entries import Digests, Program
from fedwitness.phrases import listed

Table = Mapping[str, object]

ROUND_KEY = "server-round"  # Flower's strategies put it in every message, and the ledger has it already
VALUES_SHOWN = 5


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


def change_of(before: Program, after: Program) -> str | None:
    """Say how the code, the settings or the server's version changed. Messages may differ in any round."""
    changes = []
    if before.digests.code != after.digests.code:
        changes.append("the app's code")
    if before.digests.settings != after.digests.settings:
        values = [
            f"{name} from {before.numbers.get(name, 'none')} to {after.numbers.get(name, 'none')}"
            for name in before.numbers | after.numbers
            if before.numbers.get(name) != after.numbers.get(name)
        ]
        changes.append("the settings" + f" ({listed(values, VALUES_SHOWN)})" * bool(values))
    if before.fedwitness != after.fedwitness:
        changes.append(f"the server's fedwitness (from {before.fedwitness} to {after.fedwitness})")
    return f"{' and '.join(changes)} changed in mid-run." if changes else None
