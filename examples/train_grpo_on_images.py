"""Trains a LoRA adapter of SmolVLM with GRPO, to name the colour of a circle.

Each picture goes through the vision tower once for all of its samples. It needs TRL, PEFT and Pillow.
"""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import GRPOConfig, GRPOTrainer

import hf_cb

COLOURS = ["red", "green", "blue", "orange"]
QUESTION = [{"role": "user", "content": "What colour is the circle?"}]


def circle(colour: str) -> Image.Image:
    image = Image.new("RGB", (96, 96), "white")
    ImageDraw.Draw(image).ellipse((16, 16, 80, 80), fill=colour)
    return image


def names_the_colour(completions: list[Any], colour: list[str], **_: Any) -> list[float]:
    pairs = zip(completions, colour, strict=True)
    return [float(true in answer[0]["content"].lower()) for answer, true in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--max-new-tokens", type=int, default=16)
    arguments = parser.parse_args()
    rows = [{"prompt": QUESTION, "image": circle(colour), "colour": colour} for colour in COLOURS]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            generation_kwargs={"strategy": "continuous"},
            max_steps=arguments.steps,
            num_generations=4,
            per_device_train_batch_size=4,
            max_completion_length=arguments.max_new_tokens,
            bf16=torch.cuda.is_available(),
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(
            AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=torch.float32),
            names_the_colour,
            config,
            Dataset.from_list(rows),
            processing_class=AutoProcessor.from_pretrained(
                arguments.model, do_image_splitting=False
            ),
            peft_config=LoraConfig(target_modules=r".*text_model.*\.(q|v)_proj"),
        )
        trainer.train()
    if stats := hf_cb.last_stats(trainer.model):
        print(f"the last rollout made {stats.generated_tokens} tokens on the {stats.runner} runner")


if __name__ == "__main__":
    main()
