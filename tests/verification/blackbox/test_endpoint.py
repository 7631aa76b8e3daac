import datetime
import gzip
import ipaddress
import ssl
import threading

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from inference_server import serving

from fedwitness.errors import InputError
from fedwitness.verification.blackbox import transport
from fedwitness.verification.blackbox.endpoint import Endpoint

SHAPE = (3, 2, 4)
IMAGES = np.random.default_rng(0).integers(0, 256, (5, *SHAPE), np.uint8)
TOKEN = "s3cret/T0ken"


def echo(pixels):
    """Its 24 class scores are the pixels as they arrived."""
    return {"scores": pixels.reshape(-1, 24)}


def query(url, **options):
    return Endpoint(url, **options).connect(SHAPE, 24, (0.0, 1.0))(IMAGES)


@pytest.fixture
def server():
    with serving(echo, [-1, *SHAPE]) as server:
        yield server


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    pauses = []
    monkeypatch.setattr(transport, "sleep", pauses.append)
    return pauses


@pytest.mark.parametrize(
    ("shape", "datatype", "expected", "requests"),
    [
        ([-1, 3, 2, 4], "FP32", IMAGES / 255, 1),
        ([-1, 3, -1, -1], "UINT8", IMAGES, 1),
        ([-1, 2, 4, 3], "UINT8", IMAGES.transpose(0, 2, 3, 1), 1),
        ([-1, 24], "FP64", IMAGES / 255, 1),
        ([2, 3, 2, 4], "FP32", IMAGES / 255, 3),
        ([3, 2, 4], "FP32", IMAGES / 255, 5),
        (None, None, IMAGES / 255, 1),
    ],
)
def test_images_are_sent_as_the_metadata_asks(shape, datatype, expected, requests):
    with serving(echo, shape, datatype) as server:
        np.testing.assert_allclose(query(server.url), expected.reshape(5, 24), atol=1e-7)
    assert len(server.requests) == 1 + requests


def test_an_input_range_of_its_own(server):
    np.testing.assert_allclose(query(server.url, input_range=(0, 255)), IMAGES.reshape(5, 24))


@pytest.mark.parametrize("ending", ["/", "/infer", "#docs"])
def test_addresses_as_people_paste_them(server, ending):
    assert query(server.url + ending).shape == (5, 24)


def test_scores_are_preferred_to_labels_unless_an_output_is_named(server):
    server.model = lambda x: {"name": np.array(["cat"] * 5), "label": np.array(list("01234"))} | echo(x)
    assert query(server.url).shape == (5, 24)
    assert query(server.url, output="label").ravel().tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(InputError, match="class names"):
        query(server.url, output="name")


@pytest.mark.parametrize(
    ("shape", "datatype", "cause"),
    [([-1, 3, 9, 9], "FP32", "shape"), ([-1, 1], "BYTES", "BYTES"), ([10**9, 24], "FP32", "batches")],
)
def test_inputs_that_we_cannot_supply(shape, datatype, cause):
    with serving(echo, shape, datatype) as server, pytest.raises(InputError, match=cause):
        query(server.url)


@pytest.mark.parametrize(
    "url",
    [
        "http://127.0.0.1/predict",
        "ftp://127.0.0.1/v2/models/net",
        "http:///v2/models/net",
        "http://127.0.0.1:99999/v2/models/net",
        f"http://me:{TOKEN[:6]}@127.0.0.1/v2/models/net",
        f"http://127.0.0.1/v2/models/net?key={TOKEN}",
    ],
)
def test_unusable_addresses_are_refused_and_not_repeated(url):
    with pytest.raises(InputError, match="address") as error:
        Endpoint(url)
    assert TOKEN[:6] not in str(error.value)


def test_passing_trouble_is_retried_with_growing_bounded_pauses(server, pauses):
    server.mishaps += [
        lambda request: request.reply({}, 503),
        lambda request: request.connection.close(),
        lambda request: request.reply({}, 429, Retry_After=86_400),
    ]
    assert query(server.url).shape == (5, 24)
    assert pauses == [0.25, 0.5, 30]


@pytest.mark.parametrize(("status", "attempts"), [(503, 3), (400, 1)])
def test_retries_end(server, status, attempts):
    server.mishaps += [lambda request: request.reply({"error": "no\x1b luck"}, status)] * 9
    with pytest.raises(InputError, match=f"status {status}.*luck"):
        query(server.url, retries=2)
    assert len(server.requests) == attempts


@pytest.mark.parametrize("opening", [b"", b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_a_silent_or_trickling_server_times_out(server, opening):
    done = threading.Event()

    def stall(request):
        request.wfile.write(opening)
        while not done.wait(0.02):
            request.wfile.write(opening[-1:])

    server.mishaps.append(stall)
    try:
        with pytest.raises(InputError, match=r"more than 0\.2 seconds"):
            query(server.url, timeout=0.2, retries=0)
    finally:
        done.set()


@pytest.mark.parametrize(
    ("content", "headers", "cause"),
    [
        (b"<html>", {}, "not JSON"),
        (b"[" * 100_000, {}, "not JSON"),
        (gzip.compress(b"{}"), {"Content_Encoding": "gzip"}, "not JSON"),
        (b" " * (17 << 20), {}, "larger than 16 MiB"),
        (b'{"predictions": []}', {}, "Open Inference Protocol. outputs"),
        (b'{"outputs": [{"name": "y", "data": [1, 2]}]}', {}, "None of the endpoint's outputs"),
    ],
    ids=range(6),
)
def test_unusable_replies(server, content, headers, cause):
    server.mishaps += [lambda request: request.metadata(), lambda request: request.reply(content, **headers)]
    with pytest.raises(InputError, match=cause):
        query(server.url)


def test_neither_a_redirect_nor_a_proxy_leads_elsewhere(server, monkeypatch):
    with serving(echo, [-1, *SHAPE]) as elsewhere:
        for variable in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{elsewhere.server_port}")
        for variable in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(variable, raising=False)
        server.mishaps.append(lambda request: request.reply({}, 307, Location=elsewhere.url))
        with pytest.raises(InputError, match="no redirect is followed"):
            query(server.url)
    assert not elsewhere.requests


def test_the_token_is_sent_but_never_shown(server, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", f"{TOKEN}\n")
    server.mishaps.append(lambda request: request.reply({"error": request.headers["Authorization"]}, 401))
    with pytest.raises(InputError, match=r"401.*Bearer \[token\]") as error:
        query(server.url, token_env="MY_TOKEN")
    assert server.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"
    assert TOKEN not in str(error.value)
    with pytest.raises(InputError, match="not set") as error:
        Endpoint(server.url, token_env=TOKEN)
    assert TOKEN not in str(error.value)


def test_a_token_goes_over_plain_http_to_this_machine_only(server, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    with pytest.raises(InputError, match="only over https"):  # making an Endpoint sends nothing
        Endpoint("http://models.invalid/v2/models/net", token_env="MY_TOKEN")


def test_https_checks_the_certificate(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (tmp_path / "ca.pem").write_bytes(certificate.public_bytes(pem))
    (tmp_path / "key.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    with serving(echo, [-1, *SHAPE], tls=tls) as server:
        with pytest.raises(InputError, match="certificate verify failed"):
            query(server.url, retries=0)
        assert query(server.url, ca_file=tmp_path / "ca.pem").shape == (5, 24)
