"""A reply's objects, which a site may have built to be far larger than what it uploaded."""

import json
from collections.abc import Callable, Iterable
from io import BytesIO

from flwr.app import Array, Message

from fedwitness.flower._internals import (
    ArrayChunk,
    ObjectTree,
    get_object_body,
    get_object_head_values_from_object_content,
    inflate_object_from_contents,
)

MESSAGE_DEPTH = 5  # message, records, record, array, chunk
NAME_BYTES = 64  # what an array costs if it is empty


def is_plain(tree: ObjectTree) -> bool:
    """Whether the tree is no deeper than a message, also by way of objects that it names twice."""
    children_of: dict[str, list[str]] = {}

    def check(node: ObjectTree, depth: int) -> bool:
        children = [child.object_id for child in node.children]
        if depth > MESSAGE_DEPTH or children_of.setdefault(node.object_id, children) != children:
            return False
        return all(check(child, depth + 1) for child in node.children)

    return check(tree, 1)


def reassemble(root: str, objects: Iterable[str], read: Callable[[str], bytes], limit: int) -> Message:
    """Rebuild a message whose arrays come to at most `limit` bytes, or raise ValueError.

    Beside the arrays, only one chunk is in memory at a time.
    """
    try:
        chunk_sizes, arrays, others = dict[str, int](), dict[str, bytes](), dict[str, bytes]()
        for name in objects:
            kind, _, _ = get_object_head_values_from_object_content(content := read(name))
            if kind == ArrayChunk.__qualname__:
                chunk_sizes[name] = len(content)
            else:
                (arrays if kind == Array.__qualname__ else others)[name] = content
        _within(limit, (chunk_sizes[each] for content in arrays.values() for each in _chunks_of(content)))
        whole = {name: _array(content, read) for name, content in arrays.items()}
        message = inflate_object_from_contents(root, others, objects=whole)
        if not isinstance(message, Message):
            raise ValueError("it is not a message")
        records = message.content.array_records.values() if message.has_content() else []
        _within(limit, (NAME_BYTES + len(array.data) for record in records for array in record.values()))
    except Exception as error:  # Flower's readers trust their input, and fail in many ways
        raise ValueError(f"the reply cannot be unpacked: {error!s:.200}") from error
    return message


def _array(content: bytes, read: Callable[[str], bytes]) -> Array:
    """Flower's own way holds an array three times: as chunks, in a buffer, and as the result."""
    chunks, data = _chunks_of(content), BytesIO()
    array = Array.inflate(content, dict.fromkeys(chunks, ArrayChunk(memoryview(b""))))
    data.writelines(get_object_body(read(chunk), ArrayChunk) for chunk in chunks)
    array.data = data.getvalue()  # with no copy
    return array


def _chunks_of(array: bytes) -> list[str]:
    _, children, _ = get_object_head_values_from_object_content(array)
    return [children[at] for at in json.loads(get_object_body(array, Array))["arraychunk_ids"]]


def _within(limit: int, sizes: Iterable[int]) -> None:
    total = 0
    for size in sizes:
        total += size
        if total > limit:
            raise ValueError(f"its arrays come to more than the limit of {limit} bytes")
