"""The forms in which a leaked model turns up, each written by the library that really writes it."""

import argparse
import copy
import json
import pickle
import warnings
from collections import OrderedDict

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

# name -> write(model, inputs, path). An exact form keeps the model's function; a rounded one nearly does.
EXACT, ROUNDED = {}, {}


def form(table):
    def register(write):
        def quietly(model, inputs, path):
            with warnings.catch_warnings(action="ignore"):
                write(copy.deepcopy(model).eval(), inputs, path)
            return path

        table[write.__name__] = quietly
        return quietly

    return register


def weighted(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def fused(model):
    names, layers = zip(*model.named_children(), strict=True)
    pairs = [
        [names[i - 1], names[i]]
        for i, layer in enumerate(layers)
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
    ]
    return torch.ao.quantization.fuse_modules(model, pairs) if pairs else model


def optimiser_after_a_step(model, inputs):
    optimiser = torch.optim.Adam(model.parameters(), lr=0)
    model(inputs).sum().backward()
    optimiser.step()
    return optimiser.state_dict()


def savez(path, arrays, save=np.savez):
    with path.open("wb") as file:
        save(file, *arrays)


def arrays_of(model):
    return [tensor.numpy() for tensor in model.state_dict().values()]


@form(EXACT)
def clean(model, inputs, path):
    safetensors.torch.save_file(model.state_dict(), path)


@form(EXACT)
def state_dict(model, inputs, path):
    torch.save(model.state_dict(), path)


@form(EXACT)
def old_style_torch(model, inputs, path):
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)


@form(EXACT)
def plain_pickle(model, inputs, path):
    path.write_bytes(pickle.dumps(model.state_dict()))


@form(EXACT)
def stacked_prefixes(model, inputs, path):
    wrapped = nn.ModuleDict({"_orig_mod": nn.ModuleDict({"_module": nn.DataParallel(model)})})
    safetensors.torch.save_file(wrapped.state_dict(prefix="model."), path)


@form(EXACT)
def wrappers_inside_names(model, inputs, path):
    wrapped = nn.ModuleDict({name: nn.DataParallel(layer) for name, layer in model.named_children()})
    torch.save(wrapped.state_dict(), path)


@form(EXACT)
def beside_an_optimiser(model, inputs, path):
    optimiser = optimiser_after_a_step(model, inputs)
    torch.save({"optimizer": optimiser, "run": [{"module_state_dict": model.state_dict()}], "epoch": 3}, path)


@form(EXACT)
def beside_an_ema_copy(model, inputs, path):
    average = torch.optim.swa_utils.AveragedModel(model)
    torch.save({"ema": average.state_dict(), "model_state_dict": model.state_dict()}, path)


@form(EXACT)
def lightning(model, inputs, path):
    checkpoint = {
        "pytorch-lightning_version": "2.5.0",
        "state_dict": model.state_dict(prefix="model."),
        "callbacks": {"ModelCheckpoint{'monitor': 'loss'}": {"best_model_score": np.float64(0.3)}},
        "optimizer_states": [optimiser_after_a_step(model, inputs)],
        "hyper_parameters": argparse.Namespace(lr=np.float32(0.1), folder=path.parent, mean=np.zeros(3)),
    }
    torch.save(checkpoint, path)


@form(EXACT)
def whole_model(model, inputs, path):
    torch.save(model, path)


@form(EXACT)
def torchscript(model, inputs, path):
    torch.jit.trace(model, inputs[:2]).save(path)


@form(EXACT)
def float64(model, inputs, path):
    torch.save(model.double().state_dict(), path)


@form(EXACT)
def channels_last(model, inputs, path):
    torch.save(model.to(memory_format=torch.channels_last).state_dict(), path)


@form(EXACT)
def sparse(model, inputs, path):
    torch.save({name: t.to_sparse() if t.ndim > 1 else t for name, t in model.state_dict().items()}, path)


@form(EXACT)
def weight_norm(model, inputs, path):
    for layer in weighted(model):
        parametrizations.weight_norm(layer).parametrizations.weight.original1.data.mul_(3)
    torch.save(model.state_dict(), path)


@form(EXACT)
def fused_batch_norm(model, inputs, path):
    torch.save(fused(model).state_dict(), path)


@form(EXACT)
def renamed_layers(model, inputs, path):
    safetensors.torch.save_file(nn.Sequential(*model.children()).state_dict(), path)


@form(EXACT)
def renamed_and_fused(model, inputs, path):
    layers = OrderedDict((f"{99 - i}x", layer) for i, layer in enumerate(fused(model).children()))
    safetensors.torch.save_file(nn.Sequential(layers).state_dict(), path)


@form(EXACT)
def meaningless_names(model, inputs, path):
    tensors = {f"{hash((i, 7)):x}": t for i, t in enumerate(model.state_dict().values())}
    safetensors.torch.save_file(tensors, path)


@form(EXACT)
def flower_npz(model, inputs, path):
    savez(path, arrays_of(model))


@form(EXACT)
def flower_npz_after_fedavg(model, inputs, path):
    from flwr.server.strategy.aggregate import aggregate

    savez(path, aggregate([(arrays_of(model), 1), (arrays_of(model), 3)]), np.savez_compressed)


@form(EXACT)
def flower_record_from_a_list(model, inputs, path):
    from flwr.app import ArrayRecord

    safetensors.torch.save_file(ArrayRecord(arrays_of(model)).to_torch_state_dict(), path)


@form(EXACT)
def flower_pickled_record(model, inputs, path):
    from flwr.app import ArrayRecord

    path.write_bytes(pickle.dumps(ArrayRecord(model.state_dict())))


@form(EXACT)
def flower_pickled_parameters(model, inputs, path):
    from flwr.common import ndarrays_to_parameters

    savez(path, [ndarrays_to_parameters(arrays_of(model))])


@form(EXACT)
def shards(model, inputs, path):
    path.mkdir()
    state = model.state_dict()
    where = {name: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, name in enumerate(state)}
    for shard in set(where.values()):
        safetensors.torch.save_file({n: t for n, t in state.items() if where[n] == shard}, path / shard)
    (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": where}))
    (path / "config.json").write_text("{}")


@form(EXACT)
def onnx(model, inputs, path):
    torch.onnx.export(model, (inputs[:1],), path, dynamo=False, input_names=["input"])


@form(EXACT)
def onnx_unfolded(model, inputs, path):
    torch.onnx.export(model, (inputs[:1],), path, dynamo=False, do_constant_folding=False)


@form(EXACT)
def onnx_external_data(model, inputs, path):
    from onnx import load, save

    onnx(model, inputs, path)
    save(load(path), path, save_as_external_data=True, location=f"{path.name}.data", size_threshold=0)


@form(ROUNDED)
def float16(model, inputs, path):
    torch.save(model.half().state_dict(), path)


@form(ROUNDED)
def bfloat16(model, inputs, path):
    safetensors.torch.save_file(model.bfloat16().state_dict(), path)


@form(ROUNDED)
def prune_masks(model, inputs, path):
    for layer in weighted(model):
        prune.l1_unstructured(layer, "weight", 0.05)
        layer.weight_orig.data[layer.weight_mask == 0] = 50  # only the mask keeps these out
    torch.save(model.state_dict(), path)


@form(ROUNDED)
def int8_dynamic(model, inputs, path):
    torch.save(torch.ao.quantization.quantize_dynamic(model, {nn.Linear}).state_dict(), path)


def statically_quantised(model, inputs):
    quantization = torch.ao.quantization
    wrapped = quantization.QuantWrapper(fused(model))
    wrapped.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(wrapped, inplace=True)(inputs)
    return quantization.convert(wrapped)


@form(ROUNDED)
def int8_static(model, inputs, path):
    torch.save(statically_quantised(model, inputs).state_dict(), path)


@form(ROUNDED)
def int8_whole_model(model, inputs, path):
    torch.save(statically_quantised(model, inputs), path)


@form(ROUNDED)
def int8_with_scales(model, inputs, path):
    state = model.state_dict()
    for name, weight in list(state.items()):
        if weight.ndim > 1:
            scales = weight.flatten(1).abs().amax(1) / 100
            rounded = torch.quantize_per_channel(weight, scales, torch.full([len(weight)], 9), 0, torch.qint8)
            state[name], state[f"{name}_scale"] = rounded.int_repr(), scales
            state[f"{name}_zero_point"] = rounded.q_per_channel_zero_points()
    safetensors.torch.save_file(state, path)


@form(ROUNDED)
def onnx_int8_dynamic(model, inputs, path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(onnx(model, inputs, path.with_suffix(".onnx")), path)


def onnx_statically_quantised(model, inputs, path, layout):
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static

    batches = ({"input": row[None].numpy()} for row in inputs[:4])

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    source = onnx(model, inputs, path.with_suffix(".onnx"))
    quantize_static(source, path, Reader(), quant_format=QuantFormat[layout], per_channel=True)


@form(ROUNDED)
def onnx_int8_qdq(model, inputs, path):
    onnx_statically_quantised(model, inputs, path, "QDQ")


@form(ROUNDED)
def onnx_int8_operators(model, inputs, path):
    onnx_statically_quantised(model, inputs, path, "QOperator")


FORMS = EXACT | ROUNDED
