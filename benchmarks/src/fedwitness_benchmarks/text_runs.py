"""The federations of `bench text`: three sites tune an adapter, and a hundred clients each get a release."""

import copy
import math
import shutil
from collections import Counter
from functools import cached_property, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import load_file
from torch import Tensor

from fedwitness import Verifier, release
from fedwitness.models.adapters import saved_name
from fedwitness.simulation.sites import client_name
from fedwitness.tensors import State
from fedwitness_benchmarks.extras import needs
from fedwitness_benchmarks.own_apps import OwnApp, federate_app
from fedwitness_benchmarks.own_tasks import next_token_loss

MODELS = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
TINY = "tiny"  # has random weights, and needs no download
REFERENCE = "\n".join(dict.fromkeys(topics.values()))  # Python's language reference
SITES, ROUNDS, WINDOW, ROWS = 3, 2, 32, 8  # the last two: the tokens of a row, and the rows of a site
KEPT_COPIES = 10  # the other clients' are only recorded


class Federation:
    """One model's run. It is made when it is first needed, and kept in `folder` for later measurements."""

    def __init__(self, name: str, folder: Path, clients: int) -> None:
        self.name, self.folder, self.clients = name, folder, clients

    @cached_property
    def tokenizer(self) -> Any:
        transformers = needs("transformers")
        if self.name != TINY:
            return transformers.AutoTokenizer.from_pretrained(MODELS[self.name])
        tokenizers, words = (
            needs("tokenizers"),
            [word for word, _ in Counter(REFERENCE.split()).most_common(254)],
        )
        vocabulary = {word: at for at, word in enumerate(["<end>", "<other>", *words])}
        splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<other>"))
        splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="<end>")

    def base(self) -> Any:
        """The public model, in the precision in which it is published."""
        transformers = needs("transformers")
        if self.name != TINY:
            return transformers.AutoModelForCausalLM.from_pretrained(MODELS[self.name], dtype="auto").eval()
        sizes = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
        }
        config = transformers.LlamaConfig(**sizes, vocab_size=256, initializer_range=0.15, eos_token_id=0)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return transformers.LlamaForCausalLM(config).eval()

    def rows_of(self, text: str) -> Tensor:
        """The text's tokens in rows, in a fixed random order."""
        tokens = torch.tensor(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        rows = tokens.unfold(0, WINDOW, WINDOW)
        return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]

    @cached_property
    def app(self) -> OwnApp:
        """LoRA of rank 8 on every linear layer but the head."""
        peft, base, count = needs("peft"), self.base(), SITES * ROWS
        lora = peft.LoraConfig(
            r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=base.config.model_type == "gpt2"
        )
        rows = self.rows_of(REFERENCE)
        data = (rows[:count],) * 2, (rows[count : 2 * count],) * 2, torch.arange(count).chunk(SITES)
        adam = partial(torch.optim.AdamW, lr=1e-3)
        return OwnApp(peft.get_peft_model(base, lora), *data, adam, _loss, _loss, math.exp, batch_size=2)

    @cached_property
    def run(self) -> Path:
        """The run folder, of default settings. Beside it are the first copies, and the run at one release."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            if not (run := self.folder / "run").exists():
                shutil.rmtree(unfinished := self.folder / "unfinished", ignore_errors=True)
                example = self.app.train[0][:2]
                federate_app(self.app, ROUNDS, 0, run=unfinished, example=example, settings={"device": "cpu"})
                for client in range(self.clients):
                    release(unfinished, client_name(client), self._copy_file(client), new_client=True)
                    if not client:
                        shutil.copytree(unfinished, self.folder / "one-release", dirs_exist_ok=True)
                unfinished.rename(run)
        return run

    @cached_property
    def verifier(self) -> Verifier:
        return Verifier(self.run, device="cpu")

    @cached_property
    def unmarked(self) -> State:
        evidence = self.verifier.runs[0]
        return {saved_name(name): tensor for name, tensor in evidence.weights(evidence.latest.model).items()}

    def released(self, client: int) -> State:
        assert self.run and client < KEPT_COPIES
        return load_file(self._copy_file(client))

    def holding(self, state: State) -> Any:
        """A new model with that adapter."""
        return self.app.holding(state, copy.deepcopy(self.app.model)).eval()

    def _copy_file(self, client: int) -> Path:
        return self.folder / f"{client_name(client) if client < KEPT_COPIES else 'other'}.safetensors"


def _loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return next_token_loss(logits.float(), tokens)
