"""Folders with secrets that lie in a Flower app stay out of the bundle that Flower itself builds."""

import io
import zipfile

import pytest
from flwr.cli.build import build_fab_from_disk
from runs import small_settings

from fedwitness import InputError, simulate
from fedwitness.evidence.export import export
from fedwitness.exclusions import keep_from_flower

pytestmark = pytest.mark.filterwarnings("ignore:GitWildMatchPattern")  # from Flower's bundler

PROJECT = """
[project]
name = "study"
version = "1.0.0"
[tool.flwr.app]
publisher = "example"
components = {serverapp = "apps:server", clientapp = "apps:client"}
"""


@pytest.fixture
def app(tmp_path):
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    (tmp_path / "apps.py").touch()
    return tmp_path


def bundled(app):
    names = zipfile.ZipFile(io.BytesIO(build_fab_from_disk(app))).namelist()
    return set(names) - {".info/CONTENT", "pyproject.toml"}


def test_a_run_and_an_export_are_left_out(app):
    (app / ".gitignore").write_text("private.py")
    (app / "private.py").touch()
    run = simulate(small_settings(rounds=1, data={"train_limit": 64}), app / "runs/first [a]")
    export(run, app / "audit")
    assert bundled(app) == {"apps.py"}
    assert (app / ".gitignore").read_text().count("runs/") == 1


def test_an_app_that_excludes_the_folder_itself_is_left_as_it_is(app):
    """Flower refuses a pattern of fab-exclude whose files .gitignore has taken."""
    (app / "pyproject.toml").write_text(f'{PROJECT}fab-exclude = ["runs/**"]')
    keep_from_flower(app / "runs/first")
    assert not (app / ".gitignore").exists()


def test_a_folder_that_cannot_be_left_out_is_refused(app):
    (app / ".gitignore").mkdir()
    with pytest.raises(InputError, match="lies in a Flower app's folder"):
        simulate(small_settings(), app / "run")
    assert not (app / "run").exists()
