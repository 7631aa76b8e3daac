from importlib.metadata import EntryPoints

from fedwitness.cli.commands import bench


def test_without_the_benchmarks_the_command_says_how_to_install_them(cli, monkeypatch):
    monkeypatch.setattr(bench, "entry_points", lambda **_: EntryPoints())
    outcome = cli("bench", "main", "--size", "smoke")
    assert (outcome.code, "pip install -e . -e benchmarks" in outcome.err) == (2, True)
