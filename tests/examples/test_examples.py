import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from fedwitness.evidence.reading import Evidence

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("api", ["message", "classic"])
def test_a_checkpoint_leaked_from_an_adopted_app_traces_to_its_site(api, tmp_path, monkeypatch, cli):
    app, out = shutil.copytree(EXAMPLES / "flower_apps", tmp_path / "app"), tmp_path / "out"
    assert not any(
        "import fedwitness" in text or "from fedwitness" in text for text in _client_side(app, api)
    )
    with monkeypatch.context() as patch:
        patch.syspath_prepend(app)
        patch.setattr(sys, "argv", ["run.py", api, str(out), "--backend", "inline", "--rounds", "2"])
        try:
            runpy.run_path(str(app / "run.py"))
        finally:
            for module in ("task", f"{api}_client", f"{api}_server"):
                sys.modules.pop(module, None)
    shutil.rmtree(app)  # the run must stand alone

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


def _client_side(app, api):
    return [(app / name).read_text() for name in ("task.py", f"{api}_client.py")]
