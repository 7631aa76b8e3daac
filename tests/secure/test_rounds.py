"""A secure round gives the mean of a clear one, shows no update, and meets the conditions of the theorem."""

import math
import struct

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Error, Message, RecordDict
from runs import small_settings
from scipy.stats import chisquare
from secure.rounds import LOSS, MEAN, STEPS, VARIANCE, WEIGHT, changes, play

import fedwitness
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Disclosure, Drop
from fedwitness.flower import _internals as flower
from fedwitness.flower.records import from_record, to_record
from fedwitness.randomness import _seeded
from fedwitness.secure.masks import add_masks
from fedwitness.secure.messages import KEY, Mask, Revealed, text_in
from fedwitness.secure.mod import SecureMod
from fedwitness.secure.terms import PARAMETERS, SPAN, words_of
from fedwitness.server import secure_round, secure_sums
from fedwitness.tensors import norm

QUIET = {"noise": "off"}


def mean_of(changes, weights):
    return sum(w * change[WEIGHT] for change, w in zip(changes, weights, strict=True)) / sum(weights)


def failing(clients, at_step, in_round=1):
    def tamper(client, step, message, reply):
        if client in clients and step == at_step and message.metadata.group_id == str(in_round):
            return Message(Error(0, "gone"), reply_to=message)

    return tamper


def adding(offset, to_step="mask updates", by=0):
    """A hostile client, which adds `offset(words)` to its masked term."""

    def tamper(client, step, message, reply):
        if (client, step) == (by, to_step):
            term = from_record(reply.content[KEY])
            term[PARAMETERS] += offset(torch.zeros_like(term[PARAMETERS]))
            reply.content[KEY] = to_record(term)

    return tamper


def test_the_step_is_the_weighted_mean_of_the_updates_with_no_mark_in_it(tmp_path):
    given, claims = changes(4), [100, 200, 150, 120]
    for at, change in enumerate(given):
        change |= {MEAN: torch.full((64,), 0.5 + 0.01 * at), VARIANCE: torch.full((64,), -0.75)}
    played = play(tmp_path, given, claims, **QUIET)
    assert (played.copies[0][WEIGHT] - played.copies[1][WEIGHT]).std() > 1e-3
    assert played.step[WEIGHT].allclose(mean_of(given, claims), atol=1e-7)
    assert not played.step["3.weight"].any()
    assert played.step[MEAN].allclose(torch.tensor(0.5 + 0.01 * np.average(range(4), weights=claims)).float())
    assert played.step[VARIANCE].allclose(torch.tensor(-0.75)) and played.step["1.num_batches_tracked"] == 1
    assert played.round.means["metrics"]["loss"] == pytest.approx(
        LOSS * np.average([1, 2, 3, 4], weights=claims)
    )


def test_what_the_server_receives_from_one_site_is_uniform_noise(tmp_path):
    given = [{}, *changes(3)]  # the first site's term is all zeros
    played = play(tmp_path, given, weights="equal")
    for name in ("lengths", "updates"):
        term = {n: t.numpy() for n, t in from_record(played.said[0, f"mask {name}"][1].content[KEY]).items()}
        replies = (played.said[at, f"unmask {name}"][1].content for at in range(3))
        seed = flower.combine_shares([Revealed.model_validate_json(text_in(r)).shares[0] for r in replies])
        for _ in ("as it arrives", "without the mask that the server can take off"):
            every_byte = np.concatenate([each.view(np.uint8) for each in term.values()])
            assert chisquare(np.bincount(every_byte, minlength=256)).pvalue > 1e-9
            assert all(each.all() for each in term.values())
            add_masks(term, [], [seed])
    assert len(term) == 3  # the parameters, the statistics and the loss
    content = played.said[0, "train"][1].content
    assert list(content) == [KEY] and '"examples":null' in text_in(content)
    said = b"".join(
        flower.recorddict_to_proto(played.said[0, s][1].content).SerializeToString() for s in STEPS
    )
    assert struct.pack("<d", LOSS) not in said and str(LOSS)[:8].encode() not in said
    assert {(part.examples, part.norm) for part in played.run.latest.contributions} == {(None, None)}


@pytest.mark.parametrize("step", STEPS)
def test_sites_that_drop_out_at_any_step_leave_the_mean_of_the_others(tmp_path, step):
    given, claims = changes(5), [100, 110, 120, 130, 140]
    played = play(tmp_path, given, claims, failing({1, 4}, step), **QUIET)
    summed = [0, 1, 2, 3, 4] if step == STEPS[-1] else [0, 2, 3]
    assert played.summed == summed and len(played.run.of_kind(Drop)) == 5 - len(summed)
    expected = mean_of([given[at] for at in summed], [claims[at] for at in summed])
    assert played.step[WEIGHT].allclose(expected, atol=1e-7)


@pytest.mark.parametrize("step", STEPS)
def test_too_many_dropouts_cost_one_round_and_nothing_is_unmasked(tmp_path, step):
    asked = []

    def tamper(client, at_step, message, reply):
        asked.append((message.metadata.group_id, at_step))
        return failing({0, 1}, step)(client, at_step, message, reply)

    played = play(tmp_path, changes(4), tamper=tamper, rounds=2)
    assert [each.round for each in played.run.checkpoints] == [0, 2] and played.summed == [0, 1, 2, 3]
    assert {at_step for round, at_step in asked if round == "1"} == {*STEPS[: STEPS.index(step) + 1]}
    assert all(played.run.of_kind(Disclosure)[0].bits[f"client-{at}"] for at in range(4))


@pytest.mark.parametrize("size", [0.5, 1, 1000])
def test_mu_bounds_how_far_a_site_that_sends_its_mark_moves_the_round(tmp_path, size):
    others = changes(5)[1:]

    def own_mark(sign):
        def change(sent, unmarked):
            mark = sent[WEIGHT] - unmarked[WEIGHT]
            return {WEIGHT: sign * size * 0.5 * mark / mark.norm(), MEAN: sign * size * mark[:, 0]}

        return change

    def run(sign):
        with _seeded("the same keys and noise"):
            given = [own_mark(sign), *({**each, MEAN: each[WEIGHT][:, 0]} for each in others)]
            return play(tmp_path / str(sign), given)

    one, other = run(1), run(-1)
    noise = one.run.latest.noise
    apart = (one.step[WEIGHT] - other.step[WEIGHT]).norm() / noise
    apart_in_means = (one.step[MEAN] - other.step[MEAN]).norm() / one.round.noise._buffer_sigma(1)
    assert math.hypot(apart, apart_in_means) <= 2 * one.mu(0) == 2 * one.mu(1)
    assert one.run.latest.contributions[0].clip < 0.8  # one site's length does not raise it far over 0.5
    if size == 1000:  # and the bound is tight
        assert math.hypot(apart, apart_in_means) > 1.99 * one.mu(0)


@pytest.mark.parametrize("seed", range(20))
def test_rounding_never_carries_a_term_past_its_bound(seed):
    generator = torch.Generator().manual_seed(seed)
    block = torch.randn(1 + seed**3, generator=generator) * 10.0 ** (seed - 10)
    clip = norm([block]) * (1 if seed % 2 else 0.3)
    bound = SPAN / (1 + seed % 3 * 1e6)
    order = Mask(sum="updates", sealed={}, clips={PARAMETERS: clip}, scales={PARAMETERS: bound / clip})
    words = words_of({PARAMETERS: block}, order)[PARAMETERS].tolist()
    assert (0.9 * bound) ** 2 < sum(word * word for word in words) <= bound**2


def test_a_hostile_site_cannot_make_the_sum_wrap_around(tmp_path):
    """At the edge of the range, the sign of an honest value would decide between the two extremes."""
    to_the_edge = adding(lambda words: words.index_fill_(0, torch.tensor([5]), 2**31 - 1))
    with pytest.raises(InputError, match="one broke the protocol"):
        play(tmp_path / "edge", changes(4), tamper=to_the_edge)
    within = play(tmp_path / "within", changes(4), tamper=adding(lambda words: words + 10**6), **QUIET)
    assert within.step[WEIGHT].norm() <= within.run.latest.update_clip


def test_forged_votes_raise_the_clip_only_a_few_times(tmp_path):
    same = changes(1) * 4
    level = math.ceil(8 * math.log2(same[0][WEIGHT].norm())) + 256

    def all_votes_raised(words):
        words[level], words[level + 80] = -4, 4
        return words

    def tamper(client, step, message, reply):
        if message.metadata.group_id == "2":
            adding(all_votes_raised, "mask lengths")(client, step, message, reply)

    first, second = play(tmp_path / "guessed", same, tamper=tamper, rounds=2).run.checkpoints[1:]
    assert second.update_clip == secure_round.MOST_RISE * first.update_clip
    with pytest.raises(InputError, match="one broke the protocol"):
        play(tmp_path / "missed", changes(4, 1), tamper=adding(all_votes_raised, "mask lengths"))


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("harm", ["empty", "cut", "another's"])
def test_a_malformed_answer_costs_only_its_site(tmp_path, step, harm):
    earlier = {}

    def tamper(client, at_step, message, reply):
        if (client, at_step) == (0, step):
            earlier.update(reply.content)
        if (client, at_step) != (3, step):
            return None
        if step.startswith("mask"):
            words = from_record(reply.content[KEY])
            broken = {"empty": {}, "cut": {n: t[1:] for n, t in words.items()}}
            reply.content[KEY] = to_record(broken.get(harm, words | {"stray": torch.zeros(1)}))
        elif harm == "cut":
            reply.content[KEY] = ConfigRecord({KEY: text_in(reply.content)[:-9]})
        else:
            reply.content = RecordDict(earlier if harm == "another's" else {})

    given = changes(4)
    played = play(tmp_path, given, tamper=tamper, **QUIET)
    count = 4 if step == STEPS[-1] else 3
    assert played.step[WEIGHT].allclose(mean_of(given[:count], [1] * count), atol=1e-7)


def test_a_large_round_is_summed_in_cohorts_and_a_hostile_site_spoils_only_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(secure_sums, "COHORT", 4)
    given = changes(8)
    whole = play(tmp_path / "whole", given, min_sites=2, **QUIET)
    assert whole.step[WEIGHT].allclose(mean_of(given, [1] * 8), atol=1e-7)
    half = play(tmp_path / "half", given, tamper=adding(lambda words: words + 2**30), min_sites=2, **QUIET)
    assert half.summed == [1, 3, 5, 7]
    assert half.step[WEIGHT].allclose(mean_of(given[1::2], [1] * 4), atol=1e-7)


def test_a_site_can_insist_on_secure_sums_and_on_their_size(tmp_path):
    def only_at(index, mod):
        def choose(message, context, app):
            is_there = context.node_config["partition-id"] == index
            return mod(message, context, app) if is_there else app(message, context)

        return [choose]

    clear = play(tmp_path / "clear", changes(4), mods=only_at(2, SecureMod()), secure=False)
    assert clear.summed == [0, 1, 3] and 2 not in clear.copies
    assert "only in secure sums" in clear.run.of_kind(Drop)[0].reason
    small = play(tmp_path / "small", changes(4), mods=only_at(2, SecureMod(min_sites=5)))
    assert small.summed == [0, 1, 3]
    with pytest.raises(InputError, match="gave no usable update"):
        play(tmp_path / "few", changes(5), None, failing({0, 1}, "mask updates"), only_at(2, SecureMod(4)))


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"aggregation": {"rule": "median"}}, "must see each update"),
        ({"aggregation": {"rule": "topagg"}}, "must see each update"),
        ({"aggregation": {"update_clip": "off"}}, "no range"),
        ({"clients": {"count": 2}}, "only 2 of the 3"),
        ({"clients": {"count": 9, "per_round": 2}}, "only 2 of the 3"),
        ({"clients": {"count": 8, "groups": 3}}, "only 2 of the 3"),
        ({"privacy": {"epsilon": 8}}, "hides whether a client took part"),
        ({"attack": {"kind": "dba", "round": 1}}, "clip themselves"),
    ],
)
def test_what_needs_single_updates_is_refused_with_the_settings(tables, reason):
    with pytest.raises(InputError, match=reason):
        small_settings(**tables | {"aggregation": {"secure": True} | tables.get("aggregation", {})})


def test_a_trained_checkpoint_names_its_site_and_the_global_model_nobody(tmp_path, monkeypatch):
    from fedwitness.client.site import Site

    held, train = {}, Site.train

    def keeping(site, state, number):
        held[site.name, number] = train(site, state, number)
        return held[site.name, number]

    monkeypatch.setattr(Site, "train", keeping)
    run = fedwitness.simulate(small_settings(aggregation={"secure": True}), tmp_path / "run")
    for number in (1, 3):
        verdict = fedwitness.trace(held["client-2", number], run)
        assert (verdict.accused, verdict.clients[0].basis) == (["client-2"], "proved")
        assert any("secure sums" in note for note in verdict.notes)
    assert not fedwitness.trace(run / "global.safetensors", run).accused
    (certificate,) = (
        each for each in fedwitness.certify_run(run).certificates if each.kind == "clipped-update"
    )
    assert not certificate.proved and any("secure sums" in each for each in certificate.obstacles)
