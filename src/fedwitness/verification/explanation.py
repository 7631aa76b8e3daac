"""A verdict in words, for a reader who is no statistician."""

from typing import TYPE_CHECKING

from fedwitness.verification.verdict import ClientResult, Verdict

if TYPE_CHECKING:
    from fedwitness.verification.bundles.checking import CheckedVerdict

PURPOSES = {"train": "for training in round {}", "evaluate": "for evaluation in round {}"}
LARGE_NUMBERS = {3: "a thousand", 6: "a million", 9: "a billion", 12: "a trillion"}
WHAT_A_MODEL_SHOWS = (
    "This shows which copy the suspect was made from. It does not show who passed it on: the copy may have "
    "been stolen, and the operator can make any copy again."
)
WHAT_TEXT_SHOWS = (
    "This shows which copy the text came from, directly or not. It does not show that the service holds that "
    "copy, or even that the copy left its holder: whoever can query a copy can relay, replay or learn from "
    "its text. And the operator can make any copy again."
)

BASES = {
    "proved": (
        "Whatever this client sent after it got the copy reached other clients only under random noise, or "
        "in amounts that the ledger counts. The most that they could have learnt in that way was taken off "
        "the score. For the runs that were searched, the error bound is then a mathematical theorem."
    ),
    "stateless": (
        "The error bound is a mathematical theorem if, as assumed, neither the client nor the app carried "
        "anything of this copy into later rounds. The later models show no sign of that. With those rounds "
        "counted too, the score would fall short."
    ),
    "exact": (
        "The suspect is this copy, bit for bit. It is assumed that nobody could work out every bit from what "
        "the client sent back. Without that assumption, the score would fall short."
    ),
    "measured": (
        "Training went on with this client after it got the copy, and no noise on record covers that, so "
        "other clients may have learnt part of the pattern. An allowance for that was taken off the score. "
        "The error bound holds if nobody learnt more than it grants. That rests on tests, and is no proof."
    ),
}


def headline(verdict: Verdict) -> str:
    """The verdict in one sentence."""
    if verdict.verdict == "traced":
        *others, last = verdict.accused
        whose = f"copies given to {', '.join(others)} and {last}" if others else f"copy given to {last}"
        return f"TRACED: the {'text' if verdict.is_of_text else 'suspect'} carries the mark of the {whose}."
    if verdict.is_of_text:
        return "INCONCLUSIVE: the text shows nobody's mark clearly enough to name them."
    if verdict.verdict == "inconclusive":
        return "INCONCLUSIVE: the suspect resembles this run's model, but nobody can be named."
    return "NO MATCH: the suspect carries nobody's mark, and does not resemble this run's model."


def reasons(verdict: Verdict) -> list[str]:
    """The paragraphs that explain the verdict."""
    scale = (
        "Every copy holds a secret pattern of its own, and a score says how clearly a pattern shows in the "
        f"suspect. Naming someone takes a score of {verdict.threshold:.1f}. Chance alone brings any "
        f"innocent client that high at most {odds(verdict.error_bound)}, counting all {verdict.tests:,} "
        "comparisons."
    )
    accused, rest = verdict.clients[: len(verdict.accused)], verdict.clients[len(verdict.accused) :]
    if not accused:
        best = f"The highest score here is {rest[0].score:.1f}. " if rest else ""
        return [
            scale,
            f"{best}The order below the threshold is no evidence against anyone. Nor does this clear anyone: "
            "a mark can be worn away.",
        ]
    scores = [
        f"{client.name} scores {client.score:.1f}, on its copy {purpose(client)}"
        f"{f' in {client.run}' * (len(verdict.ledger_heads) > 1)} ({grounds(client)})."
        for client in accused
    ]
    if rest:
        scores.append(f"No other client scores above {rest[0].score:.1f}.")
    return [
        scale,
        " ".join(scores),
        *bases_of(verdict),
        WHAT_TEXT_SHOWS if verdict.is_of_text else WHAT_A_MODEL_SHOWS,
    ]


def bases_of(verdict: Verdict) -> list[str]:
    """Each basis on which someone is accused, explained."""
    return list(dict.fromkeys(map(basis_in_words, verdict.clients[: len(verdict.accused)])))


def basis_in_words(client: "ClientResult | CheckedVerdict") -> str:
    """What the error bound on this client rests on."""
    return f'"{client.basis.capitalize()}": {BASES[client.assumes or client.basis]}'


def grounds(client: ClientResult) -> str:
    """The client's basis and allowance, as a short phrase."""
    return client.basis + (f", after an allowance of {client.allowance:.1f}" if client.allowance else "")


def purpose(client: "ClientResult | CheckedVerdict") -> str:
    """What the client's copy was for, as a phrase that follows "the copy"."""
    return PURPOSES.get(client.stage or "", "of the model released after round {}").format(client.round)


def odds(chance: float) -> str:
    """A chance in words, such as "once in a million times"."""
    named = (words for power, words in LARGE_NUMBERS.items() if chance == float(f"1e-{power}"))
    return f"once in {next(named, f'{1 / chance:,.0f}' if chance > 1e-12 else f'{1 / chance:.3g}')} times"
