"""docs/reference/run-folder.md, followed to the letter with none of our own code, gives what a run holds."""

import hashlib
import hmac
import json
import re
from pathlib import Path
from typing import get_args

import numpy as np
import safetensors.numpy
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from scipy.stats import norm

from fedwitness.evidence.entries import Entry, Linked
from fedwitness.watermark.keys import CopyId, Keys

PAGE = Path(__file__).parents[2] / "docs/reference/run-folder.md"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_every_kind_and_member_is_listed():
    rows = dict(re.findall(r"(?m)^\| `(\w+)` \|(.*)$", PAGE.read_text(encoding="utf-8")))
    for kind in get_args(Entry):
        members = kind.model_fields.keys() - Linked.model_fields.keys() - {"kind"}
        assert members <= set(re.findall(r"`(\w+)`", rows[kind.model_fields["kind"].default]))


def test_the_chain_the_head_and_the_digests(shared_run):
    key = load_pem_public_key((shared_run / "public-key.pem").read_bytes())
    lines = (shared_run / "ledger.jsonl").read_bytes().splitlines()
    seal = (shared_run / "ledger.head").read_bytes().splitlines()[0]
    for line in (*lines, seal):
        key.verify(bytes.fromhex(json.loads(line)["signature"]), re.sub(rb',"signature":"\w+"', b"", line))
    entries = list(map(json.loads, lines))
    assert [entry["previous"] for entry in entries] == ["", *map(sha256, lines[:-1])]
    assert (json.loads(seal)["entries"], json.loads(seal)["head"]) == (len(lines), sha256(lines[-1]))

    secret = bytes.fromhex((shared_run / "secrets/mark.key").read_text())
    assert entries[0]["key_commitment"] == sha256(b"fedwitness commitment 1\0" + secret)
    tensors = sorted(safetensors.numpy.load_file(shared_run / "global.safetensors").items())
    parts = [
        f"{name}\0{t.dtype}\0{','.join(map(str, t.shape))}\0".encode() + t.tobytes() for name, t in tensors
    ]
    assert entries[-1]["digest"] == sha256(b"".join(parts))


def test_a_copys_origin_key_and_code(shared_run):
    def compact(*values):
        return json.dumps(values, separators=(",", ":")).encode()

    entries = list(map(json.loads, (shared_run / "ledger.jsonl").read_bytes().splitlines()))
    start, model, strength, copy = (
        next(each for each in entries if each["kind"] == kind)
        for kind in ("start", "checkpoint", "strength", "copy")
    )
    fixed = (start[name] for name in ("layout", "interface", "tensors", "shapes", "frozen"))
    assert copy["origin"] == sha256(
        compact("fedwitness origin 1", *fixed, model["patches"], strength["amplitudes"])
    )
    secret = bytes.fromhex((shared_run / "secrets/mark.key").read_text())
    named = [copy[name] for name in ("client", "round", "stage", "origin")]
    key = hmac.digest(secret, compact("fedwitness keys 1", "copy key", *named), "sha256")
    assert copy["key_commitment"] == sha256(b"fedwitness copy commitment 1\0" + key)
    stream = hmac.digest(key, compact("fedwitness keys 1", "code", *named, "fc"), "sha256")
    assert Keys(secret).code(CopyId(*named), "fc").key == stream


def test_a_copys_code_in_format_1():
    secret, label = bytes(range(32)), rb'["fedwitness keys 1","code","h\u00f4pital",3,"train","fc"]'
    cipher = Cipher(algorithms.AES(hmac.digest(secret, label, "sha256")), modes.CTR(bytes(16)))
    slices = np.frombuffer(cipher.encryptor().update(bytes(4001)), np.uint8)
    means = -256 * np.diff(norm.pdf(norm.ppf(np.linspace(0, 1, 257))))
    expected = (np.trunc(means * 1e4) / 1e4).astype(np.float32)[slices]
    assert np.array_equal(Keys(secret).code(CopyId("hôpital", 3, "train"), "fc").gaussian(4001), expected)
