"""Sites and the server must train one model on one list of classes, or say that they do not."""

import shutil

import numpy as np
import pytest
from deployment.federations import PATIENCE, Sandbox, coordinate

from fedwitness.deployment.common.probe import Problem, check_outline
from fedwitness.deployment.common.task import Task
from fedwitness.deployment.coordinator import quorum, transfers
from fedwitness.deployment.provisioning.folder import provision
from fedwitness.deployment.site import recipient
from fedwitness.deployment.site.participant import Participant
from fedwitness.errors import InputError
from fedwitness.server import held_copies
from fedwitness.settings import parse_settings
from fedwitness.simulation.simulate import simulate

CODE = """from torch import nn
def make(): return nn.Sequential(nn.Flatten(), nn.Linear(144, 64), nn.ReLU(), nn.Linear(64, 10))
"""


def named_site(box, site, *names):
    x = np.random.default_rng(0).integers(0, 256, (8, 12, 12), np.uint8)
    np.savez(box.folder / f"{site}.npz", x=x, y=np.array(names * 4))
    return Participant(box.kit(site), box.folder / f"{site}.npz", box.folder / site, "cpu")


def without_data(folder, classes):
    box = Sandbox(folder)
    box.settings = parse_settings(
        {"rounds": 1, "deployment": {"input_shape": [1, 12, 12], "classes": classes}}
    )
    provision(box.settings, box.federation)
    return box


def test_sites_map_their_names_to_the_kits_list(tmp_path):
    box = without_data(tmp_path, ["normal", "pneumonia"])
    site = named_site(box, "a", "normal", "Pneumonia")
    assert site.site.data.y_train[:2].tolist() == [0, 1]
    assert coordinate(box, [site, named_site(box, "b", "NORMAL", "NORMAL")]) == {}


def test_a_kit_without_the_list_is_refused_if_its_site_sorts_the_names_otherwise(tmp_path):
    box = without_data(tmp_path, ["normal", "pneumonia"])
    (box.federation / "kits/a/encoding.json").unlink()
    server = Task.of_server(box.settings).outline
    check_outline(server, named_site(box, "a", "Normal", "Pneumonia").outline)
    with pytest.raises(Problem, match="other classes"):
        check_outline(server, named_site(box, "a", "normal", "Pneumonia").outline)


def test_a_server_without_the_list_stops_if_two_sites_differ(tmp_path):
    def sites():
        return [named_site(box, "a", "normal", "Pneumonia"), named_site(box, "b", "normal", "pneumonia")]

    box = without_data(tmp_path, 2)
    with pytest.raises(InputError, match="a and b name or order their classes differently"):
        coordinate(box, sites())
    deployment = box.settings.deployment.model_copy(update={"classes": ("normal", "pneumonia")})
    box.settings = box.settings.model_copy(update={"deployment": deployment})
    provision(box.settings, box.federation)
    assert coordinate(box, sites()) == {}


def test_edited_code_stops_a_site_and_a_resumed_simulation(tmp_path, monkeypatch):
    monkeypatch.setattr(quorum, "RETRY_SECONDS", 0)
    (tmp_path / "net.py").write_text(CODE)
    box = Sandbox(tmp_path, rounds=1, model={"factory": "net:make", "folder": tmp_path})
    simulate(box.settings, tmp_path / "trial")
    (tmp_path / "net.py").write_text("# a comment\n" + CODE)
    simulate(box.settings, tmp_path / "trial", resume=True)
    (tmp_path / "net.py").write_text(CODE.replace("ReLU", "Tanh"))
    with pytest.raises(InputError, match=r"another net\.py"):
        simulate(box.settings, tmp_path / "trial", resume=True)
    with pytest.raises(InputError, match="not the code that the server runs"):
        coordinate(box, [box.participant(site) for site in "ab"])


def test_a_kit_that_was_handed_over_is_made_again_only_when_it_changes(tmp_path):
    box = Sandbox(tmp_path)
    shutil.rmtree(kit := box.federation / "kits/a")
    provision(box.settings, box.federation)
    assert not kit.exists()
    provision(box.settings, box.federation, "localhost")
    assert {path.name for path in kit.iterdir()} == {"kit.json", "ca.crt", "encoding.json"}


def test_names_in_any_script_name_a_site(tmp_path):
    names = ["दिल्ली", "เชียงใหม่", "சென்னை"]
    box = Sandbox(tmp_path, names)
    assert [box.kit(name).name for name in names] == names


def test_a_full_disk_at_a_site_is_named_on_both_sides(tmp_path, monkeypatch):
    def write(path, content):
        with open("/dev/full", "wb", buffering=0) as full:  # noqa: PTH123
            full.write(content)

    monkeypatch.setattr(recipient, "write_atomically", write)
    box = Sandbox(tmp_path, "a", rounds=1)
    server, site = (
        box.start_server(),
        box.start_site(Participant(box.kit("a"), box.data, tmp_path / "a", "cpu")),
    )
    assert server.result(PATIENCE) == {"a": "error 2: the site's disk is full"}
    with pytest.raises(InputError, match=r"disk that holds .* is full"):
        site.result(PATIENCE)


def test_copies_and_replies_that_wait_on_the_disk_come_back_whole(tmp_path, monkeypatch):
    for module in (transfers, held_copies):
        monkeypatch.setattr(module, "IN_MEMORY_BYTES", 0)
    box = Sandbox(tmp_path, "a", rounds=2)
    server, site = box.start_server(), box.start_site(box.participant("a"))
    assert server.result(PATIENCE) == {} and site.result(PATIENCE)
    assert box.contributors() == [{"a"}] * 2
    box.check("a")
