"""How much of a model carries the mark, in words for its operator."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedwitness.watermark.layout import Layout

if TYPE_CHECKING:
    from fedwitness.models.interface import Interface

# Below half, a leaker can draw the marked layers afresh and still keep most of what was learnt.
SMALL_SHARE = 0.5


def coverage(layout: Layout, interface: Interface) -> str:
    """How much of the model is marked, and what that rules out, in words."""
    text = (
        f"{layout.marked_share:.1%} of the trained weights carry the mark, in {len(layout.carriers)} layers."
    )
    if layout.feature_layer is None:
        text += " There are no triggers, and so no WSR: they need a classifier with a trained feature layer."
        if interface.unknown_range or interface.unconfirmed:
            text += " For one, give classifier=True, and an example or watermark.input_range."
    if not layout.classes:
        text += " Certificates and tracing through predictions are for classifiers too."
    elif interface.unconfirmed:
        text += (
            f" Give classifier=True or False to say whether the {layout.classes} outputs are class "
            "scores. Until training shows that they are, rounds get less noise, and a washed copy escapes "
            "sooner."
        )
    return text


def coverage_warning(layout: Layout | None) -> str | None:
    """A warning if less than half of the trained weights carry the mark."""
    if layout is None or layout.marked_share >= SMALL_SHARE:
        return None
    return (
        f"Only {layout.marked_share:.1%} of the trained weights carry the mark, so replacing those layers "
        f"erases it. The largest without it: {', '.join(layout.unmarked)}. Only tensors of two or more "
        "axes can carry it, and watermark.layers chooses among them."
    )
