"""`--set` and `--vary`: values as users type them, merged into a configuration."""

import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwitness.errors import InputError
from fedwitness.settings import load_settings
from fedwitness.settings.changes import parse_changes, parse_choices

CONFIG = 'rounds = 4\n[data]\npath = "rows.npz"\n[training]\nlr = 0.5\nepochs = 2\n[attack]\nscale = 3\n'


@pytest.fixture
def changed(tmp_path):
    (tmp_path / "run.toml").write_text(CONFIG)
    return lambda *texts: load_settings(tmp_path / "run.toml", parse_changes(texts))


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        *[("3", 3), ("1e-3", 0.001), (".5", 0.5), ("true", True), ("[0, 1]", [0, 1]), ("{a = 1}", {"a": 1})],
        *[("median", "median"), ("mine:rule", "mine:rule"), ('"3"', "3"), ("a=b", "a=b"), ("", None)],
        *[("2024-01-02", "2024-01-02"), ("C:\\data", "C:\\data"), ("1\nrounds = 2", "1\nrounds = 2")],
    ],
)
def test_a_value_is_toml_or_else_text(typed, value):
    assert parse_changes([f"key = {typed}"]) == {"key": value}


TEXT = st.text("a,[]{}\"'= ", max_size=4)
VALUES = st.recursive(st.integers(-9, 9) | TEXT, lambda inner: st.lists(inner, max_size=3), max_leaves=5)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(VALUES, min_size=1, max_size=4, unique_by=repr))
def test_only_commas_between_values_divide_them(values):
    typed = ",".join(tomlkit.item(each).as_string() for each in values)
    assert parse_choices([f"key={typed}"]) == {"key": values}


def test_changes_are_merged_as_if_the_file_had_them(changed, tmp_path):
    result = changed("training.lr=0.1", "aggregation.rule=median", "data.path=other.npz", "rounds=")
    assert (result.training.lr, result.training.epochs, result.rounds) == (0.1, 2, 10)
    assert (result.aggregation.weights, result.data.path) == ("equal", tmp_path / "other.npz")
    assert changed("training={lr = 0.2}").training.epochs == 2
    assert changed("attack=").attack is None
    assert changed("attack.scale=").attack.scale == 1
    assert changed("attack=", "attack.scale=").attack is None
    assert changed("data.label=y", 'data.columns."a.b"=number').data.columns == {"a.b": "number"}


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("training.lrr=1", "as changed, cannot be used:\n  training.lrr: unknown key; did you mean lr?"),
        ("lr=1", r"it belongs in \[training\]"),
        ("training.lr=fast", "training.lr: input should be a valid number"),
        ("rounds.x=1", "rounds: input should be a valid integer"),
        ("training.lr", "takes KEY=VALUE"),
        ("training..lr=1", "is no key"),
        ("[a]#=1", "is no key"),
        ("a." * 40 + "a=1", "is no key"),
        ("attack.clients=[0, 1", "not a TOML value"),
        ("attack.clients=" + "[" * 5000, "not a TOML value"),
        ("a=" + "," * 10_000, "the limit"),
    ],
)
def test_mistakes_get_the_usual_messages(changed, typed, cause):
    with pytest.raises(InputError, match=cause):
        changed(typed)
