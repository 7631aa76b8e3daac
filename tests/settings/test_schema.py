import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwitness.errors import InputError
from fedwitness.settings import Settings, load_settings, parse_settings
from fedwitness.settings.schema import MAX_FILE_BYTES

CLEAN = """rounds = 4
[model]
factory = "net:make"
[data]
path = "../données/set.npz"
partition = "dirichlet"
alpha = 0.3
[training]
lr = 0.02
"""


def load(tmp_path, content):
    path = tmp_path / "config.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(path)


def test_paths_are_relative_to_the_file(tmp_path):
    settings = load(tmp_path, CLEAN)
    assert (settings.rounds, settings.data.alpha, settings.training.lr) == (4, 0.3, 0.02)
    assert settings.data.path == tmp_path.parent / "données" / "set.npz"
    assert settings.model.folder == tmp_path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("4", '"4"'),
        CLEAN.replace("4", "4.0"),
        CLEAN.replace("0.02", "2e-2").rstrip(),
    ],
    ids=["bom", "crlf", "quoted number", "whole float", "exponent"],
)
def test_a_file_as_people_save_it_reads_the_same(content, tmp_path):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


def test_every_mistake_is_reported_at_once(tmp_path):
    with pytest.raises(InputError) as raised:
        load(tmp_path, 'rounds = 0\n[traning]\n[clients]\ncuont = 3\n[training]\nlr = "fast"\n')
    mistakes = str(raised.value).splitlines()[1:]
    assert sorted(line.split(":")[0].strip() for line in mistakes) == [
        "clients.cuont",
        "rounds",
        "training.lr",
        "traning",
    ]
    assert "did you mean count?" in str(raised.value) and "did you mean training?" in str(raised.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[training]\nrounds = 3", "training.rounds: unknown key; it belongs at the top"),
        ("batch_size = 3", r"it belongs in \[training\]"),
        ("[training]\nBatch-Size = 3", r"did you mean batch_size\?"),
        ("clients = 10", r"must be a table, written \[clients\]"),
        ("rounds = true", "must be a number"),
        ("[training]\nlr = nan", "finite"),
        ("[clients]\nper_round = 1.0", "not a fraction"),
        ("[clients]\ncount = 2\nper_round = 3", "more than count"),
        ('[data]\nname = "mnist"\nalpha = 0.1', 'without partition = "dirichlet"'),
        ('[data]\nname = "mnist"\npath = "x"', "exactly one"),
        ('[data]\npath = "~nobody-by-this-name/x"', "cannot be resolved"),
        ('[model]\nname = "softmax"\nfactory = "a:b"', "not both"),
        ("rounds = 0,5", "not valid TOML.*line 1"),
        ("a = " + "[" * 5000, "not valid TOML"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("#" * (MAX_FILE_BYTES + 1), "the limit"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_is_named(content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent"):
        load_settings(tmp_path / "absent.toml")


def test_settings_survive_the_ledger(tmp_path):
    settings = load(tmp_path, CLEAN)
    assert parse_settings(json.loads(settings.model_dump_json())) == settings


KEYS = st.sampled_from(["name", "path", "count", "lr", "rule", "ood", "noise", "epsilon", "domains", "x"])
ATOMS = st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
VALUES = ATOMS | st.lists(ATOMS, max_size=2)


@given(st.dictionaries(st.sampled_from(list(Settings.model_fields)), VALUES | st.dictionaries(KEYS, VALUES)))
def test_any_table_is_accepted_or_explained(table):
    try:
        assert isinstance(parse_settings(table), Settings)
    except InputError as error:
        assert str(error).splitlines()[1].startswith("  ")
