import tomllib
from pathlib import Path


def test_version_is_the_project_s(cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
    outcome = cli("--version")
    assert (outcome.code, outcome.out) == (0, f"fedwitness {project['project']['version']}\n")
