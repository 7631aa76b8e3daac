"""Dealing a text out to its readers, a few hundred tokens at a time."""

from collections.abc import Iterable, Iterator

from fedwitness.theorem.threshold import MOST_TOKENS
from fedwitness.verification.text.passages import Passage, Splitter, reply_tokens
from fedwitness.verification.text.reader import STEP_TOKENS, TextReader
from fedwitness.verification.text.transcript import Exchange


class Steps:
    """Deals exchanges out in steps, which depend only on the exchanges so far. So a replay takes the same."""

    def __init__(self, splitter: Splitter, judge: TextReader) -> None:
        self._splitter, self._judge = splitter, judge
        self.tokens = self.prompt_tokens = self.exchanges = self._empty = self._with_logprobs = 0
        self._as_chat: bool | None = None

    def of(self, exchanges: Iterable[Exchange], budget: int) -> Iterator[list[Passage]]:
        """Passages for one step at a time, until the reply in which the budget runs out."""
        waiting: list[Exchange] = []
        passages: list[Passage] = []
        for exchange in exchanges:
            self.exchanges += 1
            left = min(budget + 2 * STEP_TOKENS, MOST_TOKENS) - self.tokens - reply_tokens(passages)
            own = list(self._splitter.passages(exchange, bool(self._as_chat), left))
            self._empty += not own
            waiting, passages = [*waiting, exchange] if own else waiting, passages + own
            if reply_tokens(passages) >= min(STEP_TOKENS, budget - self.tokens):
                yield self._taken(waiting, passages)
                waiting, passages = [], []
                if self.tokens >= budget:
                    return
        if passages:
            yield self._taken(waiting, passages)

    def notes(self) -> Iterator[str]:
        """What was read."""
        yield (
            f"{self.tokens:,} tokens were read, in {self.exchanges:,} replies, "
            f"after {self.prompt_tokens:,} tokens of prompts"
        )
        if self._empty:
            yield f"{self._empty:,} of the replies were empty"
        if self._with_logprobs:
            yield f"{self._with_logprobs:,} of the tokens were read by their log-probabilities"
        if self._as_chat:
            yield "the prompts fit best as a user's messages in a chat, and were read so"

    def _taken(self, exchanges: list[Exchange], passages: list[Passage]) -> list[Passage]:
        # A string may have been a user's message or the start of a text, and the replies tell which.
        if self._as_chat is None and any(isinstance(each.prompt, str) for each in exchanges):
            self._as_chat = False
            if self._splitter.has_template:
                most = max(reply_tokens(passages), 1)
                framed = [p for each in exchanges for p in self._splitter.passages(each, True, most)]
                if framed and self._judge.mean_likelihood(framed) > self._judge.mean_likelihood(passages):
                    self._as_chat, passages = True, framed
        self.tokens += reply_tokens(passages)
        self.prompt_tokens += sum(len(each.context) for each in passages)
        self._with_logprobs += sum(len(top) > 1 for each in passages for top in each.rivals)
        return passages
