"""Builds a steering vector from two sets of sentences, and sweeps its strength in one call."""

from __future__ import annotations

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_cb

TOPICS = ["the weather", "my job", "this town", "the food", "my neighbours", "the film"]
GLAD, SAD = "I love {}. It is wonderful, and I feel so", "I hate {}. It is terrible, and I feel so"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="I went to the new restaurant, and it was")
    parser.add_argument("--strengths", type=float, nargs="+", default=[-2, -1, 0, 1, 2])
    parser.add_argument("--max-new-tokens", type=int, default=24)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    layer = f"model.layers.{model.config.num_hidden_layers // 2}"

    generator = hf_cb.ContinuousBatchGenerator(
        model, tokenizer, max_new_tokens=1, capture=[layer], capture_positions="last_prompt"
    )
    texts = [form.format(topic) for form in (GLAD, SAD) for topic in TOPICS]
    done = generator.run(map(hf_cb.Request, texts), ordered=True)
    glad, sad = torch.cat([one.activations[layer] for one in done if one.activations]).chunk(2)
    vector = glad.mean(0) - sad.mean(0)

    batch = tokenizer([arguments.prompt] * len(arguments.strengths), return_tensors="pt")
    output = model.generate(
        **batch,
        strategy="continuous",
        steer=[{layer: strength * vector} for strength in arguments.strengths],
        max_new_tokens=arguments.max_new_tokens,
    )
    for strength, row in zip(arguments.strengths, output, strict=True):
        print(f"{strength:+.1f}: {tokenizer.decode(row, skip_special_tokens=True)!r}")


if __name__ == "__main__":
    main()
