"""Naming the copy that wrote a text, and naming nobody for text that no copy wrote."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import gguf
import pytest
import torch
from language_models import PROMPTS, WORDS, chat, serving, tokenizer, writer, written_by
from models.apps import federate
from models.zoo import bert, keywords, with_lora
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from reports.pages import read_page
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import fedwitness
from fedwitness.evidence.reading import Evidence
from fedwitness.theorem import threshold
from fedwitness.theorem.accounts import Accounts
from fedwitness.verification.statistics import exposure
from fedwitness.verification.text import reader
from fedwitness.watermark.keys import Keys

STRONG = {"watermark": {"release_budget": 0.5}}  # so that a thousand tokens do


@dataclass
class Tuned:
    folder: Path
    verifier: fedwitness.Verifier
    received: dict

    def copy_of(self, client):
        return PeftModel.from_pretrained(writer(), self.folder / client)

    def trace(self, lines, **options):
        return fedwitness.trace_text(lines, self.verifier, tokenizer=tokenizer(), **options)


def example():
    return {"input_ids": torch.randint(len(WORDS), (4, 12), generator=torch.Generator().manual_seed(0))}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    writer().save_pretrained(folder / "base"), tokenizer().save_pretrained(folder / "base")
    model = with_lora(AutoModelForCausalLM.from_pretrained(folder / "base"))
    sharing = get_peft_model_state_dict, set_peft_model_state_dict
    received, _ = federate(model, example(), folder / "run", *sharing, settings=STRONG)
    for client in ("client-0", "client-1", "client-2"):
        fedwitness.release(folder / "run", client, folder / client)
    return Tuned(folder, fedwitness.Verifier(folder / "run"), received)


@pytest.fixture(scope="module")
def leaked(tuned):
    return written_by(tuned.copy_of("client-1"), 96)


def saved(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_a_served_copy_is_named_and_its_transcript_repeats_the_verdict(
    tuned, leaked, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("\n".join(PROMPTS[: len(leaked)]))
    run = "--run", tuned.folder / "run", "--text", "--json"
    with serving(leaked) as server:
        asking = "trace", server.url, *run, "--served-model", "pip", "--prompts", "prompts.txt"
        first = cli(*asking, "--report", "report.html", "--header", "X-Team: hush")
        asked = len(server.requests)
        again = cli(*asking)
        assert len(server.requests) == asked < len(leaked)  # it stopped early, and then had all that it needs
    verdict = json.loads(first.out)
    assert (first.code, verdict["accused"], verdict["clients"][0]["basis"]) == (0, ["client-1"], "proved")
    assert (verdict["exchanges"], verdict["tokens"]) == (asked, 32 * asked)
    assert f"Read {verdict['tokens']:,} tokens" in first.err and again.out == first.out
    (transcript,) = tmp_path.glob("*.jsonl")
    offline = json.loads(cli("trace", transcript, *run).out)
    assert (offline["clients"], offline["curve"]) == (verdict["clients"], verdict["curve"])
    assert (
        offline["suspect"]["sha256"]
        == verdict["suspect"]["sha256"]
        == hashlib.sha256(transcript.read_bytes()).hexdigest()
    )
    page = read_page(tmp_path / "report.html")
    assert "tokens read" in page and "relay its text, replay it" in page and "hush" not in page


def test_pairs_and_a_folder_are_enough(tuned, leaked):
    pairs = [(line["prompt"][0]["content"], line["reply"]) for line in leaked]
    verdict = fedwitness.trace_text(pairs, tuned.folder / "run")
    assert verdict.accused == ["client-1"] and any("messages in a chat" in note for note in verdict.notes)
    lengths, scores = zip(*((p["tokens"], p["scores"]["client-1"]) for p in verdict.curve), strict=True)
    assert list(lengths) == sorted(set(lengths)) and (lengths[-1], scores[-1]) == (
        96 * 32,
        verdict.clients[0].score,
    )
    assert scores[0] < scores[-1]


@pytest.mark.parametrize("how", [{"temperature": 0}, {"as_chat": False}], ids=str)
def test_the_way_of_serving_need_not_be_known(tuned, how):
    assert tuned.trace(written_by(tuned.copy_of("client-2"), 96, **how), tokens=9000).accused == ["client-2"]


def test_a_steady_difference_does_not_drown_the_mark(tuned, monkeypatch):
    """The server favours some words, as under a system prompt. A plain sum of gradients scores far less."""
    model = tuned.copy_of("client-2")
    model.lm_head.register_forward_hook(
        lambda _, __, logits: logits + 2.0 * (torch.arange(len(WORDS)) % 3 == 0)
    )
    verdict = tuned.trace(lines := written_by(model, 40, rivals=10))
    monkeypatch.setattr(reader, "STEP_NATS", 1e-6)
    assert (
        verdict.accused == ["client-2"] and verdict.clients[0].score > tuned.trace(lines).clients[0].score + 1
    )


def test_log_probabilities_need_fewer_tokens(tuned):
    lines = written_by(tuned.copy_of("client-1"), 6, rivals=10)
    verdict, from_text = tuned.trace(lines), tuned.trace([(line["prompt"], line["reply"]) for line in lines])
    assert verdict.accused == ["client-1"] and verdict.clients[0].score > 2 * from_text.clients[0].score


def test_text_longer_than_the_context_is_read_whole(tuned):
    verdict = tuned.trace([(" ".join(PROMPTS[:40]), " w1 w2 w3 w5" * 50), ("", "w7 w8"), ("w1", "")])
    assert (verdict.tokens, verdict.exchanges, verdict.accused) == (201, 3, [])


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_the_base_model_s_text_names_nobody(tuned, cli, tmp_path, temperature):
    transcript = saved(tmp_path / "base.jsonl", written_by(writer(), temperature=temperature))
    outcome = cli("trace", transcript, "--run", tuned.folder / "run", "--text")
    assert outcome.code == 3 and "INCONCLUSIVE: the text" in outcome.out


def test_a_forger_who_pushes_away_from_its_own_copy_frames_nobody(tuned):
    """It knows the unmarked model too, and so takes its own code out many times over."""
    model, plain = tuned.copy_of("client-0"), tuned.verifier.runs[0].weights(2)
    model.load_state_dict({n: 3 * t - 2 * model.state_dict()[n] for n, t in plain.items()}, strict=False)
    verdict = tuned.trace(written_by(model, 32, rivals=10))
    assert verdict.accused == [] and verdict.clients[0].score < 4


def test_no_reading_depends_on_a_code_and_every_look_is_paid_for(tuned, monkeypatch):
    """With other codes in the run's place, the search is handed the very same vectors."""
    lines, scored, view_scores = written_by(writer(), 64), [], exposure.view_scores

    def watched(keys, copies, reading):
        scored.append((len(copies), torch.cat([layer.vector for layer in reading.values()])))
        return view_scores(keys, copies, reading)

    monkeypatch.setattr(exposure, "view_scores", watched)
    verdict, first = tuned.trace(lines, tokens=9000), scored.copy()
    scored.clear()
    monkeypatch.setattr(Keys, "code", lambda keys, copy, layer: keys.stream("other", copy.client, layer))
    assert tuned.trace(lines, tokens=9000).clients != verdict.clients
    assert all(torch.equal(ours, theirs) for (_, ours), (_, theirs) in zip(first, scored, strict=True))
    copies, looks = len(tuned.verifier.runs[0].copies), sum(mark <= 2048 for mark in threshold.TEXT_MARKS)
    assert sum(count for count, _ in first) == copies * looks
    assert verdict.tests == copies * (len(threshold.TEXT_MARKS) + threshold.TEXT_ENDS)
    assert threshold.TEXT_MARKS[-1] * 1.25 > threshold.MOST_TOKENS


def test_a_training_copy_pays_its_allowance(tuned):
    model = with_lora(writer())
    set_peft_model_state_dict(model, dict(tuned.received[2]))
    verdict = tuned.trace(written_by(model, 16, rivals=20))
    best, evidence = verdict.clients[0], tuned.verifier.runs[0]
    assert (verdict.accused, best.stage, best.round, best.basis) == (["client-2"], "train", 2, "proved")
    assert best.allowance >= Accounts(evidence).whole(evidence.entries[best.entry]).mu - 1e-3 > 0


def test_without_noise_a_training_copy_pays_the_measured_allowance(tmp_path):
    sharing = get_peft_model_state_dict, set_peft_model_state_dict
    model, settings = with_lora(writer()), {"aggregation": {"noise": 0}}
    received, _ = federate(model, example(), tmp_path / "run", *sharing, rounds=1, settings=settings)
    set_peft_model_state_dict(model, received[0])
    verdict = fedwitness.trace_text(written_by(model, 16, rivals=20), tmp_path / "run", tokenizer=tokenizer())
    assert (verdict.accused, verdict.clients[0].basis) == (["client-0"], "measured")
    assert verdict.clients[0].allowance > 0


def at_four_bits(model):
    kind = gguf.GGMLQuantizationType.Q4_0
    for name, weight in model.state_dict().items():
        if "_proj" in name and "lora_" not in name:
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    return model


@pytest.mark.parametrize("is_rounded", [False, True])
def test_the_text_before_a_change_of_reference_decides_it_and_still_counts(tuned, is_rounded):
    """Four steps of a copy's text, and then one of a rounded model without a mark."""
    copy, each = tuned.copy_of("client-1").merge_and_unload(), 8
    greedy = {"temperature": 0, "length": reader.STEP_TOKENS // each}
    lines = written_by(at_four_bits(copy) if is_rounded else copy, 4 * each, **greedy)
    lines += written_by(at_four_bits(writer()), 5 * each, **greedy)[-each:]
    verdict = tuned.trace(lines)
    assert verdict.notes[-1].endswith("Q4_0" if is_rounded else "not rounded")
    assert verdict.accused == ["client-1"]


def test_a_default_release_traces_from_its_greedy_text_at_four_bits(tmp_path):
    federate(with_lora(writer()), example(), tmp_path / "run", rounds=1)
    folder = fedwitness.release(tmp_path / "run", "client-1", tmp_path / "copy")
    merged, apart = (PeftModel.from_pretrained(writer(), folder) for _ in range(2))
    texts = [tokenizer().encode(line["reply"]) for line in written_by(merged, 32, temperature=1)]
    plain, marked = (each(torch.tensor(texts)).logits.log_softmax(2) for each in (writer(), merged))
    assert 0.004 < (plain.exp() * (plain - marked)).sum(2).mean() < 0.012
    verifier = fedwitness.Verifier(tmp_path / "run")
    for model, how in [(merged.merge_and_unload(), "1, rounded"), (apart, "1, on a base rounded")]:
        lines = written_by(at_four_bits(model), 64, temperature=0, length=48)
        verdict = fedwitness.trace_text(lines, verifier, tokenizer=tokenizer())
        assert verdict.accused == ["client-1"] and verdict.notes[-1].endswith(f"{how} as by llama.cpp's Q4_0")


def test_a_model_that_is_tuned_whole_is_traced(tmp_path):
    federate(model := writer(), example(), tmp_path / "run", rounds=1, settings=STRONG)
    model.load_state_dict(
        load_file(fedwitness.release(tmp_path / "run", "client-1", tmp_path / "a.safetensors"))
    )
    verdict = fedwitness.trace_text(written_by(model), tmp_path / "run", tokenizer=tokenizer())
    assert verdict.accused == ["client-1"]


def test_a_budget_of_the_operator_s_own_is_not_raised(tmp_path):
    federate(
        with_lora(writer()), example(), tmp_path / "run", rounds=1, settings={"watermark": {"budget": 0.02}}
    )
    fedwitness.release(tmp_path / "run", "client-1", tmp_path / "copy.safetensors")
    sent, *_, released = (each.mark_norm for each in Evidence.open(tmp_path / "run").copies)
    assert released < 1.5 * sent


def test_an_export_is_enough_but_its_recorded_name_is_never_fetched(tuned, leaked, cli, tmp_path):
    assert cli("export", tuned.folder / "run", "--out", tmp_path / "export").code == 0
    given = saved(tmp_path / "text.jsonl", leaked[:48]), "--text", "--run", tmp_path / "export"
    given += "--public-key", tuned.folder / "run" / "public-key.pem"
    moved = shutil.move(tuned.folder / "base", tmp_path / "moved")
    try:
        assert "it is not on this machine. Give --tokenizer" in cli("trace", *given).err
        assert "given to client-1" in cli("trace", *given, "--tokenizer", moved).out
    finally:
        shutil.move(moved, tuned.folder / "base")


def test_what_cannot_be_traced_is_refused(tuned, shared_run, tmp_path):
    with pytest.raises(fedwitness.InputError, match="Pair 2 cannot be read"):
        tuned.trace([("w1", "w2"), ("w1", 5)])
    with pytest.raises(fedwitness.InputError, match="no reply holds any"):
        tuned.trace([(chat("w1"), "")])
    with pytest.raises(fedwitness.InputError, match="not the model's"):
        larger = tokenizer()
        larger.add_tokens(["stranger"])
        fedwitness.trace_text([("w1", " stranger")], tuned.verifier, tokenizer=larger)
    federate(model := bert(), keywords(), tmp_path / "bert", rounds=1)
    for run in (shared_run, fedwitness.Verifier(tmp_path / "bert", model=model)):
        with pytest.raises(fedwitness.InputError, match="for language models"):
            fedwitness.trace_text([("w1", " w2 w3")], run, tokenizer=tokenizer())


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["a.jsonl"], "add --text"),
        (["http://127.0.0.1/v1"], "add --text"),
        (["http://127.0.0.1/v1", "--text"], "--served-model NAME and --prompts FILE"),
        (["a.jsonl", "--prompts", "b.txt"], "go with a server's address"),
        (["a.jsonl", "--text", "--bundle", "out"], "cannot be bundled"),
        (["a.jsonl", "--text", "--tokens", "0"], "budget must be"),
        (["a.jsonl", "--text"], "Cannot read a.jsonl"),
    ],
)
def test_slips_on_the_command_line(tuned, cli, arguments, advice):
    outcome = cli("trace", *arguments, "--run", tuned.folder / "run")
    assert outcome.code == 2 and advice in outcome.err
