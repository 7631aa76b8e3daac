"""A copy's origin: a digest of all that its code will be read against, from which that code is then made.

So nobody, the operator included, can shape an unmarked model to suit a code. Any change gives another code.
"""

import hashlib
import json

from fedwitness.evidence.entries import Copy
from fedwitness.evidence.run_record import RunRecord
from fedwitness.watermark.keys import CopyId
from fedwitness.watermark.recipe import Recipe

UNTIED = ""  # the origin of a copy whose code must not depend on the weights


def origin_of(run: RunRecord, model: int) -> str | None:
    """The origin of the model's marked copies, once its strength is on record. Format 1 has none."""
    start, patches, layout = run.start, run.checkpoints[model].patches, run.marked_layout
    if patches is None:
        return None
    # A linear head's certificates compare two runs whose weights differ and whose marks do not.
    classes = start.classes if start.interface is None else start.interface.get("classes")
    if classes and layout.only_head_is_coded:
        return UNTIED
    fixed = [start.layout, start.interface, start.tensors, start.shapes, start.frozen]
    if run.recipe != Recipe():  # the first version is that of format 2, which records none
        fixed.append(start.recipe)
    text = json.dumps(
        ["fedwitness origin 1", *fixed, patches, run.amplitudes.get(model)], separators=(",", ":")
    )
    return hashlib.sha256(text.encode()).hexdigest()


def id_of(copy: Copy) -> CopyId:
    """Give a recorded copy's identity, as `Keys.code` takes it."""
    return CopyId(copy.client, copy.round, copy.stage, copy.origin)
