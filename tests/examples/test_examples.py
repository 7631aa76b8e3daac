import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from deployment.federations import deploy_app
from manual import run_script
from models.zoo import llama
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from fedwitness.evidence.reading import Evidence
from fedwitness_benchmarks.lab import DATA, open_lab

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("api", ["message", "classic"])
def test_a_checkpoint_leaked_from_an_adopted_app_traces_to_its_site(api, tmp_path, cli):
    app, out = shutil.copytree(EXAMPLES / "flower_apps", tmp_path / "app"), tmp_path / "out"
    assert not any(
        "import fedwitness" in text or "from fedwitness" in text for text in _client_side(app, api)
    )
    _run_and_remove(app, api, out, "--backend", "inline", "--rounds", 2)

    assert Evidence.open(out / "run").latest.round == 2
    traced = cli("trace", out / "site-2.pt", "--run", out / "run", "--json")
    assert traced.code == 0, traced.err
    assert json.loads(traced.out)["accused"] == ["client-2"]


def test_the_own_model_example_runs_and_its_release_traces(tmp_path, cli):
    config = shutil.copytree(EXAMPLES / "own_model", tmp_path / "example") / "config.toml"
    text = config.read_text().replace("rounds = 5", "rounds = 1")
    config.write_text(text + '[simulation]\nbackend = "inline"\n')
    run, leak = tmp_path / "run", tmp_path / "leak.safetensors"

    assert cli("simulate", config, "--out", run).code == 0
    assert cli("release", run, "--client", "client-5", "--out", leak).code == 0
    assert json.loads(cli("trace", leak, "--run", run, "--json").out)["accused"] == ["client-5"]


def _tiny_language_model(base):
    model, words = llama(), Tokenizer(models.WordLevel(unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.WordLevelTrainer(vocab_size=model.config.vocab_size, special_tokens=["?"])
    words.train_from_iterator(topics.values(), trainer)
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(base)
    model.save_pretrained(base)
    return str(base)


@pytest.mark.parametrize("example", ["classifier", "segmentation", "lora"])
def test_an_example_app_is_deployed_over_tls_as_it_is(example, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    config = {"model": _tiny_language_model(tmp_path), "bits": 4} if example == "lora" else {}
    app = {"path": str(EXAMPLES / example), "config": config}
    with open_lab({"rounds": 2, "app": app, "data": DATA | {"train_limit": 600}}, ["a", "b"]) as lab:
        audit = deploy_app(lab)
        assert audit["recorded"] == audit["receipts"] == audit["traced"] and not lab.entries("drop")
        assert lab.entries("checkpoint")[-1]["covered"]
        if example == "lora":
            adapter = next(lab.kit("b").glob("received/*/adapter"))
            assert json.loads(cli("trace", adapter, "--run", lab.run, "--json").out)["accused"] == ["b"]
        else:
            assert all(
                each["evaluation"] for each in json.loads(cli("status", lab.run, "--json").out)["history"]
            )


def _run_and_remove(app, *arguments):
    run_script(app / "run.py", *arguments)
    shutil.rmtree(app)  # the run must stand alone


def _client_side(app, api):
    return [(app / name).read_text() for name in ("task.py", f"{api}_client.py")]
