"""A layer or two in the shapes of real models, with random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

NAMES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"
SHAPES = {  # the model type, the sizes of `NAMES`, and further settings
    "Qwen2.5-1.5B": ("qwen2", (1536, 8960, 12, 2, 128), {}),
    "Qwen3-0.6B": ("qwen3", (1024, 3072, 16, 8, 128), {}),
    "Llama-3.1-8B": ("llama", (4096, 14336, 32, 8, 128), {}),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        (2048, 6144, 32, 4, 128),
        {"moe_intermediate_size": 768, "num_experts": 16, "num_experts_per_tok": 8},
    ),
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        (1024, 3584, 8, 2, 256),
        {"linear_num_value_heads": 16, "layer_types": ["linear_attention", "full_attention"]},
    ),
    "heads of 512": ("gemma2", (512, 512, 8, 2, 512), {"attn_implementation": "eager"}),
    "T5-base": (
        "t5",
        (),
        {"d_model": 768, "d_ff": 3072, "num_heads": 12, "decoder_start_token_id": 0},
    ),
}


def model_like(name, layers=2, dtype=torch.bfloat16, vocabulary=512, lora=None):
    kind, sizes, settings = SHAPES[name]
    settings = settings | dict(zip(NAMES, sizes, strict=False)) | {"vocab_size": vocabulary}
    counts = ("num_layers", "num_decoder_layers") if kind == "t5" else ("num_hidden_layers",)
    if kinds := settings.get("layer_types"):
        settings["layer_types"] = (kinds * layers)[:layers]
    ends = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(kind, **settings, **ends, **dict.fromkeys(counts, layers))
    torch.manual_seed(0)
    builder = AutoModelForSeq2SeqLM if kind == "t5" else AutoModelForCausalLM
    model = builder.from_config(config, dtype=dtype).eval()
    if lora:
        from peft import LoraConfig, get_peft_model

        adapter = LoraConfig(r=16, target_modules=lora, init_lora_weights=False)
        model = get_peft_model(model, adapter).eval()
    return model
