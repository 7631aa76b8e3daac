"""What a file's names and order suggest. They break ties, and stand in where values cannot speak."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from fedwitness.verification.loading.finding.template import Template
from fedwitness.verification.loading.stored import Tensors
from fedwitness.verification.loading.tree import natural_key

Names = dict[str, str]  # the file's name for each of ours
_WORD = re.compile(r"[^._/]+")


def module_of(name: str) -> str:
    """The name without its last part."""
    return name.rpartition(".")[0]


def beside(name: str, leaf: str) -> str:
    """The name of another tensor in the same module."""
    return name[: name.rfind(".") + 1] + leaf


class Glossary:
    """Recognises our names in a file's, behind any prefix and around words that ours never have."""

    def __init__(self, names: Collection[str]) -> None:
        words = {name: tuple(_WORD.findall(name)) for name in names}
        starts = Counter(each[:end] for each in words.values() for end in range(1, len(each) - 1))
        # A backbone is often saved without its own name.
        trunks = [start for start, count in starts.items() if count > 1 and 2 * count > len(names)]
        self._names = {w[len(t) :]: name for t in trunks for name, w in words.items() if w[: len(t)] == t}
        self._names |= {each: name for name, each in words.items()}
        self._vocabulary = {word for each in words.values() for word in each}

    def readings(self, name: str) -> Iterator[tuple[str, str, list[str]]]:
        """Each of our names that `name` may end with: ours, the prefix, and the words passed over."""
        known: tuple[str, ...] = ()
        skipped: list[str] = []
        for word in reversed(list(_WORD.finditer(name))):
            if word[0] not in self._vocabulary:
                skipped = [word[0], *skipped]
            elif (known := (word[0], *known)) in self._names:
                yield self._names[known], name[: max(0, word.start() - 1)], skipped


def namesakes(template: Template, tensors: Tensors) -> dict[str, Names]:
    """For each prefix in the file, the tensors under it that are named as ours are."""
    glossary = Glossary(template.tensors)
    rivals: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)
    for name in tensors:
        for ours, prefix, skipped in glossary.readings(name):
            if not (skipped and name.endswith(skipped[-1]) and not ours.endswith(skipped[-1])):
                rivals[prefix, ours].append((len(skipped), name))
    found: dict[str, Names] = defaultdict(dict)
    for (prefix, ours), each in rivals.items():
        (fewest, name), *others = sorted(each)
        if not others or others[0][0] > fewest:
            found[prefix][ours] = name
    return found


def listed_in_order(template: Template, tensors: Tensors) -> dict[str, Names]:
    """The numbered lists that are laid out as our state_dict is, as Flower saves one, by their prefix."""
    lists: dict[str, list[str]] = defaultdict(list)
    for name in sorted(tensors, key=natural_key):
        lists[re.sub(r"[0-9]+(?=[^0-9]*$)", "#", name)].append(name)
    return {
        module_of(names[0]): dict(zip(ours, names, strict=True))
        for names in lists.values()
        for ours in (template.floats, template.tensors)
        if len(names) == len(ours)
        and all(
            tensors[name].ndim == t.ndim or t.size == 1 for name, t in zip(names, ours.values(), strict=True)
        )
    }
