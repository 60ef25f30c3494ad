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

# Random weights in the shapes of real models, for machines that cannot download.
SHAPES = {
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
        return AutoModelForCausalLM.from_config(SHAPES[name](), dtype=getattr(torch, dtype)).eval()
