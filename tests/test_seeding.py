"""The suite's own seeding: a test's secrets follow from its name, whatever ran before it."""

import pytest

from fedwitness.randomness import _seeded, secret_bytes


@pytest.fixture(scope="session")
def session_secret():
    return secret_bytes(16)


def test_a_shared_fixture_has_its_own_stream_and_leaves_the_tests_alone(request):
    shared, own = request.getfixturevalue("session_secret"), secret_bytes(16)
    with _seeded(request.node.nodeid):
        assert own == secret_bytes(16)
    with _seeded(" session_secret 0"):
        assert shared == secret_bytes(16)
