"""The model of a benchmark."""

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
)

_SMALL_VOCABULARY = {
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


def _decoder(
    kind: str, layers: int, width: int, inner: int, heads: int, key_heads: int, **more: Any
) -> Any:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": 128}
    usual = {"vocab_size": 151936, "max_position_embeddings": 32768}
    return AutoConfig.for_model(kind, **sizes | usual | more)


def _qwen3_5(layers: int, **more: Any) -> Any:
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)
    more |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
    more |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    return _decoder("qwen3_5_text", layers, 1024, 3584, 8, 2, layer_types=kinds, **more)


# Random weights in the shapes of real models, for machines that cannot download. The first two have
# half the depth of Qwen3.5-0.8B and of LFM2-350M, and SmolLM2's vocabulary.
SHAPES = {
    "random:qwen3.5": lambda: _qwen3_5(12, **_SMALL_VOCABULARY),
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
    "random:qwen2.5-1.5b": lambda: _decoder(
        "qwen2", 28, 1536, 8960, 12, 2, tie_word_embeddings=True
    ),
    "random:qwen3-0.6b": lambda: _decoder("qwen3", 28, 1024, 3072, 16, 8, tie_word_embeddings=True),
    "random:llama-3.1-8b": lambda: _decoder("llama", 32, 4096, 14336, 32, 8, vocab_size=128256),
    "random:qwen3-30b-a3b-12": lambda: _decoder(  # a quarter of its layers
        "qwen3_moe",
        12,
        2048,
        6144,
        32,
        4,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
    ),
    "random:qwen3.5-0.8b": lambda: _qwen3_5(24, vocab_size=248320, tie_word_embeddings=True),
    "random:t5-base": lambda: AutoConfig.for_model(
        "t5", d_model=768, d_ff=3072, num_layers=12, num_heads=12, decoder_start_token_id=0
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
    config = SHAPES[name]()
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.device(device):
        model = kind.from_config(config, dtype=getattr(torch, dtype))
    for weight in model.parameters():  # a real checkpoint's are exact in bfloat16
        weight.data.copy_(weight.data.bfloat16())
    return model.eval()
