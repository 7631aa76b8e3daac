"""Leaks whose layers, rows or columns are scaled by factors that cancel, however huge or tiny."""

import shutil
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file

import fedwitness
from fedwitness.evidence.reading import Evidence
from fedwitness.verification.whitebox.levelling import levelled


@pytest.fixture(scope="module")
def leak(shared_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rescaled")
    run = shutil.copytree(shared_run, folder / "run")
    return run, load_file(fedwitness.release(run, "client-2", folder / "leak.safetensors"))


def rescaled(run, state, bits_for, dtype=torch.float64):
    """The same function: each hidden unit is scaled, and the weights that read it undo that."""
    state = {name: tensor.double() for name, tensor in state.items()}
    for layer, reader in pairwise(Evidence.open(run).layout.layers):
        weight, reading = state[f"{layer}.weight"], state[f"{reader}.weight"]
        factors = bits_for(len(weight)).double().exp2()
        weight.view(len(weight), -1).mul_(factors[:, None]), state[f"{layer}.bias"].mul_(factors)
        reading.view(len(reading), len(weight), -1).div_(factors[:, None])
    return {name: tensor.to(dtype) for name, tensor in state.items()}


def within(most):
    return lambda units: most * (2 * torch.rand(units, generator=torch.Generator().manual_seed(units)) - 1)


SCALINGS = {
    "huge layers": lambda units: torch.full((units,), 900.0),
    "tiny layers": lambda units: torch.full((units,), -900.0),
    "one unit": lambda units: 400.0 * (torch.arange(units) == 1),
    **{f"units, {most} bits": within(most) for most in (4, 7, 12, 40, 450)},
}


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_rescaled_release_keeps_its_score(leak, scaling):
    run, state = leak
    plain, verdict = (
        fedwitness.trace(each, run) for each in (state, rescaled(run, state, SCALINGS[scaling]))
    )
    assert verdict.accused == ["client-2"]
    assert verdict.clients[0].score > 0.8 * plain.clients[0].score


def test_so_does_one_that_spans_the_range_of_float32(leak):
    run, state = leak
    assert fedwitness.trace(rescaled(run, state, within(55), torch.float32), run).accused == ["client-2"]


@pytest.mark.parametrize("left", [0, 1e-60])
def test_pruning_does_not_hide_the_scales(leak, left):
    run, state = leak
    pruned = {n: t.double().where(t.abs() > t.abs().quantile(0.7), left) for n, t in state.items()}
    assert fedwitness.trace(rescaled(run, pruned, within(300)), run).accused == ["client-2"]


def test_a_rescaled_file_is_queried_and_its_bundle_holds(leak, tmp_path, cli):
    (run, state), file = leak, tmp_path / "leak.safetensors"
    save_file(rescaled(run, state, within(300)), file)
    assert fedwitness.trace_endpoint(file, run, queries=256).accused == ["client-2"]
    cli("trace", file, "--run", run, "--bundle", tmp_path / "bundle")
    assert (
        fedwitness.check_verdict(tmp_path / "bundle", file, run / "public-key.pem")[0].accused == "client-2"
    )


def test_a_rescaled_unmarked_model_accuses_nobody(leak):
    run, evidence = leak[0], Evidence.open(leak[0])
    verdict = fedwitness.trace(rescaled(run, evidence.weights(evidence.latest.model), within(300)), run)
    assert (verdict.verdict, verdict.accused) == ("inconclusive", [])


def test_an_ordinary_layer_is_left_exactly_as_it_is(leak):
    assert all(torch.equal(levelled(tensor), tensor) for tensor in leak[1].values())
    table = torch.randn(100, 16).index_fill(0, torch.arange(3), 1e-21)  # with unused tokens
    assert torch.equal(levelled(table), table)
