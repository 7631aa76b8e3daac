"""Whatever happens to a file's bytes, the result is finite tensors of the model or an `InputError`."""

import io
import random
import zipfile

import pytest
from leak_forms import FORMS

from fedwitness.errors import InputError
from fedwitness.verification.loading import load_suspect

TRIALS = 60


def damaged(content, chance):
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 8])):
        # Structure lies at the two ends of most formats, with plain values between.
        near = min(len(content) - 1, int(chance.expovariate(1 / 500)))
        at = chance.choice([near, len(content) - 1 - near, chance.randrange(len(content))])
        other = chance.randrange(len(content))
        patch = chance.choice([chance.randbytes(1), b"\xff\xff\xff\x7f", bytes(4), content[other:][:9]])
        content[at : at + chance.choice([len(patch)] * 5 + [0, 7])] = patch
    return bytes(content)


def damaged_within(content, chance):
    """A zip's checksums would stop nearly all damage at the door, so damage one member and pack it again."""
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(packed, "w") as target:
        names = source.namelist()
        victim = chance.choice([name for name in names if name.endswith((".pkl", ".npy"))])
        for name in names:
            target.writestr(name, damaged(source.read(name), chance) if name == victim else source.read(name))
    return packed.getvalue()


@pytest.mark.parametrize(
    "form",
    ["clean", "lightning", "old_style_torch", "whole_model", "int8_static", "sparse", "flower_npz", "onnx"],
)
def test_damaged_files(form, leaked, template, inputs, tmp_path):
    path = FORMS[form](leaked, inputs, tmp_path / "suspect")
    content, chance, refusals = path.read_bytes(), random.Random(form), 0
    for trial in range(TRIALS):
        damage = damaged_within if content.startswith(b"PK") and trial % 4 else damaged
        path.write_bytes(damage(content, chance))
        try:
            states = [dict(state) for state in load_suspect(path, template).states.values()]
        except InputError as error:
            assert str(error).isprintable()
            refusals += 1
            continue
        assert states
        for state in states:
            assert state.keys() <= template.keys()
            assert all(tensor.isfinite().all() for tensor in state.values())
    assert refusals > TRIALS // 6
