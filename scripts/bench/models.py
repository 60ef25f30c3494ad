"""Loads the model of a benchmark."""

from __future__ import annotations

from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
    OPTConfig,
    Qwen2Config,
)

_SMALL_VOCABULARY = {
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
# Random weights in the shapes of real models, for machines that cannot download. The hybrids have
# half the depth of Qwen3.5-0.8B and of LFM2-350M, and SmolLM2's vocabulary.
SHAPES = {
    "random:qwen3.5": lambda: AutoConfig.for_model(
        "qwen3_5_text",
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=12,
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 3,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        **_SMALL_VOCABULARY,
    ),
    "random:lfm2": lambda: AutoConfig.for_model(
        "lfm2",
        hidden_size=1024,
        intermediate_size=6656,
        num_hidden_layers=8,
        layer_types=["conv", "conv", "full_attention", "conv"] * 2,
        num_attention_heads=16,
        num_key_value_heads=8,
        **_SMALL_VOCABULARY,
    ),
    "random:granite-moe": lambda: AutoConfig.for_model(
        "granitemoe",
        hidden_size=1024,
        intermediate_size=512,
        num_hidden_layers=24,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_local_experts=32,
        num_experts_per_tok=8,
        **_SMALL_VOCABULARY,
    ),
    "random:qwen2.5-1.5b": lambda: Qwen2Config(
        vocab_size=151936,
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=28,
        num_attention_heads=12,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ),
    "random:opt-6.7b": lambda: OPTConfig(
        hidden_size=4096,
        word_embed_proj_dim=4096,
        ffn_dim=16384,
        num_hidden_layers=32,
        num_attention_heads=32,
    ),
}


def load_config(name: str) -> Any:
    return SHAPES[name]() if name in SHAPES else AutoConfig.from_pretrained(name)


def load_tokenizer(name: str) -> Any:
    return None if name in SHAPES else AutoTokenizer.from_pretrained(name)


def eos_tokens(name: str) -> set[int]:
    config = load_config(name)
    try:
        eos = (config if name in SHAPES else GenerationConfig.from_pretrained(name)).eos_token_id
    except OSError:  # it has no generation config
        eos = config.get_text_config().eos_token_id
    return set(eos if isinstance(eos, list) else [eos]) - {None}


def load_model(name: str, dtype: str, device: str) -> Any:
    if name not in SHAPES:
        config = load_config(name)
        kind = AutoModelForCausalLM
        if config.is_encoder_decoder:
            kind = AutoModelForSeq2SeqLM
        elif "vision_config" in config.sub_configs:
            kind = AutoModelForImageTextToText
        return kind.from_pretrained(name, dtype=dtype).to(device)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(SHAPES[name](), dtype=getattr(torch, dtype))
    for weight in model.parameters():  # a real checkpoint's are exact in bfloat16
        weight.data.copy_(weight.data.bfloat16())
    return model.eval()
