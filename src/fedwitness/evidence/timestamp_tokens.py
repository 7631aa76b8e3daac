"""RFC 3161's requests and responses. It is slow to import."""

import asyncio
import hashlib
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from typing import ClassVar

from asn1crypto import cms, core, tsp
from asn1crypto import x509 as asn1_x509
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pyhanko.sign.general import extract_certificate_info
from pyhanko.sign.validation.generic_cms import validate_tst_signed_data
from pyhanko.sign.validation.status import TimestampSignatureStatus
from pyhanko_certvalidator import ValidationContext
from pyhanko_certvalidator.policy_decl import DisallowWeakAlgorithmsPolicy

# As OpenSSL does, this takes the SHA-1 and the short keys that older authorities' chains have.
ALGORITHMS = DisallowWeakAlgorithmsPolicy(
    frozenset({"md2", "md5"}), rsa_key_size_threshold=1024, dsa_key_size_threshold=1024
)

# It logs a traceback for each refusal, and we raise the reason instead.
logging.getLogger("pyhanko").addHandler(logging.NullHandler())


class _Response(core.Sequence):
    """A refusal has no token, which asn1crypto's own class does not allow."""

    _fields: ClassVar = [("status", tsp.PKIStatusInfo), ("token", cms.ContentInfo, {"optional": True})]


def request_for(line: bytes, nonce: int) -> bytes:
    """Build the request for a timestamp on the line's SHA-256."""
    imprint = {"hash_algorithm": {"algorithm": "sha256"}, "hashed_message": hashlib.sha256(line).digest()}
    return tsp.TimeStampReq(
        {"version": 1, "message_imprint": imprint, "nonce": nonce, "cert_req": True}
    ).dump()


def examine(
    response: bytes, line: bytes, roots: list[x509.Certificate], nonce: int | None = None
) -> tuple[datetime, str]:
    """The time at which an authority stamped `line`, and its name. Raises ValueError with the reason.

    The signature is checked only if there are `roots`. No address is contacted.
    """
    with _failing_as("it is not an RFC 3161 response"):
        parsed = _Response.load(response, strict=True)
        status = parsed["status"]["status"].native
    if status not in ("granted", "granted_with_mods"):
        raise ValueError(f"the authority refused, with the status {status}")
    with _failing_as("it holds no timestamp with its signer's certificate"):
        signed = parsed["token"]["content"]
        facts = signed["encap_content_info"]["content"].parsed
        stamped, answers = facts["message_imprint"]["hashed_message"].native, facts["nonce"].native
        time, signer = facts["gen_time"].native, extract_certificate_info(signed).signer_cert
        name = x509.load_der_x509_certificate(signer.dump()).subject.rfc4514_string()
    if not isinstance(time, datetime) or time.tzinfo is None:
        raise ValueError("its time is not in UTC")
    if stamped != hashlib.sha256(line).digest():
        raise ValueError("it is for another line, or the ledger was rewritten since")
    if nonce is not None and answers != nonce:
        raise ValueError("it answers another request")
    if roots and (doubt := _doubt(signed, line, time, roots)):
        raise ValueError(f"the certificates that you gave do not vouch for it ({doubt})")
    return time, name


def _doubt(signed: cms.SignedData, line: bytes, time: datetime, roots: list[x509.Certificate]) -> str | None:
    """Why the token is not to be trusted, if so. Its certificates need to have been valid at `time` only."""
    with _failing_as("its signature cannot be checked"), ThreadPoolExecutor(1) as thread:
        trusted = [asn1_x509.Certificate.load(root.public_bytes(Encoding.DER)) for root in roots]
        context = ValidationContext(
            trusted, moment=time, allow_fetching=False, algorithm_usage_policy=ALGORITHMS
        )
        check = validate_tst_signed_data(signed, context, lambda name: hashlib.new(name, line).digest())
        # In a thread, since a notebook already runs an event loop.
        found = TimestampSignatureStatus(**thread.submit(asyncio.run, check).result())
    if not (found.intact and found.valid):
        return "its signature does not match"
    if not found.trusted:
        return "none of them certifies its signer as a timestamp authority at that time"
    if "extended_key_usage" not in found.signing_cert.critical_extensions:
        return "its signer's certificate is not for timestamps alone"
    return None


@contextmanager
def _failing_as(reason: str) -> Iterator[None]:
    try:
        yield
    except Exception:  # the parsers are lazy, and raise nearly anything on damaged bytes
        raise ValueError(reason) from None
