import shutil

import pytest
import safetensors.torch
import torch
from leak_forms import FORMS

from fedwitness import Verifier, release


@pytest.fixture(scope="module")
def leak(shared_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("leak")
    run = shutil.copytree(shared_run, folder / "run")
    leaker = list(Verifier(run).runs[0].clients)[1]
    path = release(run, leaker, folder / "clean.safetensors")
    verifier = Verifier(run)
    model = verifier.runs[0].architecture.build()
    model.load_state_dict(safetensors.torch.load_file(path))
    return verifier, model, ("traced", [leaker], verifier.trace(path).round)


# One of each family: `test_forms` shows that the rest load to the same weights.
@pytest.mark.parametrize(
    "form",
    [
        *("lightning", "old_style_torch", "flower_npz_after_fedavg", "shards", "meaningless_names", "onnx"),
        *("float64", "float16", "bfloat16", "prune_masks", "int8_dynamic", "int8_static", "onnx_int8_qdq"),
    ],
)
def test_a_form_gives_the_clean_files_verdict(form, leak, tmp_path):
    verifier, model, expected = leak
    verdict = verifier.trace(FORMS[form](model, torch.rand(8, 1, 12, 12), tmp_path / "suspect"))
    assert (verdict.verdict, verdict.accused, verdict.round) == expected
