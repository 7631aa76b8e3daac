from dataclasses import replace

import pytest
import torch

from fedwitness.data import as_inputs, load_dataset
from fedwitness.evidence.reading import Evidence
from fedwitness.watermark import marker as marker_module
from fedwitness.watermark.code.calibration import Calibration
from fedwitness.watermark.images import make_anchors
from fedwitness.watermark.keys import CopyId, Keys
from fedwitness.watermark.layout import Layout
from fedwitness.watermark.marker import Marker
from fedwitness.watermark.metric import Metric
from fedwitness.watermark.recipe import Recipe
from fedwitness.watermark.triggers.aiming import Aim
from fedwitness.watermark.triggers.encoders import pattern_encoder


def draws(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(*shape, generator=generator)


@pytest.mark.parametrize("seed", range(3))
def test_a_full_rank_metric_is_the_ridge_solve(seed):
    inputs, rows = draws(seed)(200, 12) * torch.arange(1, 13), draws(seed + 9)(5, 12)
    moment = inputs.T @ inputs / len(inputs)
    exact = rows @ torch.linalg.inv(torch.eye(12) + moment / (0.1 * moment.diagonal().mean()))
    assert torch.allclose(Metric.fit(inputs, 12, 0.1).soften(rows), exact, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_an_update_shields_directions_that_the_samples_miss(seed):
    draw = draws(seed)
    samples, real = draw(100, 4) @ draw(4, 64), draw(3, 64)
    update, triggers, wanted = draw(20, 3) @ real, draw(6, 64), torch.ones(6, 1)
    blind, informed = (
        Metric.fit(samples, 16, 0.02, u, 2.0).steer(triggers, wanted, 1e-4) for u in (None, update)
    )
    assert torch.allclose(triggers @ informed.T, wanted, atol=0.01)
    assert (real @ informed.T).norm() < 0.05 * (real @ blind.T).norm()


def test_an_update_of_zero_changes_nothing():
    samples, rows = draws(0)(50, 16), draws(1)(4, 16)
    fitted = [Metric.fit(samples, 8, 0.1, update) for update in (None, torch.zeros(3, 16))]
    assert torch.equal(fitted[0].soften(rows), fitted[1].soften(rows))


@pytest.mark.parametrize("alike", [True, False])
def test_all_triggers_are_solved_for_only_where_a_few_do_not_serve(shared_run, alike):
    run, keys, encoded = Evidence.open(shared_run), Keys(bytes(32)), []
    shape, model = run.start.input_shape, run.architecture.build()

    def encoder(images, key):
        encoded.append(len(images))
        if alike:
            return pattern_encoder(images, key, run.recipe.triggers)
        # A key of its own for each image, and all but the first few are dim.
        brightness = torch.where(torch.arange(len(images)) < 16, 1.0, 0.4).view(-1, 1, 1, 1)
        return brightness * key.uniform(*images.shape).round()

    sources = as_inputs(load_dataset(run.settings.data).x_test[:1]).expand(40, -1, -1, -1)
    scheme = replace(run.scheme, keys=keys, encoder=encoder, sources=sources)
    marker = Marker(
        scheme,
        model,
        run.weights(run.latest.model),
        [make_anchors(keys, 64, shape, run.recipe.anchors)],
        budget=1.0,
    )
    copy = marker.mark(CopyId("a", 1, "release"), 0, 2)
    assert encoded[-1] == (4 if alike else 40)
    assert scheme.wsr(model, copy, "a", 0, 2) >= 0.9


@pytest.mark.parametrize("secret", range(3))
def test_other_keys_lean_to_the_copys_row_and_so_miss_their_own(shared_run, secret):
    run, keys = Evidence.open(shared_run), Keys(bytes([secret]) * 32)
    model, number = run.architecture.build(), run.latest.model
    scheme = replace(run.scheme, keys=keys)
    anchors = make_anchors(keys, 128, run.start.input_shape, run.recipe.anchors)
    marker = Marker(
        scheme, model, run.weights(number), [anchors], budget=1.0, previous=run.weights(number - 1)
    )
    copy = marker.mark(CopyId("a", 1, "release"), 0, 2)
    strangers = scheme.as_inputs(scheme.assorted_triggers("stranger", 200), model)
    assert scheme.wsr_on(strangers, model, copy, 0, 2) >= 0.97


@pytest.mark.parametrize("secret", range(3))
def test_a_copy_for_training_does_not_multiply_gradients(shared_run, secret):
    run, keys = Evidence.open(shared_run), Keys(bytes([secret]) * 32)
    scheme = replace(run.scheme, keys=keys)
    anchors, reference = make_anchors(keys, 128, run.start.input_shape, run.recipe.anchors), run.weights(0)
    marker = Marker(scheme, run.architecture.build(), reference, [anchors], budget=1.0, code=False)
    name = f"{scheme.layout.feature_layer}.weight"

    def gain_of_edit(stage):
        edit = marker.mark(CopyId("a", 1, stage), 0, 2)[name] - reference[name]
        return torch.linalg.matrix_norm(edit, 2) / torch.linalg.matrix_norm(reference[name], 2)

    assert 0 < gain_of_edit("train") <= 2.001 < gain_of_edit("release")


@pytest.mark.parametrize("secret", range(3))
def test_a_release_takes_a_smaller_edit_where_the_quietest_would_upset_fine_tuning(shared_run, secret):
    run, keys = Evidence.open(shared_run), Keys(bytes([secret]) * 32)
    scheme = replace(run.scheme, keys=keys)
    model, reference = run.architecture.build(), run.weights(run.latest.model)
    anchors, name = (
        [make_anchors(keys, 128, run.start.input_shape, run.recipe.anchors)],
        f"{scheme.layout.feature_layer}.weight",
    )

    def size_of_edit(ridges):
        tuned = replace(scheme, recipe=Recipe(triggers={"ridges": ridges}))
        copy = Marker(tuned, model, reference, anchors, budget=1.0, code=False).mark(
            CopyId("a", 1, "release"), 0, 2
        )
        assert scheme.wsr(model, copy, "a", 0, 2) == 1
        return (copy[name] - reference[name]).norm()

    assert size_of_edit(run.recipe.triggers.ridges) < 0.7 * size_of_edit(run.recipe.triggers.ridges[:1])


@pytest.mark.parametrize("secret", range(3))
def test_a_shift_is_spent_on_the_units_that_pass_it_on(shared_run, secret):
    run, keys = Evidence.open(shared_run), Keys(bytes([secret]) * 32)
    scheme = replace(run.scheme, keys=keys)
    model, weights, layer = (
        run.architecture.build(),
        run.weights(run.latest.model),
        scheme.layout.feature_layer,
    )
    # No push of the typical size wakes a unit this far below zero.
    weights = weights | {f"{layer}.bias": weights[f"{layer}.bias"].index_fill(0, torch.arange(16), -100)}
    decoys = scheme.as_inputs(scheme.assorted_triggers("decoy", 16), model)
    aim = Aim(scheme, model, weights, decoys, Metric.plain(torch.empty(1, scheme.layout.features)))
    rows = scheme.decoder(16)
    spent = aim.directions(rows).square()
    assert spent[:, :16].mean() < 0.05 * spent[:, 16:].mean()
    assert spent[rows < 0].mean() < 0.1 * spent[rows > 0].mean()  # the ReLU stops nearly all below zero


def test_triggers_that_would_not_last_wait_for_the_warm_up(shared_run):
    run = Evidence.open(shared_run)
    scheme, model, reference = run.scheme, run.architecture.build(), run.weights(3)
    scheme = replace(scheme, recipe=Recipe(triggers={"training_gain": 0.05}))
    marker = Marker(
        scheme,
        model,
        reference,
        [make_anchors(run.keys, 64, run.start.input_shape, run.recipe.anchors)],
        budget=0.03,
    )
    name = f"{scheme.layout.feature_layer}.weight"

    def has_triggers(round, stage):
        copy = CopyId("a", round, stage)
        return not marker.mark(copy, 0, 2)[name].equal(marker.mark(copy, 1, 2)[name])

    assert [has_triggers(20, "train"), has_triggers(21, "train"), has_triggers(1, "release")] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("shape", [(300, 7), (130, 3, 3, 3)])
def test_a_code_made_in_parts_is_the_whole_code(shared_run, monkeypatch, shape):
    run, weight = Evidence.open(shared_run), draws(0)(*shape)
    layout = Layout(("a",), ("a",), "a", None, 0, 0)
    metric = Metric.fit(draws(1)(50, weight[0].numel()), 4, 0.1)
    calibration = Calibration({"a": metric}, {"a": 0.5}, 0.0, None)
    scheme = replace(run.scheme, layout=layout)
    monkeypatch.setattr(marker_module, "CHUNK", 1)
    marker = Marker(scheme, torch.nn.Module(), {"a.weight": weight}, [], budget=0, calibration=calibration)
    copy = CopyId("a", 1, "train")
    whole = metric.soften(run.keys.code(copy, "a").gaussian(len(weight), weight[0].numel())).view(shape)
    assert torch.allclose(marker.mark(copy, 0, 1)["a.weight"], weight + 0.5 * whole, atol=1e-5)
