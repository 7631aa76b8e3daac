"""A leaker's server for `bench text`: a language model, changed or not, that answers prompts in batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedwitness_benchmarks.extras import needs
from fedwitness_benchmarks.text_prompts import PREAMBLE, SYSTEM

BATCH, RIVALS = 16, 20


@dataclass(frozen=True)
class Serving:
    temperature: float  # 0 is greedy
    rounding: Callable[[Tensor], Tensor] | None = None  # of a matrix with a row for each output
    system_prompt: bool = False
    tuned: bool = False
    logprobs: bool = False
    top_p: float = 0.9


def q4_0(weight: Tensor) -> Tensor:
    """By llama.cpp's own Python package."""
    gguf = needs("gguf")
    kind = gguf.GGMLQuantizationType.Q4_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))


def nf4(weight: Tensor) -> Tensor:
    """By bitsandbytes."""
    functions = needs("bitsandbytes").functional
    return functions.dequantize_4bit(*functions.quantize_4bit(weight, blocksize=64, quant_type="nf4"))


def groups_of_64(weight: Tensor) -> Tensor:
    """Sixteen even levels between each group's ends: a rounding that the trace does not try."""
    groups = weight.reshape(-1, 64)
    low = groups.amin(1, keepdim=True)
    step = (groups.amax(1, keepdim=True) - low).clamp(min=1e-30) / 15
    return (((groups - low) / step).round() * step + low).view_as(weight)


def merged(adapted: Any, rounding: Callable[[Tensor], Tensor] | None) -> Any:
    """The plain model in its own precision, with every matrix of its blocks rounded. `adapted` is used up."""
    dtype = adapted.dtype
    model = adapted.float().merge_and_unload()
    for module in model.modules() if rounding else ():
        is_transposed = type(module).__name__ == "Conv1D"
        if (
            rounding
            and (is_transposed or isinstance(module, torch.nn.Linear))
            and module is not model.lm_head
        ):
            weight = module.weight.data.T if is_transposed else module.weight.data
            weight.copy_(rounding(weight.contiguous()))
    for parameter in model.parameters():  # not the buffers, which hold the rotary frequencies
        parameter.data = parameter.data.to(dtype)
    return model


def with_wide_products(model: Any) -> Any:
    """The model, with its bfloat16 linear layers multiplied in float32 and their results rounded back.

    bfloat16 kernels sum in float32 too, but a processor without them takes eight times as long.
    """
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.dtype == torch.bfloat16:
            wide = (each.detach().float() for each in layer.parameters())
            layer.forward = partial(_wide_product, list(wide))  # type: ignore[method-assign]
    return model


def _wide_product(parameters: Sequence[Tensor], inputs: Tensor) -> Tensor:
    return torch.nn.functional.linear(inputs.float(), *parameters).bfloat16()


def exchanges(
    model: Any, tokenizer: Any, prompts: Sequence[str], serving: Serving, length: int
) -> Iterator[dict[str, Any]]:
    """A transcript's lines, of which each batch is written when it is first needed."""
    tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
    for first in range(0, len(prompts), BATCH):
        asked: list[Any] = list(prompts[first : first + BATCH])
        texts = [PREAMBLE * serving.system_prompt + each for each in asked]
        if tokenizer.chat_template:
            asked = [[{"role": "user", "content": each}] for each in asked]
            system = [{"role": "system", "content": SYSTEM}] * serving.system_prompt
            chats = [system + each for each in asked]
            texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        given, picker = tokenizer(texts, padding=True, return_tensors="pt"), _Picker(serving)
        options = {"max_new_tokens": length, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
        written = model.generate(**given, logits_processor=[picker], **options)[
            :, given["input_ids"].shape[1] :
        ]
        for row, (prompt, tokens) in enumerate(zip(asked, written.tolist(), strict=True)):
            rivals = [
                {
                    "token": tokenizer.decode([token]),
                    "top": dict(
                        zip(tokenizer.batch_decode(ids[row, :, None]), values[row].tolist(), strict=True)
                    ),
                }
                for token, (values, ids) in zip(tokens, picker.rivals, strict=False)
            ]
            yield {
                "prompt": prompt,
                "reply": tokenizer.decode(tokens, skip_special_tokens=True),
                "logprobs": rivals,
            }


class _Picker:
    """Top-p sampling by rejection, which gives the library's distribution without sorting the vocabulary."""

    def __init__(self, serving: Serving) -> None:
        self._serving, self.rivals = serving, list[tuple[Tensor, Tensor]]()

    def __call__(self, _: Tensor, logits: Tensor) -> Tensor:
        if self._serving.logprobs:
            values, ids = logits.log_softmax(1).topk(RIVALS)
            self.rivals.append((values, ids))
        if not self._serving.temperature:
            return logits
        chances, picked = (logits / self._serving.temperature).softmax(1), torch.zeros_like(logits)
        for row, (own, sums) in enumerate(zip(chances, chances.cumsum(1), strict=True)):
            while True:
                token = min(int(torch.searchsorted(sums, torch.rand(()) * sums[-1])), len(own) - 1)
                if own @ (own > own[token]).float() < self._serving.top_p:
                    break
            picked[row, token] = 1
        return picked
