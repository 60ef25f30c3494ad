"""Tiny models as bitsandbytes loads them."""

import torch
import zoo
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def loaded(folder, kind="llama", width=128, **settings):
    """In eval mode, some processors can take only widths that are a multiple of 64."""
    sizes = {"intermediate_size": width} if kind == "llama" else {}
    zoo.tiny_model(kind, **sizes).save_pretrained(folder)
    config = BitsAndBytesConfig(**settings)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=zoo.DEVICE
    )


def qlora(folder, dtype=torch.bfloat16, width=128):
    """The usual recipe, in train mode."""
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    model = loaded(folder, width=width, load_in_4bit=True, bnb_4bit_compute_dtype=dtype, **settings)
    torch.manual_seed(0)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(prepare_model_for_kbit_training(model), config).train()
