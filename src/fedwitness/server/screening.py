"""Checks on a client's reply, which may be anything at all."""

from collections.abc import Collection, Mapping

import torch

from fedwitness.tensors import State


class BadReply(Exception):
    """The reason to drop a reply, as it goes into the ledger."""


class Misfit(BadReply):
    """The reply does not go with the server's model. Where every reply is one, the fault is the app's."""


def screen_examples(count: object, limit: int) -> int:
    """Give a claimed number of examples as an int from 1 to `limit`, or raise BadReply."""
    if isinstance(count, bool) or not isinstance(count, int | float) or not 1 <= count <= limit or count % 1:
        raise BadReply(f"the example count {count!r:.40} is not a whole number from 1 to {limit}")
    return int(count)


def screen_tensors(reply: Mapping[str, torch.Tensor], sent: State, optional: Collection[str] = ()) -> State:
    """The reply in the names, order and dtypes of the copy that was sent. It may lack `optional` tensors."""
    if missing := sent.keys() - reply.keys() - {*optional}:
        raise Misfit(f"tensor {min(missing)} is missing")
    if unknown := reply.keys() - sent.keys():
        raise Misfit(f"tensor {min(unknown)!r:.80} is not part of the model")
    screened = {}
    for name, original in sent.items():
        if (tensor := reply.get(name)) is None:
            continue
        if tensor.shape != original.shape and not tensor.numel() == original.numel() == 1:
            raise Misfit(f"tensor {name} has shape {tuple(tensor.shape)}, not {tuple(original.shape)}")
        if tensor.is_complex() or (original.is_floating_point() and not tensor.is_floating_point()):
            raise Misfit(f"tensor {name} has type {tensor.dtype}, not {original.dtype}")
        cast = tensor.to(original.dtype).reshape(original.shape)
        checked = cast if cast.is_floating_point() else tensor
        # A sum is finite only if every term is, and costs far less than a test of each.
        is_finite = checked.sum().isfinite() or checked.isfinite().all()
        if not is_finite and not torch.equal(cast, original):
            raise BadReply(f"tensor {name} holds NaN or infinity")
        screened[name] = cast
    return screened
