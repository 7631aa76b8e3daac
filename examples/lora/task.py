"""Tuning a language model with LoRA, on Python's language reference. Nothing here knows of fedwitness."""

from pydoc_data.topics import topics

import torch
from flwr.app import Context
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

LENGTH, BATCH, STEPS = 64, 2, 4  # small enough for a CPU


def make_model(context: Context) -> nn.Module:
    name, bits = str(context.run_config["model"]), context.run_config["bits"]
    if bits == 32:
        base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    else:  # QLoRA
        packing = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
        base = AutoModelForCausalLM.from_pretrained(name, quantization_config=packing, device_map="cpu")
        base = prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
    return get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))


def tokens_of(text: str, context: Context) -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(str(context.run_config["model"]))
    return torch.tensor(tokenizer(text, verbose=False)["input_ids"]).unfold(0, LENGTH, LENGTH)


def train(model: nn.Module, context: Context) -> float:
    """Returns the mean loss."""
    site, sites = int(context.node_config["partition-id"]), int(context.node_config["num-partitions"])
    texts = tokens_of("\n".join(list(topics.values())[site::sites]), context)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    total = 0.0
    for batch in texts[torch.randperm(len(texts))[: BATCH * STEPS]].split(BATCH):
        optimizer.zero_grad()
        loss = model.train()(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / STEPS
