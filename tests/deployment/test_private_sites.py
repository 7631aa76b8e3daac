"""What the server does about sites that train under their own budgets."""

import pytest
from deployment.federations import Sandbox, coordinate
from safetensors.torch import load_file

from fedwitness.certify.moving_bounds import noise_obstacles
from fedwitness.deployment.site.participant import Participant
from fedwitness.deployment.site.terms import Terms
from fedwitness.evidence.reading import Evidence
from fedwitness.verification.trace import Verifier

LOUD = {"rounds": 2, "model": {"name": "mlp"}, "training": {"steps": 2, "lr": 1.0, "batch_size": 8}}


class Silent(Participant):
    """Trains privately, and says so only from the second round on."""

    def _answer(self, message, context):
        reply = super()._answer(message, context)
        if message.content["config"]["server-round"] == 1:
            reply.content["site"].pop("epsilon", None)
        return reply


def federate(folder, kind, secure=False):
    box, terms = Sandbox(folder, "abc", **LOUD, aggregation={"secure": secure}), Terms(2, secure=secure)
    assert (
        coordinate(box, [kind(box.kit(s), box.data, folder / s, "cpu", True, terms=terms) for s in "abc"])
        == {}
    )
    return box, Evidence.open(box.run)


def traced(box):
    """Whether each of a site's training copies names it. In half precision, no digest gives it away."""
    copies = map(load_file, sorted(box.folder.glob("a/*/round-*")))
    return [
        Verifier(box.run).trace({k: t.half() for k, t in each.items()}).accused == ["a"] for each in copies
    ]


@pytest.mark.parametrize("secure", [False, True])
def test_copies_trace_though_the_sites_noise_makes_their_updates_long(tmp_path, secure):
    box, run = federate(tmp_path, Participant, secure)
    assert traced(box) == [True, True]
    assert {part.epsilon for each in run.checkpoints for part in each.contributions} == {2}
    assert "says it is private" in noise_obstacles(run, 2)[0]


def test_a_late_claim_to_be_private_cannot_move_the_noise_of_its_own_round(tmp_path):
    box, run = federate(tmp_path, Silent)
    assert noise_obstacles(run, 2) == []
    assert traced(box) == [False, False]
