"""Adapters on a base that bitsandbytes holds in 4 or 8 bits."""

import peft
import pytest
import torch
from models.apps import federate
from models.zoo import keywords, llama, with_lora
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import fedwitness
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import digest

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
BASES = {
    "nf4, stored as floats": NF4 | {"bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
}


@pytest.mark.parametrize("name", BASES)
def test_a_run_resumes_and_its_leaks_trace_alone_and_merged(tmp_path, name):
    torch.manual_seed(0)
    base, run = llama(), tmp_path / "run"
    base.save_pretrained(tmp_path / "base")
    options = {"quantization_config": BitsAndBytesConfig(**BASES[name]), "device_map": "cpu"}
    model = with_lora(AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options))
    packed = digest(model.state_dict())
    shared = peft.get_peft_model_state_dict, peft.set_peft_model_state_dict
    for rounds in 1, 2:
        _, own = federate(model, keywords(), run, *shared, rounds, resume=True)
    assert digest(model.state_dict()) == packed
    stored = Evidence.open(run).base()["base_model.model.model.layers.0.mlp.up_proj.base_layer.weight"]
    assert (stored - (true := base.model.layers[0].mlp.up_proj.weight)).norm() < 0.15 * true.norm()

    own[2].save_pretrained(tmp_path / "checkpoint")
    assert fedwitness.trace(tmp_path / "checkpoint", run).accused == ["client-2"]
    folder = fedwitness.release(run, "client-1", tmp_path / "adapter")
    for leak in folder, peft.PeftModel.from_pretrained(base, folder).merge_and_unload().state_dict():
        assert fedwitness.trace(leak, run).accused == ["client-1"]
