"""Rebuilding a Hugging Face model from a run's own files."""

import os
import subprocess
import sys

REBUILD = """
import json, sys
asked = []

def refuse(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        asked.append(arguments)
        raise OSError("no address may be contacted")

sys.addaudithook(refuse)
import torch
from fedwitness import InputError
from fedwitness.models import pretrained

config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 16}
try:
    state = {"transformer.wte.weight": torch.zeros(16, 8)}
    pretrained.build(json.dumps(config).encode(), b'{"target_modules": ["c_attn"]}', state)
except InputError:  # for the tensors that are left out, once PEFT has loaded
    print("bitsandbytes" in sys.modules, asked)
"""


def test_rebuilding_an_adapted_model_contacts_no_address():
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    done = subprocess.run([sys.executable, "-c", REBUILD], env=online, capture_output=True, text=True)
    assert done.stdout.strip() == "True []", done.stderr
