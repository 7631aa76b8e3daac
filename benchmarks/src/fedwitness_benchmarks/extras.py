"""The optional libraries that some scenarios use."""

import importlib
from typing import Any

from fedwitness.errors import InputError


def needs(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise InputError(f'This scenario needs {library}: pip install "fedwitness[huggingface]".') from error
