"""Making a bundle: the fewest unmarked weights on which a checker reaches the verdict."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.evidence.bundle import MOST_BYTES, Bundle, Claim, Placement
from fedwitness.evidence.entries import Copy
from fedwitness.evidence.origins import UNTIED, id_of
from fedwitness.evidence.outputs import check_new_folder, write_folder
from fedwitness.evidence.patches import Excerpt
from fedwitness.theorem.threshold import DEFAULT_ERROR_BOUND
from fedwitness.verification.bundles.checking import described, unfinished
from fedwitness.verification.bundles.limits import MOST_SHARE, is_readable, shows_too_much
from fedwitness.verification.bundles.scoring import Examination, Scored
from fedwitness.verification.bundles.wording import readme, revealed
from fedwitness.verification.loading import MAX_STATES, load_suspect
from fedwitness.verification.statistics.scoring import view_scores
from fedwitness.verification.verdict import ClientResult, Verdict
from fedwitness.verification.whitebox.reader import READERS, Located, WeightReader

LAYERS_TRIED = 3  # alone, the clearest first; then ever more of them together
AMPLE, SCANT = 1.25, 1.02  # times the threshold: what a bundle aims at, and the least that survives rounding

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Written:
    """A bundle that was written, and whom it accuses."""

    folder: Path
    accused: str
    revealed: str  # what it gives away, in words


def write_bundles(readers: list[WeightReader], verdict: Verdict, suspect: Path, out: Path) -> list[Written]:
    """Write a bundle for each accused, in `out` itself if there is one. Raises InputError if none holds."""
    if not verdict.accused:
        raise InputError("There is no bundle to write: the verdict names nobody.")
    target = check_new_folder(out, [reader.evidence.folder for reader in readers])
    files, written, refusals = dict[Path, bytes](), [], []
    made: list[Bundle] = []
    for number, client in enumerate(verdict.clients[: len(verdict.accused)], start=1):
        reader = next(each for each in readers if str(each.evidence.folder) == client.run)
        try:
            others = [each for each in made if each.evidence is reader.evidence]
            bundle, copy, scored = _bundle_for(reader, client, verdict, suspect, others)
            contents = _contents(bundle, copy, scored)
        except InputError as error:
            refusals.append(str(error))
            continue
        place = Path(f"accused-{number}" if len(verdict.accused) > 1 else "")
        files |= {place / name: content for name, content in contents.items()}
        made.append(bundle)
        written.append(Written(out / place, client.name, revealed(bundle)))
    if not written:
        raise InputError("\n".join(refusals))
    write_folder(target, files.items())
    for refusal in refusals:
        logger.warning("%s", refusal)
    return written


def _contents(bundle: Bundle, copy: Copy, scored: Scored) -> dict[str, bytes]:
    checked = described(bundle, copy, scored, bundle.claim.error_bound, [])
    files = bundle.files(readme(checked, revealed(bundle)))
    if sum(map(len, files.values())) > MOST_BYTES:
        raise _refusal(copy, f"it would have more than the {MOST_BYTES:,} bytes that a checker reads")
    return files


def _bundle_for(
    reader: WeightReader, client: ClientResult, verdict: Verdict, path: Path, others: list[Bundle]
) -> tuple[Bundle, Copy, Scored]:
    """The smallest bundle that passes amply, or else the best. `others` are the run's earlier ones."""
    copy = reader.evidence.entries[client.entry or 0]
    assert isinstance(copy, Copy)
    if copy.origin is None:
        raise _refusal(
            copy, "in a run of format 1, only the marking key gives a code, and it gives everyone's"
        )
    if copy.origin == UNTIED:
        raise _refusal(
            copy,
            "where the last layer alone is marked, a code is not made from the model, so a checker could not "
            "rule out a model shaped to suit it",
        )
    best: tuple[Bundle, Scored] | None = None
    attempts = _Attempts(reader, copy, verdict, path, others)
    for bundle, scored in attempts:
        if best is None or _margin(scored) > _margin(best[1]):
            best = bundle, scored
        if _margin(scored) >= AMPLE:
            break
    if attempts.held_back and (best is None or _margin(best[1]) < SCANT):
        raise _refusal(
            copy,
            f"a checker does not reach it on {MOST_SHARE:.0%} of the unmarked weights, and "
            f"{'the bundles of one verdict give' if others else 'a bundle gives'} away no more",
        )
    if best is None:
        raise _refusal(copy, "a checker could not find the suspect's layers without the whole unmarked model")
    bundle, scored = best
    if _margin(scored) < SCANT:
        raise _refusal(
            copy,
            f"it scores {scored.score.z:.1f} for a checker, who needs {scored.threshold:.1f}. A checker has "
            "only a part of the unmarked model, and pays for every choice that the bundle's maker had",
        )
    claim = bundle.claim.model_copy(update={"score": round(scored.score.z, 3)})
    return replace(bundle, claim=claim), copy, scored


def _refusal(copy: Copy, reason: str) -> InputError:
    return InputError(
        f"The verdict on {copy.client} stands, but no bundle can prove it: {reason}. A trusted auditor can "
        "check it from an export."
    )


def _margin(scored: Scored) -> float:
    return scored.score.z / scored.threshold


class _Attempts:
    """Bundles for one copy with the scores that a checker gives them, the smallest first."""

    def __init__(
        self, reader: WeightReader, copy: Copy, verdict: Verdict, path: Path, others: list[Bundle]
    ) -> None:
        self._others = others
        self.held_back = False  # whether any was left out for its size
        self._reader, self._evidence, self._copy = reader, reader.evidence, copy
        evidence, suspect = reader.evidence, load_suspect(path, reader.template, reader.adapters)
        if suspect.sha256 != verdict.suspect.sha256:
            raise InputError(f"{path} is not the file that the verdict is about.")
        readings = []
        for label, state in suspect.states.items():
            located = reader.locate(state, suspect.adapters[label], [copy.index])
            readings.append((self._scores_by_layer(located), located))
        self._by_layer, self._located = max(readings, key=lambda each: max(each[0].values(), default=0))
        self._examination = Examination(evidence, path)
        if unfinished(evidence, copy, self._examination.exact):
            raise _refusal(
                copy, f"round {copy.round} has not ended, so the ledger does not say what others learnt"
            )
        later = reader.exposure.models_needed(copy, self._examination.exact)
        self._models = [copy.model, *later]
        if later and reader.references.last < evidence.latest.model:
            raise _refusal(copy, "the allowance needs the latest model, which is lost")
        self._claim = Claim(
            accused=copy.client,
            entry=copy.index,
            copy_key=evidence.keys.of_copy(id_of(copy)).secret.hex(),
            suspect_sha256=suspect.sha256,
            state=0,
            placements={},
            within_span=False,
            tests=verdict.tests,
            error_bound=min(verdict.error_bound, DEFAULT_ERROR_BOUND),
            score=0.0,
        )

    def __iter__(self) -> Iterator[tuple[Bundle, Scored]]:
        if not self._by_layer:
            return
        evidence, patchwork = self._evidence, self._evidence.patchwork
        stored = {number: self._reader.references.stored(number) for number in self._models}
        digests = {
            n: m.digests if isinstance(m, Excerpt) else patchwork.digests(m) for n, m in stored.items()
        }
        base = evidence.interface.whole(self._reader.references.whole_near(0)[1], evidence.base())
        for levels in self._selections():
            excerpts = {
                number: Excerpt({n: patchwork.cut(model, n, at) for n, at in levels.items()}, digests[number])
                for number, model in stored.items()
            }
            merged = [
                layer
                for layer in levels
                if layer in self._located.adapted and layer in self._located.alignment
            ]
            frozen = {layer: base[evidence.marked_layout.weight(layer)] for layer in merged}
            placed = {layer: self._placement(layer, level) for layer, level in levels.items()}
            ways = [{layer: Placement() for layer in levels}]
            ways = [placed, *ways] if placed != ways[0] else ways
            # A checker may number the suspect's models otherwise than the trace did.
            for weights, placements, state, within_span in product(
                [{}, frozen][: 1 + bool(frozen)], ways, range(MAX_STATES), (False, True)
            ):
                choices = {"placements": placements, "state": state, "within_span": within_span}
                claim = self._claim.model_copy(update=choices)
                bundle = Bundle(evidence, claim, excerpts, weights)
                if shows_too_much([*self._others, bundle]) or not is_readable(
                    evidence, excerpts[self._copy.model]
                ):
                    self.held_back = True
                elif scored := self._examination.score(bundle, self._copy, claim.error_bound):
                    yield bundle, scored

    def _scores_by_layer(self, located: Located) -> dict[str, float]:
        reader, copy, best = self._reader, self._copy, dict[str, float]()
        for way in READERS if located.blocks(copy.model) else ():
            reading = reader.read(located, copy.model, way, reader.references.regions(copy.model))
            scores = view_scores(self._evidence.keys, [copy], reading)[0].tolist()
            best = {layer: max(z, best.get(layer, z)) for layer, z in zip(reading, scores, strict=False)}
        return best

    def _selections(self) -> list[dict[str, int]]:
        """The sets of patches to try, smallest first, as a level by layer. Pruned levels are left out."""
        evidence, patchwork = self._evidence, self._evidence.patchwork
        pruned = [evidence.prunings[number].levels for number in self._models if evidence.is_pruned(number)]
        clearest = sorted(self._by_layer, key=self._by_layer.__getitem__, reverse=True)
        # A layer that scores a third as much holds a ninth of the signal, and mostly adds to the cost.
        telling = [layer for layer in clearest if 3 * self._by_layer[layer] >= self._by_layer[clearest[0]]]

        def nearest(layer: str, level: int) -> int:
            largest = max((levels[layer] for levels in pruned), default=0)
            return min(max(level, largest), len(patchwork.regions[layer]) - 1)

        groups = [[layer] for layer in clearest[:LAYERS_TRIED]]
        groups += [telling[: 2 << power] for power in range(len(telling).bit_length())]
        depth = max(map(len, patchwork.regions.values()))
        found = {
            tuple((n, nearest(n, level)) for n in group)
            for group in groups
            for level in range(depth)
            if group
        }
        return [
            dict(each)
            for each in sorted(found, key=lambda each: (sum(patchwork.size(*p) for p in each), each))
        ]

    def _placement(self, layer: str, level: int) -> Placement:
        """Where the trace found the patch's rows and columns, with the help of the whole model."""
        if layer not in self._located.direct or (alignment := self._located.alignment[layer]).is_plain:
            return Placement()
        window, region = (self._evidence.patchwork.regions[layer][at] for at in (0, level))
        blocks = self._located.direct[layer].reshape(len(window.rows), len(window.columns), -1)
        ours = self._reader.references.part(self._copy.model, layer, region)
        agreement: Tensor = (region.of(blocks, window).flatten(1).sign() * ours.flatten(1)).sum(1)
        sources = alignment.rows.source[region.rows.start : region.rows.stop].tolist()
        rows = [
            int(math.copysign(at + 1, sign)) for at, sign in zip(sources, agreement.tolist(), strict=True)
        ]
        columns = alignment.columns
        return Placement(
            rows=None if rows == [row + 1 for row in region.rows] else rows,
            columns_moved=columns.factors is not None
            or columns.source.tolist() != list(range(columns.width)),
        )
