"""A site's books in words: a row for each message, and a line for each change and refusal."""

from collections.abc import Iterable, Iterator

from fedwitness.deployment.site.receipt_book import Errand, Page
from fedwitness.deployment.site.work import CHANGING, Work, differences, without

COLUMNS = ["time (UTC)", "run", "round", "stage", "line", "digest", "code", "settings", "outcome"]
SHOWN = 16  # digits of each digest; JSON has them all


def in_order(lines: Iterable[Errand]) -> list[Errand]:
    """Sort by time. Older lines have none, and come first."""
    return sorted(lines, key=lambda line: line.time.timestamp() if line.time else 0)


def row_of(line: Errand) -> list[str]:
    """Give the line's cells, under `COLUMNS`."""
    work = line.work
    if isinstance(line, Page):
        copy = line.head.delivery
        sent = [copy.run[:16], str(copy.round), copy.stage, str(copy.entry + 1), copy.digest[:SHOWN]]
    else:
        sent = ["", "", work.type if work else "", "", "no model"]
    if work is None:
        return [_time(line), *sent, "", "", ""]
    outcome = "refused" if work.refused else "ran privately" if work.epsilon else "ran"
    return [_time(line), *sent, (work.digests.code or "")[:SHOWN], work.digests.settings[:SHOWN], outcome]


def changes_in(lines: Iterable[Errand]) -> Iterator[str]:
    """Describe the first settings, each later change to them or to the code, and each refusal."""
    last: Work | None = None
    messages = dict[tuple[str, bool], Work]()
    for line in lines:
        if (work := line.work) is None:
            continue
        when = _time(line) + (f", round {line.head.delivery.round}" if isinstance(line, Page) else "")
        kind = work.type, isinstance(line, Page)
        if work.refused:
            yield f"{when}: refused {work.type}: {work.refused}"
            continue
        if last is None:
            found = [", ".join(f"{key} = {value}" for key, value in work.settings.items()) or "no settings"]
        else:
            found = ["the code changed"] * (work.digests.code != last.digests.code)
            found += differences(last.settings, work.settings).values()
        if kind in messages:
            found += without(differences(messages[kind].message, work.message), CHANGING).values()
        last = messages[kind] = work
        if found:
            yield f"{when}: {'; '.join(found)}"


def _time(line: Errand) -> str:
    return f"{line.time:%Y-%m-%d %H:%M:%S}" if line.time else ""
