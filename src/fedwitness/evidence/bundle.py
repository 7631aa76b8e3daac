"""A bundle's files: the ledger, one copy's key, and the few unmarked weights that its verdict rests on."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NoReturn, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.export import ledger_files
from fedwitness.evidence.patches import Excerpt
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.receipts import Hex32
from fedwitness.evidence.recording import serialised
from fedwitness.evidence.stored_files import as_recorded, read_bytes, read_tensors
from fedwitness.stored import StoredFile
from fedwitness.tensors import State

CLAIM, FROZEN, README, SUMS = "verdict.json", "frozen.safetensors", "README.txt", "SHA256SUMS"
# A bundle comes from the other party, so its size is checked before it is read. A real one has a few
# megabytes. Parsing JSON can take a hundred times the text's size, so each piece of that has a lower limit.
MOST_BYTES, MOST_JSON_BYTES = 1 << 30, 8 << 20
_MODEL = re.compile(r"unmarked/(\d{6})\.safetensors")
_SUM = re.compile(r"([0-9a-f]{64})  ((?:\w+/)?\w[\w.-]*)", re.ASCII)


class Placement(BaseModel):
    """Where the maker says that a patch lies in the suspect. The threshold pays for that freedom."""

    model_config = ConfigDict(frozen=True)

    # For each of the patch's rows, the suspect's, counted from 1. It is negative if flipped, and 0 if gone.
    rows: list[int] | None = None
    columns_moved: bool = False  # if so, the checker matches them by itself


class Claim(StoredFile):
    """What a bundle's maker asserts: the accused copy, its key, and how the suspect was read."""

    accused: str
    entry: NonNegativeInt  # of the copy, in the ledger
    copy_key: Hex32
    suspect_sha256: Hex32
    state: NonNegativeInt  # which of the models in the suspect
    placements: dict[str, Placement]
    within_span: bool  # which of the two readings
    tests: PositiveInt  # of the search that found it
    error_bound: Annotated[float, Field(gt=0, lt=1)]
    score: float


class _LedgerAlone(Evidence):
    """A run that is known by its ledger only. No code is made from the files that lie beside that."""

    def stored_tensors(self, name: str) -> NoReturn:
        self.fixed_file(name)

    def fixed_file(self, name: str) -> NoReturn:
        raise EvidenceError(f"The bundle's verdict would rest on {name}, which is no part of a bundle.")


@dataclass(frozen=True)
class Bundle:
    """A bundle's contents. Only `evidence` is checked here, as any ledger is: the rest is its maker's."""

    evidence: Evidence
    claim: Claim
    excerpts: dict[int, Excerpt]  # by model
    frozen: State  # by layer: the weights that a suspect's adapter was merged into

    @classmethod
    def read(cls, folder: Path, public_key: Path) -> Self:
        """Read a bundle, and check its digests and its ledger."""
        names = _check_sums(folder)
        evidence = _LedgerAlone.open(folder, public_key)
        ledger = evidence.chain.content
        if evidence.chain.torn or hashlib.sha256(ledger).hexdigest() != names[paths.LEDGER]:
            raise EvidenceError(f"{folder / paths.LEDGER} was altered: it is not the file that {SUMS} lists.")
        try:
            claim = Claim.parse(read_bytes(folder / CLAIM), folder / CLAIM)
            numbered = {int(match[1]): folder / match[0] for match in map(_MODEL.fullmatch, names) if match}
            excerpts = {number: Excerpt.stored_in(read_tensors(path)) for number, path in numbered.items()}
        except KeyError as error:
            raise EvidenceError(f"The unmarked weights in {folder} lack their part {error}.") from None
        except InputError as error:
            raise error if "newer fedwitness" in str(error) else EvidenceError(str(error)) from None
        return cls(evidence, claim, excerpts, read_tensors(folder / FROZEN) if FROZEN in names else {})

    def files(self, readme: str) -> dict[str, bytes]:
        """Give the content of each of the bundle's files, by name."""
        files = dict(ledger_files(self.evidence)) | {CLAIM: self.claim.as_bytes(), README: readme.encode()}
        for number, excerpt in self.excerpts.items():
            files[f"unmarked/{number:06}.safetensors"] = serialised(excerpt.tensors())
        if self.frozen:
            files[FROZEN] = serialised(self.frozen)
        return files | {SUMS: sums_of(files)}


def sums_of(files: dict[str, bytes]) -> bytes:
    """List the files' digests, as `sha256sum` writes them."""
    return "".join(f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files)).encode()


def bundles_in(folder: Path) -> list[Path]:
    """Find the bundles in a folder. A verdict has one for each client that it names, with that one's key."""
    if any((folder / name).exists() for name in (CLAIM, SUMS)):
        return [folder]
    if found := sorted(folder.glob("accused-*")):
        return found
    raise InputError(f"{folder} is not a bundle: it has no {CLAIM}. `fedwitness trace --bundle` writes one.")


def _check_sums(folder: Path) -> dict[str, str]:
    """They show any change in transit, also to a part that no signature covers. They prove nothing else."""
    text = read_bytes(folder / SUMS, MOST_JSON_BYTES).decode("utf-8-sig", "replace")
    listed = {}
    for line in filter(None, text.splitlines()):
        if not (match := _SUM.fullmatch(line)):
            raise EvidenceError(f"{folder / SUMS} is damaged.")
        listed[match[2]] = match[1]
    present = [
        path for pattern in ("unmarked/*.safetensors", "timestamps/*.tsr") for path in folder.glob(pattern)
    ]
    due = {path.relative_to(folder).as_posix() for path in present if not path.name.startswith(".")}
    if unlisted := sorted((due | {CLAIM, README, paths.LEDGER, "ledger.head"}) - listed.keys()):
        raise EvidenceError(f"{folder / SUMS} does not list {unlisted[0]}, so the bundle was altered.")
    _check_sizes(folder, listed)
    for name in listed.keys() - {paths.LEDGER}:  # that is read line by line
        is_text = not name.endswith((".safetensors", ".tsr"))
        if as_recorded(read_bytes(folder / name), listed[name], is_text) is None:
            raise EvidenceError(f"{folder / name} was altered: it is not the file that {SUMS} lists.")
    return listed


def _check_sizes(folder: Path, names: Iterable[str]) -> None:
    files = [path for name in names if (path := folder / name).is_file()]
    if (total := sum(path.stat().st_size for path in files)) > MOST_BYTES:
        raise EvidenceError(f"{folder} has {total:,} bytes, and no bundle has more than {MOST_BYTES:,}.")
    for path in files:
        if _longest_text(path) > MOST_JSON_BYTES:
            raise EvidenceError(
                f"{path} holds a text of more than {MOST_JSON_BYTES:,} bytes, which no bundle's file does."
            )


def _longest_text(path: Path) -> int:
    """The length of the longest part of the file that is parsed in one piece."""
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            return int.from_bytes(file.read(8), "little")
        if path.name == paths.LEDGER:
            return max(map(len, iter(lambda: file.readline(MOST_JSON_BYTES + 1), b"")), default=0)
    return path.stat().st_size
