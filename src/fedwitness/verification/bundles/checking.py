"""Checking a bundle against a suspect and the operator's public key, and nothing else."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedwitness.errors import EvidenceError
from fedwitness.evidence.bindings import bindings, delivery
from fedwitness.evidence.bundle import Bundle, bundles_in
from fedwitness.evidence.entries import Copy
from fedwitness.evidence.origins import origin_of
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.timestamps import Roots, load_roots
from fedwitness.tensors import digest
from fedwitness.theorem.threshold import DEFAULT_ERROR_BOUND
from fedwitness.verification.bundles.limits import is_readable
from fedwitness.verification.bundles.scoring import Examination, Scored
from fedwitness.verification.statistics.scoring import Assumption, Basis
from fedwitness.verification.verdict import CLIPPED_BY_SITES, check_error_bound
from fedwitness.watermark.keys import CopyKey

# What a signed but senseless ledger, or such a tensor, can raise on its way through the arithmetic.
_SENSELESS = (
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    AssertionError,
    MemoryError,
)


@dataclass(frozen=True)
class CheckedVerdict:
    """What a checker found a bundle to prove."""

    accused: str
    round: int
    stage: str
    entry: int  # the copy's index in the ledger
    score: float  # less the allowance
    weights_read: int  # for that score; a trace reads many more, and so scores higher
    allowance: float
    basis: Basis
    threshold: float
    error_bound: float
    tests: int
    suspect_sha256: str
    ledger_head: str
    delivery: str  # what shows that the accused got the copy
    bindings: list[str]  # what shows when its entry was written
    assumes: Assumption | None = None  # where the basis is "conditional"
    notes: tuple[str, ...] = ()  # what else the error bound rests on

    def to_json(self) -> dict[str, Any]:
        """The fields, as `check-verdict --json` prints them."""
        return dict(vars(self))


def check_verdict(
    bundle: str | Path,
    suspect: str | Path,
    public_key: str | Path,
    *,
    error_bound: float = DEFAULT_ERROR_BOUND,
    timestamp_ca: str | Path | None = None,
) -> list[CheckedVerdict]:
    """Check the verdict on each accused in a bundle, and raise EvidenceError unless all of them hold.

    For a suspect made without the accused copy or its key, the chance that any bundle passes is at most
    `error_bound`, even if its maker holds every secret and tries 2^64 ledgers. For a copy that was trained
    on, that rests on the ledger's later lines being true, and on whatever `basis` says. Each result has the
    keys of `check-verdict --json` as attributes.

    Args:
        bundle: The bundle's folder.
        suspect: The suspect's file.
        public_key: The run's key, from a source that you trust.
        error_bound: The highest acceptable chance that a false bundle passes.
        timestamp_ca: A file of the timestamp authorities' root certificates.
    """
    check_error_bound(error_bound)
    roots = load_roots(Path(timestamp_ca) if timestamp_ca else None)
    opened = (Bundle.read(each, Path(public_key)) for each in bundles_in(Path(bundle)))
    return [_check(each, Path(suspect), error_bound, roots) for each in opened]


def _check(bundle: Bundle, path: Path, error_bound: float, roots: Roots) -> CheckedVerdict:
    evidence, claim = bundle.evidence, bundle.claim
    error_bound = min(error_bound, claim.error_bound)
    try:
        copy = _committed_copy(bundle)
        _check_weights(bundle, copy)
        examination = Examination(evidence, path)
        examination.find(bundle, copy)  # which may read an adapter's configuration, a part of the digest
        if (sha256 := examination.file.digest()) != claim.suspect_sha256:
            raise EvidenceError(
                f"The bundle is about a suspect whose SHA-256 is {claim.suspect_sha256}. This one's is "
                f"{sha256}."
            )
        if unfinished(evidence, copy, examination.exact):
            raise EvidenceError(
                "The ledger ends before the copy's round does, and so may hide what others learnt."
            )
        scored = examination.score(bundle, copy, error_bound)
        if scored is None:
            raise EvidenceError(
                "The suspect lacks a layer that the bundle reads, or the bundle lacks a model."
            )
        if not scored.score.z >= scored.threshold:
            raise EvidenceError(
                f"The verdict does not hold: the copy scores {scored.score.z:.1f} in the suspect, and this "
                f"bundle needs {scored.threshold:.1f}."
            )
        # Another machine's arithmetic moves a score by far less.
        if not abs(scored.score.z - claim.score) <= 0.05 * scored.score.z:
            raise EvidenceError(
                f"The bundle claims a score of {claim.score:.1f}, and it is {scored.score.z:.1f}."
            )
        return described(bundle, copy, scored, error_bound, roots)
    except _SENSELESS as error:
        raise EvidenceError(f"The bundle's parts do not fit together ({error!r:.160}).") from error


def described(bundle: Bundle, copy: Copy, scored: Scored, error_bound: float, roots: Roots) -> CheckedVerdict:
    """The verdict for a scored bundle, with what its ledger shows about the copy."""
    evidence, score = bundle.evidence, scored.score
    return CheckedVerdict(
        accused=copy.client,
        round=copy.round,
        stage=copy.stage,
        entry=copy.index,
        score=round(score.z, 3),
        weights_read=sum(patch.values.numel() for patch in bundle.excerpts[copy.model].patches.values()),
        allowance=round(score.allowance, 3),
        basis=score.basis,
        assumes=score.assumes,
        threshold=scored.threshold,
        error_bound=error_bound,
        tests=scored.tests,
        suspect_sha256=bundle.claim.suspect_sha256,
        ledger_head=evidence.chain.head,
        delivery=delivery(evidence, copy),
        bindings=bindings(evidence, copy, roots),
        notes=(CLIPPED_BY_SITES,) * (evidence.settings.aggregation.secure and copy.stage != "release"),
    )


def unfinished(evidence: Evidence, copy: Copy, exact: list[int]) -> bool:
    """Whether the copy's echo matters, and no later model is on record to measure it in."""
    return copy.stage == "train" and copy.index not in exact and copy.model >= evidence.latest.model


def _committed_copy(bundle: Bundle) -> Copy:
    evidence, claim = bundle.evidence, bundle.claim
    copy = evidence.entries[claim.entry] if claim.entry < len(evidence.entries) else None
    if not (isinstance(copy, Copy) and copy.marked and copy.client == claim.accused in evidence.clients):
        raise EvidenceError(
            f"Line {claim.entry + 1} of the ledger records no marked copy for {claim.accused!r}."
        )
    if CopyKey(bytes.fromhex(claim.copy_key)).commitment() != copy.key_commitment:
        raise EvidenceError(
            f"The bundle's key is not the one that line {copy.index + 1} of the ledger commits to."
        )
    if evidence.start.interface is None or not evidence.start.shapes.keys() >= set(evidence.start.tensors):
        raise EvidenceError(
            "The ledger's first line does not describe the model's tensors, so their shapes could have been "
            "chosen to suit the code."
        )
    if not copy.origin or copy.origin != origin_of(evidence, copy.model):
        raise EvidenceError(
            "The copy's code was not made from the ledger's unmarked model, so that model could have been "
            "shaped to suit the code."
        )
    return copy


def _check_weights(bundle: Bundle, copy: Copy) -> None:
    evidence, own = bundle.evidence, bundle.excerpts.get(copy.model)
    if own is None or not own.patches or own.patches.keys() != bundle.claim.placements.keys():
        raise EvidenceError(f"The bundle lacks the unmarked weights of model {copy.model} that it cites.")
    for number, excerpt in bundle.excerpts.items():
        if not is_readable(evidence, excerpt):
            raise EvidenceError(f"The bundle's weights of model {number} are larger than any patch.")
        if not excerpt.belongs_to(evidence.checkpoints[number].patches):
            raise EvidenceError(
                f"The bundle's weights of model {number} are not those that the ledger commits to."
            )
    for layer, weight in bundle.frozen.items():
        if digest({layer: weight}) != evidence.start.frozen.get(layer):
            raise EvidenceError("The bundle's frozen weights are not those that the ledger commits to.")
