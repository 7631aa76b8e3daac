"""Ordinary inputs as queries, and the code against distillation."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from runs import small_settings
from torch.func import functional_call

from fedwitness import InputError, Verifier, release, simulate, trace_endpoint
from fedwitness.data import as_inputs, load_dataset
from fedwitness.evidence.export import export
from fedwitness.evidence.recording import Recorder
from fedwitness.server.issuer import Issuer
from fedwitness.server.rules.table import rule_for
from fedwitness.server.training_round import TrainingRound
from fedwitness.verification.blackbox.students import LABEL, TAUGHT, surprises
from fedwitness.watermark.code.distillation import DistillationCode, Sample
from fedwitness.watermark.keys import Stream
from fedwitness.watermark.recipe import CURRENT
from fedwitness_benchmarks.students import taught

MARK = {"against_distillation": True, "distillation_strength": 0.03, "budget": 0.01}
# The pixels are this model's features, so even a briefly trained one has ample room for the code.
SETTINGS = small_settings(
    model={"name": "softmax"}, data={"train_limit": None, "test_limit": 1000}, watermark=MARK
)


def first(data, count):
    return replace(
        data, **{part: getattr(data, part)[:count] for part in ("x_train", "y_train", "domain_train")}
    )


def release_for_table(folder, x, y, model):
    np.savez(folder / "rows.npz", x=x, y=y)
    table = {"name": None, "size": None, "path": folder / "rows.npz", "train_limit": 600, "test_limit": None}
    run = simulate(
        small_settings(rounds=2, model={"name": model}, data=table, watermark=MARK), folder / "run"
    )
    return release(run, "client-3", folder / "leak.safetensors")


@pytest.fixture(scope="module")
def data():
    return load_dataset(SETTINGS.data)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return simulate(SETTINGS, tmp_path_factory.mktemp("taught") / "run", dataset=first(data, 1200))


@pytest.fixture(scope="module")
def copies(run):
    files = [release(run, f"client-{n}", run.parent / f"{n}.safetensors") for n in range(3)]
    return [safetensors.torch.load_file(file) for file in files]


@pytest.fixture(scope="module")
def verifier(run, copies):
    return Verifier(run)


def answering(verifier, state):
    def predict(images):
        return functional_call(verifier.model, state, as_inputs(torch.as_tensor(images))).softmax(1).detach()

    return predict


@pytest.fixture(scope="module")
def student(verifier, copies, data):
    images = data.x_train[1000:]
    model = taught("perceptron", images, answering(verifier, copies[1])(images), steps=500, seed=0)
    return lambda images: model(torch.from_numpy(images) / 255).softmax(1).round(decimals=3)


def test_a_student_of_another_architecture_names_its_teachers_holder(verifier, student, data):
    verdict = trace_endpoint(student, verifier, inputs=data.x_train[:1000].numpy())
    assert (verdict.accused, verdict.queries, TAUGHT in verdict.notes) == (["client-1"], 1000, True)
    assert (verdict.clients[0].layer, verdict.clients[0].basis) == (LABEL, "proved")


def test_an_export_reads_the_code_without_the_operators_inputs(run, copies, student, data, tmp_path):
    export(run, tmp_path / "export")
    assert not list(tmp_path.rglob("anchors*"))
    auditor = Verifier(tmp_path / "export", run / "public-key.pem")
    assert trace_endpoint(student, auditor, inputs=data.x_train[:1000]).accused == ["client-1"]


def test_clients_cannot_turn_their_own_codes_against_another(verifier, copies, data):
    unmarked = verifier.runs[0].weights(3)
    mirrored = {name: 3 * unmarked[name] - copies[0][name] - copies[2][name] for name in unmarked}
    for state in (unmarked, mirrored):
        verdict = trace_endpoint(answering(verifier, state), verifier, inputs=data.x_test[:100])
        assert (verdict.verdict, verdict.queries) == ("inconclusive", 100)


def test_only_a_release_that_training_never_saw_is_read(data, tmp_path):
    run = simulate(SETTINGS.model_copy(update={"rounds": 1}), tmp_path / "run", dataset=first(data, 64))
    with Recorder(run) as recorder:
        issuer = Issuer(recorder, recorder.architecture.build())
        released, round = issuer.issue("client-0", 1, "release"), TrainingRound(issuer, 2, rule_for(issuer))
        training = round.copy_for("client-0")
        head, amplitude = issuer.reference["head.weight"], recorder.amplitudes[1]["head"]
        round.accept("client-0", training | {"head.bias": training["head.bias"] + 1e-3}, 64)
        round.finish(lambda _: None)
    assert (training["head.weight"] - head).std() < 1.1 * amplitude < (released["head.weight"] - head).std()
    verifier = Verifier(run)
    verdict = trace_endpoint(answering(verifier, released), verifier, inputs=data.x_test[:200])
    assert verdict.clients[0].layer != "against distillation"
    assert any("took part again" in note for note in verdict.notes)


def test_the_command_takes_large_colour_pictures_and_asks_only_the_doubtful(run, copies, data, cli, tmp_path):
    large = data.x_train[:900, 0].numpy().repeat(2, 1).repeat(2, 2)
    np.savez(tmp_path / "inputs.npz", np.stack([large] * 3, -1))
    options = ["--inputs", tmp_path / "inputs.npz", "--queries", 600, "--json"]
    document = json.loads(cli("trace", run.parent / "2.safetensors", "--run", run, *options).out)
    assert (document["accused"], document["queries"]) == (["client-2"], 600)


def test_the_released_copy_still_traces_by_its_weights(verifier, copies):
    assert verifier.trace(copies[0]).accused == ["client-0"]


def test_a_table_classifier_is_asked_about_rows_as_they_are(tmp_path):
    draw = np.random.default_rng(0)
    x = draw.normal(size=(2500, 40)).astype(np.float32)
    leak = release_for_table(tmp_path, x, (x @ draw.normal(size=(40, 10))).argmax(1), "softmax")
    verdict = trace_endpoint(leak, tmp_path / "run", inputs=x[:1000])
    assert (verdict.accused, verdict.clients[0].layer) == (["client-3"], LABEL)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.zeros((5, 12, 12), np.uint8), "at least 32"),
        (np.full((40, 12, 12), np.nan), "NaN"),
        (np.zeros((40, 7)), "images are needed"),
        ([[1, 2], [3]], "one array"),
    ],
)
def test_unusable_inputs_are_refused_before_any_query(verifier, inputs, message):
    with pytest.raises(InputError, match=message):
        trace_endpoint(pytest.fail, verifier, inputs=inputs)


def test_a_run_without_inputs_like_the_data_is_refused(tmp_path):
    with pytest.raises(InputError, match="at least 200 inputs that resemble"):
        simulate(small_settings(data={"test_limit": 50}, watermark=MARK), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_model_with_little_room_for_the_code_says_so(tmp_path, caplog):
    x = np.random.default_rng(0).normal(size=(1200, 8)).astype(np.float32)
    release_for_table(tmp_path, x, x[:, 0] > 0, "mlp")
    assert "has little room in this model" in caplog.text


def made_up_sample(seed):
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(4000, 12, generator=generator)
    features = (coarse @ torch.randn(12, 30, generator=generator)).relu()
    return Sample(coarse, features, features @ torch.randn(30, 5, generator=generator) / 8)


@pytest.mark.parametrize("seed", range(3))
def test_the_strength_is_the_divergence_on_other_inputs(seed):
    sample = made_up_sample(seed)
    code, others = (
        DistillationCode(sample.rows(torch.arange(2000)), CURRENT.distillation),
        sample.rows(torch.arange(2000, 4000)),
    )
    plain = others.scores.log_softmax(1)
    changes = [code.change(Stream(bytes([key]) * 32), 0.004) for key in range(40)]
    marked = torch.stack([(others.scores + others.features @ each.T).log_softmax(1) for each in changes])
    assert float((plain.exp() * (plain - marked)).sum(2).mean()) == pytest.approx(0.004, rel=0.25)


@pytest.mark.parametrize("seed", range(3))
def test_a_copys_other_marks_are_taken_out_of_its_answers(seed):
    sample, generator = made_up_sample(seed), torch.Generator().manual_seed(seed + 9)
    mixing, head = (0.02 * torch.randn(30, width, generator=generator) for width in (30, 5))
    marked = Sample(
        sample.coarse, sample.features + sample.features @ mixing, sample.scores + sample.features @ head
    )
    code, key, others = (
        DistillationCode(sample.rows(slice(2000)), CURRENT.distillation),
        Stream(bytes(32)),
        slice(2000, None),
    )
    plain = code.change(key, 0.004)
    cancelling = code.change_for(marked.rows(slice(CURRENT.distillation.cancel_inputs)), key, 0.004)
    wanted = sample.scores + sample.features @ plain.T
    blurs = [
        (marked.scores + marked.features @ each.T - wanted)[others].norm() for each in (cancelling, plain)
    ]
    assert blurs[0] < 0.1 * blurs[1]


@pytest.mark.parametrize("sharpness", [0.25, 1, 4])
def test_a_change_of_temperature_is_no_surprise(sharpness):
    scores = made_up_sample(0).scores.double()
    assert (
        surprises((sharpness * scores).softmax(1), scores, CURRENT.distillation.temperature).abs().max()
        < 1e-6
    )
