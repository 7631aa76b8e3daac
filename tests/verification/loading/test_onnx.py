"""Files from torch's two exporters, and from ONNX Runtime's optimiser and quantiser."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from models.zoo import Text, build, tokens
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from fedwitness.errors import InputError
from fedwitness.verification.loading import load_suspect

pytestmark = pytest.mark.filterwarnings("ignore")


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).logits


def convolutional():
    """Widths that do not fill ONNX Runtime's blocks, and each of its filter layouts."""
    stem = nn.Conv2d(3, 16, 3), nn.PReLU(16), nn.Conv2d(16, 32, 3), nn.GroupNorm(4, 32), nn.ReLU()
    rest = nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 20, 1), nn.ReLU(), nn.Conv2d(20, 28, 2)
    return nn.Sequential(*stem, *rest, nn.Flatten(), nn.Linear(28, 4)), torch.rand(1, 3, 8, 8)


def exported(kind, path, dynamo=False):
    """The run's state, and that of a model near it, which is written to `path`."""
    torch.manual_seed(0)
    own = {"CNN": convolutional, "RNN": lambda: (Text(nn.RNN), tokens())}
    model, example = own[kind]() if kind in own else build(kind)
    template = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for weight in model.parameters():
        weight.data += 0.2 * (weight.std(correction=0) + 0.01) * torch.randn_like(weight)
    leaked = model.state_dict()
    if isinstance(example, dict):
        model, example = Logits(model), tuple(example.values())
    torch.onnx.export(model.eval(), example, path, dynamo=dynamo, verbose=False)
    return template, leaked


def optimised(source, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(source, options)


def quantised_and_optimised(source, path):
    quantize_dynamic(source, path.with_suffix(".int8"), per_channel=True)
    optimised(path.with_suffix(".int8"), path)


def assert_read(path, template, leaked, tolerance=1e-6):
    state = next(iter(load_suspect(path, template).states.values()))
    # The optimiser stores these tables only as the rows that the example looked up.
    for name in (name for name in template if "wpe" not in name and "_embeddings" not in name):
        assert (state[name] - leaked[name]).norm() <= tolerance * leaked[name].norm(), name


@pytest.mark.parametrize("kind", ["CNN", "RNN", "GRU", "LSTM", "attention", "VAE", "GPT-2, tied", "BERT"])
def test_every_weight_is_read_as_exported_optimised_and_quantised(tmp_path, kind):
    template, leaked = exported(kind, source := tmp_path / "exported.onnx")
    assert_read(source, template, leaked)
    for change, tolerance in (optimised, 1e-6), (quantize_dynamic, 0.03), (quantised_and_optimised, 0.03):
        change(source, path := tmp_path / f"{change.__name__}.onnx")
        assert_read(path, template, leaked, tolerance)


def test_the_default_exporter_repacks_gates_inside_the_graph(tmp_path):
    template, leaked = exported("GRU", tmp_path / "model.onnx", dynamo=True)
    assert_read(tmp_path / "model.onnx", template, leaked)


def test_an_operator_that_is_not_decoded_is_named(tmp_path):
    template, _ = exported("attention", path := tmp_path / "model.onnx")
    model = onnx.load(path)
    first = next(node for node in model.graph.node if node.op_type == "MatMul")
    first.op_type, first.domain = "MatMulNBits", "com.microsoft"
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((64, 1, 16), "uint8"), "packed"))
    first.input[1] = "packed"
    onnx.save(model, path)
    assert any("operators: MatMulNBits" in note for note in load_suspect(path, template).notes)


@pytest.mark.parametrize("form", ["empty", "reshaped"])
def test_an_empty_tensor_pays_for_its_other_axes(tmp_path, form):
    rows, constants, nodes = 400_000_000, {}, [helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)]
    if form == "empty":
        constants["w"] = np.ones((rows, 0), "float32")
    else:
        constants = {"e": np.ones(0, "float32"), "shape": np.array([rows, -1])}
        nodes.insert(0, helper.make_node("Reshape", ["e", "shape"], ["w"]))
    graph = helper.make_graph(
        nodes, "g", [], [], [numpy_helper.from_array(a, n) for n, a in constants.items()]
    )
    onnx.save(helper.make_model(graph), path := tmp_path / "model.onnx")
    with pytest.raises(InputError, match=r"too large.*tensor values"):
        load_suspect(path, nn.Linear(2, 2).state_dict())
