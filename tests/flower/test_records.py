import io

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fedwitness.flower.records import from_record, to_record
from fedwitness.tensors import digest

ARRAYS = arrays.arrays(
    st.sampled_from(["f2", "f4", "f8", "i8", "u1", "?"]),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
)


def saved(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def decode(data):
    return from_record(ArrayRecord({"w": Array("float32", (1,), "numpy.ndarray", data)}))["w"]


@given(ARRAYS)
def test_records_are_flowers_own_and_round_trip(array):
    state = {"w": torch.tensor(array)}
    record = to_record(state)
    assert record["w"].data == Array(array).data and tuple(record["w"].shape) == array.shape
    assert digest(from_record(record)) == digest(state)


def test_any_order_of_bytes_or_axes_gives_the_same_values():
    values = np.arange(6.0).reshape(2, 3)
    for form in (values.astype(">f8"), np.asfortranarray(values)):
        assert decode(saved(form)).tolist() == values.tolist()
    assert from_record(to_record({"w": torch.tensor(values).T}))["w"].tolist() == values.T.tolist()


@pytest.mark.parametrize(
    "data",
    [
        b"",
        saved(np.array([print], dtype=object)),
        saved(np.array(["text"])),
        saved(np.ones(3))[:-1],
        saved(np.ones(3)).replace(b"(3,), }" + b" " * 12, b"(9999999999999,), }"),
    ],
    ids=["empty", "pickle", "text", "short", "claims terabytes"],
)
def test_a_malformed_array_is_a_value_error(data):
    with pytest.raises(ValueError, match="'w' is malformed"):
        decode(data)


@given(st.integers(0, 80), st.binary(min_size=1, max_size=3))
def test_a_damaged_header_never_yields_more_than_was_sent(at, noise):
    data = saved(np.ones((2, 3), "f4"))
    try:
        assert decode(data[:at] + noise + data[at + len(noise) :]).nbytes <= len(data)
    except ValueError as error:
        assert "malformed" in str(error)
