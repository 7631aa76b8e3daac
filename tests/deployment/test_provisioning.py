import json
import shutil
import stat
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwitness import read_table
from fedwitness.deployment.common import tls
from fedwitness.deployment.common.address import Address
from fedwitness.deployment.common.kit import Description, Kit
from fedwitness.deployment.common.roster import Roster
from fedwitness.deployment.common.task import Task
from fedwitness.deployment.site.node_state import NodeState
from fedwitness.encoding import Encoding
from fedwitness.errors import InputError

CONFIG = "[deployment]\ninput_shape = [1, 12, 12]\nclasses = 10\n"
FIXTURES = Path(__file__).parent / "format-1"


@pytest.fixture
def provision(cli, tmp_path):
    (tmp_path / "config.toml").write_text(CONFIG)
    return lambda *more: cli("provision", tmp_path / "config.toml", "--out", tmp_path / "fed", *more)


@pytest.fixture
def fed(provision, tmp_path):
    assert provision("--address", "fl.example.org", "--site", "a", "--site", "b").code == 0
    return tmp_path / "fed"


def files_of(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_a_kit_holds_its_own_key_and_nothing_of_the_server_or_other_sites(fed):
    assert files_of(fed / "kits/a").keys() == {
        "kit.json",
        "ca.crt",
        "encoding.json",
        "site.key",
        "site.key.pub",
    }
    a, b = (Kit.open(fed / "kits" / name) for name in "ab")
    assert (a.name, str(a.address)) == ("a", "fl.example.org:9443")
    assert a.description.public_key != b.description.public_key
    assert files_of(fed / "app").keys() == {"pyproject.toml"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in fed.rglob("*.key")} == {0o600}


def test_adding_a_site_changes_no_key_and_needs_no_authority_key(provision, fed):
    (fed / "ca.key").unlink()
    shutil.rmtree(fed / "kits/b")
    before = files_of(fed)
    assert provision("--site", "hôpital-c", "--site", "a").code == 0
    after = files_of(fed)
    assert [name for name in before if before[name] != after[name]] == ["server/federation.json"]
    assert Roster.read(fed / "server/federation.json").active == ["a", "b", "hôpital-c"]
    assert not (fed / "kits/b").exists()
    assert "authority's key" in provision("--alias", "10.0.0.5").err


def test_a_site_can_keep_its_private_key(cli, provision, fed, tmp_path):
    key, public = tmp_path / "own", tmp_path / "own.pub"
    made = cli("keygen", key)
    assert "never overwritten" in cli("keygen", key).err
    assert "should stay at its site" in provision("--site", f"c={key}").err
    public.write_bytes(b"\xef\xbb\xbf" + public.read_bytes().replace(b"\n", b" someone@site\r\n"))
    assert made.out.split()[-1] in provision("--site", f"c={public}").out
    assert files_of(fed / "kits/c").keys() == {"kit.json", "ca.crt", "encoding.json"}
    assert Kit.open(fed / "kits/c", key).name == "c"
    with pytest.raises(InputError, match="give it with --key"):
        Kit.open(fed / "kits/c")
    with pytest.raises(InputError, match="is not the key of c"):
        Kit.open(fed / "kits/c", fed / "kits/a/site.key")


def test_revoking_is_for_good_and_needs_no_working_configuration(provision, fed, tmp_path):
    (tmp_path / "config.toml").write_text("rounds = -1")
    assert provision("--revoke", "b").code == 0
    assert Roster.read(fed / "server/federation.json").active == ["a"]
    (tmp_path / "config.toml").write_text(CONFIG)
    assert "was revoked" in provision("--site", "b").err
    assert "belongs to b" in provision("--site", f"b2={fed}/kits/b/site.key.pub").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--site", "../x"], "cannot name a site"),
        (["--site", "c,d"], "one --site for each"),
        (["--site", "A"], "differ only in case"),
        (["--site", "c", "--site", "c"], "given twice"),
        (["--site", "a=FED/kits/b/site.key.pub"], "has another key"),
        (["--site", "c=FED/ca.crt"], "not an OpenSSH ECDSA public key"),
        (["--site", "c=FED/nothing"], "Cannot read the key"),
        (["--address", "0.0.0.0:9443"], "No site can connect"),
        (["--address", "9443"], "is not an address"),
        (["--address", "host:port"], "is not an address"),
        (["--revoke", "a", "--revoke", "aa"], "Nearest names: a"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(provision, fed, arguments, message):
    before = files_of(fed)
    outcome = provision(*(each.replace("FED", str(fed)) for each in arguments))
    assert (outcome.code, files_of(fed)) == (2, before)
    assert message in outcome.err


@pytest.mark.parametrize(
    ("config", "message"),
    [("", "deployment.input_shape"), (CONFIG + "[clients]\ngroups = 2\ngroup = 1", "One server runs all")],
)
def test_a_configuration_that_cannot_be_deployed_leaves_no_folder(provision, tmp_path, config, message):
    (tmp_path / "config.toml").write_text(config)
    assert message in provision("--address", "localhost", "--site", "a").err
    assert not (tmp_path / "fed").exists()


def test_a_certificate_near_its_end_is_renewed_under_the_same_authority(provision, fed, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tls, "SERVER_LIFE", timedelta(days=30))
        provision("--alias", "[::1]")
    authority = (fed / "kits/a/ca.crt").read_bytes()
    provision()
    renewed = tls.load_certificate(fed / "server/server.crt")
    renewed.verify_directly_issued_by(tls.load_certificate(fed / "kits/a/ca.crt"))
    assert tls.time_left(renewed).days > 800
    assert (fed / "kits/a/ca.crt").read_bytes() == authority


def test_a_kit_carries_the_users_model_code(provision, tmp_path):
    code = "from torch import nn\ndef make(): return nn.Sequential(nn.Flatten(), nn.Linear(144, 10))"
    (tmp_path / "kit_model.py").write_text(code)
    (tmp_path / "config.toml").write_text(CONFIG + '[model]\nfactory = "kit_model:make"')
    provision("--address", "localhost", "--site", "a")
    (tmp_path / "kit_model.py").unlink()
    moved = shutil.move(tmp_path / "fed/kits/a", tmp_path / "elsewhere")
    assert Task.of_site(Kit.open(moved)).model[1].in_features == 144
    assert str(tmp_path) not in (moved / "kit.json").read_text()


def test_a_model_that_imports_a_private_file_gets_no_kit(provision, tmp_path):
    code = "import login, torch.nn as nn\ndef make(): return nn.Sequential(nn.Flatten(), nn.Linear(144, 10))"
    for name, text in {"net.py": code, "login.py": "PASSWORD = 1", ".gitignore": "login.py"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "config.toml").write_text(CONFIG + '[model]\nfactory = "net:make"')
    outcome = provision("--address", "localhost", "--site", "a")
    assert (outcome.code, "'login.py'" in outcome.err, (tmp_path / "fed").exists()) == (2, True, False)


def test_files_of_format_2_still_read(tmp_path):
    folder = shutil.copytree(FIXTURES.with_name("format-2"), tmp_path / "kit")
    assert Description.read(folder / "kit.json").app == ["client.py", "pyproject.toml"]
    (tmp_path / "rows.csv").write_text("ward,age\nWest,65\n")
    assert read_table(tmp_path / "rows.csv", folder / "encoding.json").tolist() == [[1.5, 0, 0, 1, 0, 0]]
    assert Encoding.read(folder / "encoding.json").digest.startswith("bb125a2594c85ef3")
    with NodeState(folder).during(None) as state:
        assert state["count"]["n"] == 3


def test_files_of_format_1_still_read_and_newer_ones_ask_for_an_upgrade(tmp_path):
    assert Roster.read(FIXTURES / "federation.json").active == ["a", "b"]
    assert Description.read(FIXTURES / "kit.json").input_shape == (1, 12, 12)
    newer = json.loads((FIXTURES / "kit.json").read_bytes()) | {"format": 3}
    (tmp_path / "kit.json").write_text(json.dumps(newer))
    with pytest.raises(InputError, match="newer fedwitness"):
        Description.read(tmp_path / "kit.json")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" https://FL.Example.org:443/ ", "fl.example.org:443"),
        ("[::1]", "[::1]:9443"),
        ("10.0.0.1:1", "10.0.0.1:1"),
    ],
)
def test_addresses_as_people_type_them(typed, meant):
    assert str(Address.parse(typed)) == meant


@given(st.text("ab1.:[]/@-é \0#", max_size=12))
def test_an_address_is_refused_or_reads_back_as_itself(text):
    try:
        address = Address.parse(text)
    except InputError:
        return
    assert Address.parse(str(address)) == address
