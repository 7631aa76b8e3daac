"""Everything that reaches a ClientApp, caught at its door and compared with the server's own files."""

import base64
import pickle

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from flwr.clientapp import ClientApp
from runs import small_settings
from server.wrapped import federate

from fedwitness.evidence import paths
from fedwitness.evidence.reading import Evidence
from fedwitness.flower.records import from_record
from fedwitness.simulation.simulate import simulate
from fedwitness.simulation.sites import SimulatedSites
from fedwitness.tensors import digest, norm

ROUNDS = 3


def stepping(client, state):
    return state | {"6.bias": state["6.bias"] + 0.1}, 10


@pytest.fixture
def watch(monkeypatch):
    """Runs a federation. Gives its evidence, each (stage, tensors) received, and all the bytes seen."""
    received, seen, handle, find_site = [], [], ClientApp.__call__, SimulatedSites.__call__

    def at_the_door(app, message, context):
        seen.append(pickle.dumps((message, context)))
        for record in message.content.array_records.values():
            received.append((message.metadata.message_type, list(from_record(record).values())))
        return handle(app, message, context)

    def in_the_worker(sites, context):
        if sites._model is None:
            seen.append(pickle.dumps(sites))
        return find_site(sites, context)

    monkeypatch.setattr(ClientApp, "__call__", at_the_door)
    monkeypatch.setattr(SimulatedSites, "__call__", in_the_worker)

    def run(api, folder, **watermark):
        if api == "simulate":
            changes = {"clients": {"evaluate": True}, "data": {"train_limit": 200}, "watermark": watermark}
            simulate(small_settings(rounds=ROUNDS, **changes), folder)
        else:
            settings = {"watermark": watermark}
            federate(api, folder, stepping, rounds=ROUNDS, fraction_evaluate=1.0, settings=settings)
        evidence = Evidence.open(folder)
        named = [(stage, dict(zip(evidence.start.tensors, each, strict=True))) for stage, each in received]
        return evidence, named, b"".join(seen)

    return run


def unmarked(evidence, received):
    """The stages of the copies that lie within rounding of any model that the server ever held."""
    models = [evidence.weights(checkpoint.model) for checkpoint in evidence.checkpoints]
    return [
        stage
        for stage, state in received
        if any(norm(state[n] - model[n] for n in evidence.start.trainable) < 1e-3 for model in models)
    ]


@pytest.mark.parametrize("api", ["simulate", "message", "classic"])
def test_no_unmarked_weights_and_no_secret_reach_a_client(api, watch, tmp_path):
    evidence, received, seen = watch(api, tmp_path)

    assert sorted(stage for stage, _ in received) == ["evaluate"] * 4 * ROUNDS + ["train"] * 4 * ROUNDS
    assert not unmarked(evidence, received)
    digests = [digest(state) for _, state in received]
    assert len(set(digests)) == len(digests)
    assert sorted(digests) == sorted(copy.digest for copy in evidence.copies if copy.marked)

    pem = (tmp_path / paths.SIGNING_KEY).read_bytes()
    sources = evidence.stored_tensors(paths.TRIGGER_MATERIAL)["sources"][0].numpy().tobytes()
    secrets = [evidence.keys.secret, load_pem_private_key(pem, None).private_bytes_raw(), sources]
    spellings = [spell(secret) for secret in secrets for spell in (bytes, base64.b64encode, _hex)]
    for spelling in [*spellings, pem.splitlines()[1], bytes(tmp_path)]:
        assert spelling not in seen


def test_the_watch_does_see_the_unmarked_copies_of_a_late_start(watch, tmp_path):
    evidence, received, _ = watch("simulate", tmp_path, start_round=2)
    assert sorted(unmarked(evidence, received)) == ["evaluate"] * 4 + ["train"] * 4


def _hex(secret):
    return secret.hex().encode()
