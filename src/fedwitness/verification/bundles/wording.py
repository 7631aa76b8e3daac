"""What a bundle shows, what it cannot, and what it gives away."""

import textwrap

from fedwitness.evidence.bundle import Bundle
from fedwitness.verification.bundles.checking import CheckedVerdict
from fedwitness.verification.bundles.limits import values_in, values_of
from fedwitness.verification.explanation import basis_in_words, odds, purpose

CANNOT_SHOW = (
    "This does not show who passed the copy on. The operator made it and can make it again, so the operator "
    "could have leaked it, given it to another client, or written its mark into any other model. Anyone who "
    "had this bundle, or an export, before the suspect turned up could have written that mark too. Where the "
    "operator is a party, the verdict is no better than the evidence of where and when the suspect was found."
)
RESTS_ON_LEDGER = (
    "That rests on the ledger's later lines. The operator could have changed or cut those that no timestamp, "
    "and no site's book of receipts, binds."
)


def paragraphs(checked: CheckedVerdict) -> list[str]:
    """A checked verdict, explained for its reader."""
    allowance = f", after an allowance of {checked.allowance:.1f}" * bool(checked.allowance)
    proviso = ", on the assumption below" * (checked.basis != "proved")
    return [
        f"The copy {purpose(checked)}, in line {checked.entry + 1} of the ledger, scores {checked.score:.1f}"
        f"{allowance}. The threshold is {checked.threshold:.1f}. It pays for the search's {checked.tests:,} "
        "comparisons, for every choice that the bundle's maker had, and for 2^64 tries at other keys. A "
        f"suspect made without that copy or its key passes at most {odds(checked.error_bound)}{proviso}.",
        f"That score comes from the {checked.weights_read:,} weights that the bundle shows. A score grows "
        "with the root of the number of weights read, and a bundle shows as few as prove the verdict. So "
        "`trace`, which has the whole unmarked model, usually prints a higher score and a lower threshold.",
        f"{basis_in_words(checked)} {RESTS_ON_LEDGER}",
        *(f"Note: {note}." for note in checked.notes),
        checked.delivery,
        *checked.bindings,
        CANNOT_SHOW,
    ]


def revealed(bundle: Bundle) -> str:
    """What the bundle gives away, in words."""
    evidence = bundle.evidence
    values = values_in(next(iter(bundle.excerpts.values()))).total()
    share = values / values_of(evidence.blank)
    first, *later = (str(evidence.checkpoints[number].round) for number in bundle.excerpts)
    text = f"It reveals {values:,} unmarked weights ({share:.2%}) of the model after round {first}"
    if later:
        text += f", and the same after round {' and '.join(later)}, which the allowance needs"
    text += ", and frozen weights of the adapted layers that it reads" * bool(bundle.frozen)
    return (
        f"{text}. On so few weights the copy scores {bundle.claim.score:.1f}, which is what a checker sees. "
        "It holds the key of this one copy, with which that copy's mark can be forged or removed, "
        "and no other copy's. It holds the whole ledger, with the run's settings and every client's name "
        "and counts."
    )


def readme(checked: CheckedVerdict, reveals: str) -> str:
    """The text of a bundle's README."""

    def filled(*texts: str) -> str:
        return "\n\n".join(textwrap.fill(text, 100, break_on_hyphens=False) for text in texts)

    return f"""\
{filled(f"This bundle claims that a suspect model was made from a copy that was given to {checked.accused}.")}
The suspect's SHA-256 is {checked.suspect_sha256}.

Take nothing in this file on trust. Get the run's public-key.pem from a source other than the bundle, and run:

    fedwitness check-verdict THIS_FOLDER SUSPECT --public-key public-key.pem

{filled(reveals, checked.delivery, *checked.bindings, CANNOT_SHOW)}
"""
