"""Answers a batch of mixed prompts with stock generate and with the flag, and compares the two."""

from __future__ import annotations

import argparse
import os
import time
from dataclasses import asdict
from typing import Any

import torch
from bench.judge import agreement, useful_tokens
from bench.workloads import OWN_PROMPTS, Workload
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_cb  # noqa: F401  (registers the strategy)
from hf_cb.data import read_rows
from hf_cb.data.job import encode

CHECKED_ALONE = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=96)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    texts = [row["instruction"] for row in read_rows(OWN_PROMPTS, ["instruction"])]
    prompts = [encode(tokenizer, text, chat=bool(tokenizer.chat_template)) for text in texts]
    work = Workload(prompts, [arguments.max_new_tokens] * len(prompts))
    eos = set(torch.tensor(model.generation_config.eos_token_id).flatten().tolist())

    def run(label: str, work: Workload, **flag: Any) -> tuple[float, list[list[int]], Any]:
        print(f"{label:52}", end="", flush=True)
        batch, started = (
            tokenizer.pad({"input_ids": work.prompts}, return_tensors="pt").to(device),
            time.perf_counter(),
        )
        output = model.generate(
            **batch,
            max_new_tokens=work.budgets[0],
            do_sample=False,
            return_dict_in_generate=True,
            **flag,
        )
        tokens = output.sequences[:, batch["input_ids"].shape[1] :].tolist()
        seconds = time.perf_counter() - started
        print(f"{seconds:6.1f} s")
        return seconds, useful_tokens(tokens, work, eos, tokenizer), output

    # Or the short first call would not be worth compiling for, and the timed one would pay.
    os.environ.setdefault("HF_CB_ACCELERATORS", "always")
    print(f"{len(prompts)} prompts, {arguments.model}, float32, {device}")
    run(
        "first call (a new machine compiles kernels here)",
        work.for_warming_up(len(tokenizer)),
        strategy="continuous",
    )
    ours, answers, output = run('strategy="continuous"', work, strategy="continuous")
    stock, expected, _ = run("stock generate, one padded batch", work)
    few = work.take(list(range(CHECKED_ALONE)))
    singly = [
        run(f"stock generate, prompt {row} alone", few.take([row]))[1][0]
        for row in range(CHECKED_ALONE)
    ]

    for text, answer in list(zip(texts, answers, strict=True))[:6]:
        print(f"\n> {text}\n{tokenizer.decode(answer, skip_special_tokens=True)[:300]}")
    print(f"\nspeed-up over stock: {stock / ours:.1f}x")
    for name, part, reference in (
        ("the stock batch", work, expected),
        ("each prompt alone", few, singly),
    ):
        same = agreement(answers[: len(reference)], reference, part, lambda: model)
        print(
            f"agreement with {name}: {same['equal_rows']} of {same['rows']} rows equal, {same['near_ties']} near-ties"
        )
    for name, value in asdict(output.stats).items():
        print(f"  {name:20} {round(value, 3) if isinstance(value, float) else value}")


if __name__ == "__main__":
    main()
