"""A tiny language model with its tokenizer, and a server of OpenAI's API on loopback.

The server is written from the API's reference, without fedwitness's code.
"""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer
from itertools import product

import torch
from inference_server import Replying

WORDS = ["<end>", "<user>", "<assistant>", "<system>", *(f"w{n}" for n in range(92))]
TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}<assistant> "
PROMPTS = [f"w{a} w{b} w{(a * b + 5) % 92}" for a, b in product(range(7, 23), range(30, 42))]
CONTEXT = 64


def tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"▁{word}": at for at, word in enumerate(WORDS)}, "▁<end>"))
    words.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    words.decoder = decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE)


def writer():
    """A Llama with random weights, large enough that its next token depends on the text."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(
        **sizes, vocab_size=len(WORDS), max_position_embeddings=CONTEXT, initializer_range=0.15
    )
    config.bos_token_id = config.eos_token_id = None
    return LlamaForCausalLM(config).eval()


def chat(prompt):
    return [{"role": "user", "content": prompt}]


@torch.no_grad()
def written_by(model, count=48, *, temperature=0.8, as_chat=True, length=32, rivals=0):
    """Transcript lines for the first prompts. A temperature of 0 is greedy."""
    words, prompts = tokenizer(), [chat(each) if as_chat else each for each in PROMPTS[:count]]
    texts = [words.apply_chat_template(p, tokenize=False) if as_chat else p for p in prompts]
    given = words(texts, return_tensors="pt", return_token_type_ids=False)
    options = {"do_sample": True, "temperature": temperature, "top_p": 0.9, "top_k": 0} if temperature else {}
    torch.manual_seed(1)
    made = model.eval().generate(
        **given,
        max_new_tokens=length,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    values, ids = torch.stack(made.logits, 1).log_softmax(2).topk(rivals)
    lines = []
    for row, prompt in enumerate(prompts):
        pieces = [f" {WORDS[token]}" for token in made.sequences[row, -length:]]
        lines.append({"prompt": prompt, "reply": "".join(pieces)})
        if rivals:
            tops = (
                {f" {WORDS[t]}": p for t, p in zip(*each, strict=True)}
                for each in zip(ids[row].tolist(), values[row].tolist(), strict=True)
            )
            lines[-1]["logprobs"] = [
                {"token": piece, "top": top} for piece, top in zip(pieces, tops, strict=True)
            ]
    return lines


class Handler(Replying):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(self)
        with suppress(OSError):
            if mishap := self.server.mishaps.pop(len(self.server.requests), None):
                mishap(self)
            elif self.body["model"] != "pip":
                self.refuse(404, "The model does not exist.")
            elif self.path == "/v1/chat/completions":
                line = self.server.lines[self.body["messages"][-1]["content"]]
                tokens = [
                    {
                        "token": each["token"],
                        "logprob": each["top"].get(each["token"], -9999.0),
                        "bytes": None,
                        "top_logprobs": [
                            {"token": t, "logprob": p, "bytes": None} for t, p in each["top"].items()
                        ],
                    }
                    for each in line.get("logprobs", ())
                ]
                logprobs = {"content": tokens, "refusal": None} if self.body.get("logprobs") else None
                self.choose(message={"role": "assistant", "content": line["reply"]}, logprobs=logprobs)
            elif self.path == "/v1/completions":
                line = self.server.lines[self.body["prompt"]]
                tokens = line.get("logprobs", ())
                logprobs = {
                    "tokens": [t["token"] for t in tokens],
                    "top_logprobs": [t["top"] for t in tokens],
                }
                self.choose(text=line["reply"], logprobs=logprobs if self.body.get("logprobs") else None)
            else:
                self.refuse(404, "No such route.")

    def choose(self, **choice):
        self.reply({"id": "1", "model": "pip", "choices": [{"index": 0, "finish_reason": "length"} | choice]})

    def refuse(self, status, message, **headers):
        self.reply({"error": {"message": message, "type": "invalid_request_error"}}, status, **headers)


@contextmanager
def serving(lines):
    """Answers each line's prompt with its reply. `server.mishaps[n]` takes over the nth request."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        prompts = (p if isinstance(p := line["prompt"], str) else p[-1]["content"] for line in lines)
        server.lines, server.requests, server.mishaps = dict(zip(prompts, lines, strict=True)), [], {}
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
