"""From exchanges back to the tokens that a model was given and wrote."""

import difflib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.reading import Evidence
from fedwitness.models import pretrained
from fedwitness.verification.text.transcript import Exchange, Message, Prompt, Rivals

LONGEST_PASSAGE = 1024  # in tokens. Its logits take a gigabyte at a large vocabulary.
SHORTEST_PASSAGE = 8  # so that a quarter of it is still the first token and one more
CHARACTERS_A_TOKEN = 32  # a bound for real text, so that nothing far beyond a limit is tokenised
MOST_MATCHED, MOST_RIVALS = 4096, 20  # of a reply's tokens with log-probabilities, and of those for each
REPEATED = 3  # a token that follows the same so many as an earlier one tells little that is new


@dataclass(frozen=True)
class Passage:
    """Tokens of a reply, after those that the model saw before them."""

    context: list[int]
    reply: list[int]
    rivals: list[dict[int, float]]  # for each token of the reply, the server's log-probabilities, if any

    def __len__(self) -> int:
        return len(self.context) + len(self.reply)


def reply_tokens(passages: Sequence[Passage]) -> int:
    """Count the tokens that are read as evidence."""
    return sum(len(each.reply) for each in passages)


class Splitter:
    """Recovers tokens from text. A token that the model spelt in another way costs only its own evidence."""

    def __init__(self, tokenizer: Any, vocabulary: int, context: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._longest = min(max(context, SHORTEST_PASSAGE), LONGEST_PASSAGE)
        self.has_template = bool(getattr(tokenizer, "chat_template", None))

    def passages(self, exchange: Exchange, as_chat: bool, most: int) -> Iterator[Passage]:
        """The first `most` tokens of the reply, in parts that the model can read.

        `as_chat` takes a prompt that is a string for a user's message.
        """
        context, reply = self._tokens(exchange.prompt, exchange.reply[: CHARACTERS_A_TOKEN * most], as_chat)
        reply, rivals = reply[:most], self._rivals(reply[:most], exchange.logprobs or [])
        if not context:
            context, reply, rivals = reply[:1], reply[1:], rivals[1:]
        if len(context) + len(reply) > self._longest:
            context = self._shortened(context, self._longest // 2)
        while reply:
            count = self._longest - len(context)
            yield Passage(context, reply[:count], rivals[:count])
            context = self._shortened(context + reply[:count], self._longest // 4)
            reply, rivals = reply[count:], rivals[count:]

    def _tokens(self, prompt: Prompt, reply: str, as_chat: bool) -> tuple[list[int], list[int]]:
        if as_chat and isinstance(prompt, str):
            prompt = [Message(role="user", content=prompt)]
        is_framed = not isinstance(prompt, str) and self.has_template  # a template has its own special tokens
        text = (prompt if isinstance(prompt, str) else self._framed(prompt))[
            -CHARACTERS_A_TOKEN * self._longest :
        ]
        reply = reply.rstrip("\N{REPLACEMENT CHARACTER}")  # the limit fell within a character
        # Alone, the reply's first word may be split as the start of a text is.
        own, both = self._encoded(text), self._encoded(text + reply)
        written = both[len(own) :] if both[: len(own)] == own else self._encoded(reply)
        return ([] if is_framed else self._opening) + own, written

    def _framed(self, messages: list[Message]) -> str:
        if not self.has_template:
            return "\n".join(message.content for message in messages)
        try:
            turns = list(map(dict, messages))
            return str(self._tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))
        except TemplateError as error:
            raise InputError(f"The tokenizer's chat template refuses a prompt: {error!s:.200}") from None

    def _encoded(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if max(tokens, default=0) >= self._vocabulary:
            raise InputError(
                f"The tokenizer is not the model's: it has a token {max(tokens):,}, and the model only "
                f"{self._vocabulary:,}."
            )
        return tokens

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before any text."""
        start = self._tokenizer.bos_token_id
        return [start] if self._tokenizer.encode("")[:1] == [start] else []

    def _shortened(self, tokens: list[int], count: int) -> list[int]:
        """The last tokens, after the very first, on which attention has learnt to rest."""
        return tokens if len(tokens) <= count else tokens[:1] + tokens[1 - count :]

    def _rivals(self, reply: list[int], given: Sequence[Rivals]) -> list[dict[int, float]]:
        """The server's log-probabilities, wherever it split the reply as we do."""
        rivals: list[dict[int, float]] = [{} for _ in reply]
        if not given:
            return rivals
        ours, theirs = (
            [self._pieces[t] for t in reply[:MOST_MATCHED]],
            [each.token for each in given[:MOST_MATCHED]],
        )
        for at, other, length in difflib.SequenceMatcher(None, ours, theirs).get_matching_blocks():
            for step in range(length):
                top = islice(given[other + step].top.items(), MOST_RIVALS)
                rivals[at + step] = {self._ids[piece]: p for piece, p in top if piece in self._ids}
        return rivals

    @cached_property
    def _pieces(self) -> list[str]:
        """Each token's text, as it reads after another token."""
        first, count = self._encoded("a")[:1], min(self._vocabulary, len(self._tokenizer))
        pairs = [first, *([*first, token] for token in range(count))]
        alone, *texts = self._tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        return [text[len(alone) :] for text in texts]

    @cached_property
    def _ids(self) -> dict[str, int]:
        counts = Counter(self._pieces)  # parts of characters all read alike
        return {piece: token for token, piece in enumerate(self._pieces) if counts[piece] == 1}


class Repeats:
    """Weighs tokens down as their contexts recur. Greedy text is full of loops and stock phrases."""

    def __init__(self) -> None:
        self._seen: Counter[tuple[int, ...]] = Counter()

    def weights(self, passage: Passage) -> Iterator[float]:
        """A weight for each token of the reply, which is then remembered."""
        tokens = passage.context + passage.reply
        for at in range(len(passage.context), len(tokens)):
            before = tuple(tokens[max(0, at - REPEATED) : at])
            self._seen[before] += 1
            yield 1 / self._seen[before]


def load_tokenizer(given: Any, evidence: Evidence) -> Any:
    """The tokenizer itself, or that of a name or folder, or else the one that the run's model came with.

    No code of a repository's is run. A name that only the run gives is looked for on this machine alone.
    """
    if not (given is None or isinstance(given, str | Path)):
        return given
    name = str(given or _recorded_source(evidence))
    advice = "Give --tokenizer: the base model's folder, or its name on the Hugging Face hub."
    if not name:
        raise InputError(f"{evidence.folder} does not record where its model came from. {advice}")
    loader = pretrained.library("transformers").AutoTokenizer
    try:
        tokenizer = loader.from_pretrained(name, trust_remote_code=False, local_files_only=given is None)
        if not tokenizer.encode("a 1", add_special_tokens=False):
            raise ValueError("it has no vocabulary.")
    except Exception as error:  # the library has no exception of its own for a tokenizer that it cannot load
        why = f"{error!s:.200}" if given else "it is not on this machine."
        raise InputError(f"Cannot load the tokenizer of {name}: {why} {advice}") from error
    return tokenizer


def config_beside(tokenizer: Any) -> bytes | None:
    """The model's configuration in the folder that the tokenizer came from, if there is one."""
    if not (name := getattr(tokenizer, "name_or_path", None)):
        return None
    try:
        find = pretrained.library("transformers").utils.cached_file
        return Path(find(name, pretrained.CONFIG, local_files_only=True)).read_bytes()
    except (OSError, TypeError):
        return None


def _recorded_source(evidence: Evidence) -> str:
    keys = {paths.MODEL_CONFIG: pretrained.SOURCE, paths.ADAPTER_CONFIG: "base_model_name_or_path"}
    names = (
        json.loads(evidence.fixed_file(file)).get(key)
        for file, key in keys.items()
        if file in evidence.start.files
    )
    return next(filter(None, names), "")
