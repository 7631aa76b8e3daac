"""The public port as a network sees it: floods, renewals, IPv6 and proxies."""

import socket
import ssl
from contextlib import ExitStack, contextmanager
from http.client import HTTPSConnection

import pytest
from deployment.federations import Sandbox

from fedwitness.deployment.common.address import Address
from fedwitness.deployment.common.probe import HELLO, Hello, Problem, credentials, greet, trusting
from fedwitness.deployment.common.roster import LiveRoster
from fedwitness.deployment.coordinator import connections
from fedwitness.deployment.coordinator.gate import Gate
from fedwitness.deployment.coordinator.link import Link
from fedwitness.deployment.coordinator.serving import listen_address, public_port
from fedwitness.deployment.provisioning.folder import provision
from fedwitness.deployment.site.supernode import free_port


@pytest.fixture
def box(tmp_path):
    return Sandbox(tmp_path, model={"name": "softmax"})


@contextmanager
def listening(box, address=None):
    gate = Gate(
        Link(LiveRoster(box.federation), box.folder), None, int, lambda _: Hello(outline="", delivered=False)
    )
    with public_port(gate, box.federation, address or Address.parse(box.address)):
        yield


def test_a_flood_of_idle_connections_closes_its_own_and_not_a_sites(box, monkeypatch):
    monkeypatch.setattr(connections, "MOST_STRANGERS", 5)
    kit = box.kit("a")
    with listening(box), ExitStack() as stack:
        site = HTTPSConnection(*kit.address, context=trusting(kit.authority))
        stack.callback(site.close)

        def hello():
            site.request("POST", HELLO, headers=credentials(kit))
            return site.getresponse().read()

        first = hello()
        flood = [stack.enter_context(socket.create_connection(kit.address, 60)) for _ in range(20)]
        assert [each.recv(1) for each in flood[:15]] == [b""] * 15
        assert hello() == first and greet(box.kit("b"))


def test_a_new_certificate_takes_effect_without_a_restart(box):
    kit = box.kit("a")

    def shake_hands():
        with socket.create_connection(kit.address) as plain:
            trusting(kit.authority).wrap_socket(plain, server_hostname="new.example").close()

    with listening(box):
        with pytest.raises(ssl.SSLCertVerificationError):
            shake_hands()
        provision(box.settings, box.federation, aliases=["new.example"])
        shake_hands()
        (box.federation / "server/server.crt").write_text("half written")
        assert greet(kit)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_a_named_server_listens_on_both_protocols(box):
    provision(box.settings, box.federation, aliases=["fl.example"])
    assert listen_address(LiveRoster(box.federation), None).host == "::"


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks4"])
def test_a_proxy_that_fails_is_named_without_its_password(box, monkeypatch, scheme):
    monkeypatch.setenv("no_proxy", "")
    for name in ("https_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"{scheme}://me:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(Problem, match="ALL_PROXY") as caught:
        greet(box.kit("a"))
    assert "hunter2" not in str(caught.value)
