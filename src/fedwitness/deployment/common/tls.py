"""The federation's own certificate authority, and the server's certificate."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedwitness.deployment.common.address import Address
from fedwitness.errors import InputError
from fedwitness.files import write_atomically

AUTHORITY_LIFE = timedelta(days=3650)
SERVER_LIFE = timedelta(days=825)
RENEW_WITHIN = timedelta(days=90)
CLOCK_SLACK = timedelta(days=1)


def create_authority(certificate: Path, key_file: Path) -> None:
    """Write a new authority's certificate and key."""
    key = ec.generate_private_key(ec.SECP384R1())
    # A name of its own, so that a site with another federation's kit is told of an unknown issuer.
    name = _name(f"fedwitness authority {x509.random_serial_number() % 10**8:08}")
    builder = _builder(name, name, key, key, AUTHORITY_LIFE, authority=True)
    _write(builder.sign(key, hashes.SHA384()), certificate, key, key_file)


def issue_server_certificate(
    authority: Path, authority_key: Path, hosts: Iterable[str], certificate: Path, key_file: Path
) -> None:
    """Write a key for the server, and a certificate for `hosts` that the authority signs."""
    try:
        signer = serialization.load_pem_private_key(authority_key.read_bytes(), password=None)
    except (OSError, ValueError, TypeError):
        signer = None
    issuer = load_certificate(authority)
    if not isinstance(signer, ec.EllipticCurvePrivateKey) or signer.public_key() != issuer.public_key():
        raise InputError(
            f"A new server certificate needs the authority's key. Put it back at {authority_key}."
        )
    key = ec.generate_private_key(ec.SECP256R1())
    names = [x509.IPAddress(ip) if (ip := Address(host, 0).ip) else x509.DNSName(host) for host in hosts]
    builder = (
        _builder(_name("fedwitness server"), issuer.subject, key, signer, SERVER_LIFE, authority=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    _write(builder.sign(signer, hashes.SHA384()), certificate, key, key_file)


def load_certificate(path: Path) -> x509.Certificate:
    """Read a PEM certificate, or raise InputError."""
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the certificate {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not a certificate in PEM form.") from error


def time_left(certificate: x509.Certificate) -> timedelta:
    """Give the time until the certificate expires."""
    return certificate.not_valid_after_utc - datetime.now(UTC)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    life: timedelta,
    authority: bool,
) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - CLOCK_SLACK
    usage = x509.KeyUsage(
        digital_signature=not authority,
        key_cert_sign=authority,
        crl_sign=authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + life)
        .add_extension(x509.BasicConstraints(authority, 0 if authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )


def _write(
    certificate: x509.Certificate, path: Path, key: ec.EllipticCurvePrivateKey, key_file: Path
) -> None:
    pem = serialization.Encoding.PEM
    write_atomically(
        key_file, key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    write_atomically(path, certificate.public_bytes(pem))
