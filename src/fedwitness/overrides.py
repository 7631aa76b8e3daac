"""Attributes and environment variables, set for a while and then put back."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def overridden(owner: object, **values: object) -> Iterator[None]:
    """Set attributes for the length of the block."""
    before = {name: getattr(owner, name) for name in values}
    inherited = values.keys() - vars(owner).keys()
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
            if name in inherited and name in vars(owner):
                delattr(owner, name)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set variables. On the way out, also undo whatever the block itself set."""
    before = dict(os.environ)
    try:
        os.environ.update(values)
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
