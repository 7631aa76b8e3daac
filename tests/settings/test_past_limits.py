"""Small configurations that would take all memory or time."""

import pytest


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[deployment]\ninput_shape = [1, 28, 28]\nclasses = 1000000000", "2 to 100,000"),
        ("[deployment]\ninput_shape = [9, 99999, 99999]\nclasses = 2", "limit for one input"),
        ("[deployment]\ninput_shape = [1, 4000, 4000]\nclasses = 2", "parameters"),
        ("[model.name" + ".a" * 3000 + "]", "dotted parts"),
        ("a" + ' . "b.c"' * 100_000 + " = 1", "dotted parts"),
    ],
    ids=range(5),
)
def test_it_is_refused_with_the_limit(cli, tmp_path, text, cause):
    (tmp_path / "f.toml").write_text(text)
    result = cli(
        "provision", tmp_path / "f.toml", "--out", tmp_path / "fed", "--address", "localhost", "--site", "a"
    )
    assert result.code == 2 and cause in result.err
