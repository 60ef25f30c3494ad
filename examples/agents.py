"""Many agents with tools, in one batch. While one waits for its tool, the others have the model.

A schema makes each call one that can be run. It needs the extra: pip install 'hf-cb[json]'
"""

from __future__ import annotations

import argparse
import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_cb

SHOP = {"apples": (3, 120), "bread": (4, 15), "cheese": (9, 32), "eggs": (5, 0)}
QUESTIONS = ["What is the price of {}?", "How much stock of {} is left?"]
SYSTEM = (
    "You work in a shop. First call a tool, as JSON: `price` or `stock`, with an item. "
    "Then answer the question in one sentence."
)


async def price(item: str) -> str:
    await asyncio.sleep(0.01)  # a real tool would wait for a database or the web here
    return f"The price of {item} is {SHOP[item][0]} euros."


async def stock(item: str) -> str:
    await asyncio.sleep(0.01)
    return f"There are {SHOP[item][1]} units of {item} in stock."


TOOLS: dict[str, Callable[[str], Awaitable[str]]] = {"price": price, "stock": stock}
CALL = {
    "type": "object",
    "properties": {"tool": {"enum": list(TOOLS)}, "item": {"enum": list(SHOP)}},
    "required": ["tool", "item"],
    "additionalProperties": False,
}


async def agent(generator: hf_cb.AsyncBatchGenerator, question: str) -> dict[str, Any]:
    chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    asked = await generator.complete(hf_cb.Request(chat, json_schema=CALL, max_new_tokens=64))
    if asked.finish_reason != "eos" or not asked.text:
        return {"question": question, "error": asked.error or "the call was cut short"}
    call = json.loads(asked.text)
    result = await TOOLS[call["tool"]](call["item"])
    chat += [
        {"role": "assistant", "content": asked.text},
        {"role": "user", "content": f"{result} Tell the customer so, in plain words."},
    ]
    answer = await generator.complete(hf_cb.Request(chat))
    return {"question": question, "call": call, "result": result, "answer": answer.text}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--agents", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=32, help="of each final answer")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    questions = [question.format(item) for item in SHOP for question in QUESTIONS]
    async with hf_cb.AsyncBatchGenerator(
        model, tokenizer, max_new_tokens=arguments.max_new_tokens
    ) as generator:
        agents = [agent(generator, questions[i % len(questions)]) for i in range(arguments.agents)]
        for report in await asyncio.gather(*agents):
            print(json.dumps(report))
    stats = generator.stats
    print(f"{stats.generated_tokens} tokens, up to {stats.peak_batch_size} rows at once")


if __name__ == "__main__":
    asyncio.run(main())
