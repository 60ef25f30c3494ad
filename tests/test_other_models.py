"""Models that bring a `generate` or inputs of their own: Whisper and Mllama."""

import numpy as np
import pytest
import torch
import transformers
import zoo
from helpers import alone, completions, continuous, make_prompts
from transformers import GenerationConfig, pipeline

import hf_cb

pytestmark = pytest.mark.core
PROMPTS = make_prompts(9, 3, 6, 4)


def notices(recwarn):
    return [str(one.message) for one in recwarn if "hf_cb" in one.filename]


@pytest.fixture
def whisper():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **{
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in sizes.items()
        },
        **{f"{name}_token_id": i for i, name in enumerate(["pad", "decoder_start", "eos"])},
        vocab_size=zoo.VOCAB,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=50,
        init_std=0.5,
        bos_token_id=1,
        begin_suppress_tokens=None,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval().to(zoo.DEVICE)
    model.generation_config = GenerationConfig(
        pad_token_id=0,
        decoder_start_token_id=1,
        eos_token_id=2,
        max_new_tokens=5,
        is_multilingual=False,
        no_timestamps_token_id=zoo.VOCAB - 1,
    )
    return model


@pytest.mark.parametrize("options", [{}, {"output_scores": True}, {"num_beams": 2}])
def test_whisper_with_a_dict_for_a_result(whisper, options, recwarn):
    sound = torch.randn(3, 8, 100, device=zoo.DEVICE)
    options = options | {"return_dict_in_generate": True}
    output = whisper.generate(sound, **options, strategy="continuous", max_batch_size=2)
    stock = whisper.generate(sound, **options)
    assert type(output) is type(stock) and output.sequences.equal(stock.sequences)
    assert {*stock} - {*output} <= {"cache", "past_key_values"} and {*output} <= {*stock}
    assert not notices(recwarn)


def test_speech_recognition_pipeline(whisper, recwarn):
    words = {f"w{i}": i for i in range(zoo.VOCAB - 2)} | {"<|notimestamps|>": zoo.VOCAB - 1}
    listen = pipeline(
        "automatic-speech-recognition",
        whisper,
        tokenizer=transformers.WhisperTokenizer(vocab=words, merges=[]),
        feature_extractor=transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1),
        device=zoo.DEVICE,
    )
    sound = np.random.default_rng(0).normal(size=8000).astype(np.float32)
    expected = listen(sound)
    assert (
        listen(sound, generate_kwargs={"strategy": "continuous"}) == expected and expected["text"]
    )
    assert (
        not notices(recwarn) and hf_cb.last_stats(whisper).peak_batch_size == 5
    )  # its default beams


def test_mllama_with_text_only(recwarn):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3}
    text = {"num_attention_heads": 2, "num_key_value_heads": 2, "cross_attention_layers": [1]}
    text |= {"vocab_size": zoo.VOCAB, "pad_token_id": 0, "initializer_range": 0.5}
    vision = {"attention_heads": 2, "num_global_layers": 1, "image_size": 8, "patch_size": 4}
    vision |= {"intermediate_layers_indices": [1], "vision_output_dim": 32}
    config = transformers.MllamaConfig(text_config=sizes | text, vision_config=sizes | vision)
    model = transformers.MllamaForConditionalGeneration(config).eval().to(zoo.DEVICE)
    model.generation_config = GenerationConfig(pad_token_id=0)
    output = continuous(model, PROMPTS, max_new_tokens=5)
    assert completions(output) == alone(model, PROMPTS, 5)
    assert len(notices(recwarn)) == bool(output.stats.fallback_reason)
