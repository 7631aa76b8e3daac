import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from manual import run_script
from models.zoo import llama
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from fedwitness.evidence.reading import Evidence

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


def test_the_lora_example_releases_an_adapter_that_traces(tmp_path, cli):
    app, out, base = shutil.copytree(EXAMPLES / "lora", tmp_path / "app"), tmp_path / "out", tmp_path / "base"
    model, words = llama(), Tokenizer(models.WordLevel(unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.WordLevelTrainer(vocab_size=model.config.vocab_size, special_tokens=["?"])
    words.train_from_iterator(topics.values(), trainer)
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(base)
    model.save_pretrained(base)

    _run_and_remove(app, out, "--model", base)

    assert cli("release", out / "run", "--client", "client-1", "--out", out / "adapter").code == 0
    released, trained = (
        cli("trace", out / leak, "--run", out / "run", "--json") for leak in ("adapter", "site-2")
    )
    assert json.loads(released.out)["accused"] == ["client-1"]
    # Training can reveal all of so small a code, so the site's own adapter is recognised but may name nobody.
    assert json.loads(trained.out)["accused"] in ([], ["client-2"])
    assert "adapters on 14" in trained.out


def _run_and_remove(app, *arguments):
    run_script(app / "run.py", *arguments)
    shutil.rmtree(app)  # the run must stand alone


def _client_side(app, api):
    return [(app / name).read_text() for name in ("task.py", f"{api}_client.py")]
