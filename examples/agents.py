"""Many agents with tools, in one batch. While one waits for its tool, the others have the model.

`tool_choice="required"` makes each call one that can be run. It needs: pip install 'hf-cb[json]'
"""

from __future__ import annotations

import argparse
import asyncio
import json
from typing import Any, Literal

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_cb

SHOP = {"apples": (3, 120), "bread": (4, 15), "cheese": (9, 32), "eggs": (5, 0)}
QUESTIONS = ["What is the price of {}?", "How much stock of {} is left?"]
Item = Literal["apples", "bread", "cheese", "eggs"]
# For a model whose own chat template knows no tools, as SmolLM2's does not.
TEMPLATE = """<|im_start|>system
You work in a shop. Call a tool, and then answer in one sentence. The tools are:
{% for tool in tools %}{{ tool.function.name }}: {{ tool.function.description }}
{% endfor %}<|im_end|>
{% for message in messages %}<|im_start|>{{ 'user' if message.role == 'tool' else message.role }}
{{ message.content }}{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


async def price(item: Item) -> str:
    """Look up what an item costs.

    Args:
        item: Its name.
    """
    await asyncio.sleep(0.01)  # a real tool would wait for a database or the web here
    return f"The price of {item} is {SHOP[item][0]} euros."


async def stock(item: Item) -> str:
    """Look up how much of an item is left.

    Args:
        item: Its name.
    """
    await asyncio.sleep(0.01)
    return f"There are {SHOP[item][1]} units of {item} in stock."


TOOLS = {"price": price, "stock": stock}


async def agent(generator: hf_cb.AsyncBatchGenerator, question: str) -> dict[str, Any]:
    chat: list[dict[str, Any]] = [{"role": "user", "content": question}]
    one_call: dict[str, Any] = {"tool_choice": "required", "parallel_tool_calls": False}
    asked = await generator.complete(hf_cb.Request(chat, **one_call, max_new_tokens=64))
    if not (asked.message and asked.message.get("tool_calls")):
        return {"question": question, "error": asked.error or "the call was cut short"}
    call = asked.message["tool_calls"][0]["function"]
    result = await TOOLS[call["name"]](call["arguments"]["item"])
    chat += [asked.message, {"role": "tool", "name": call["name"], "content": result}]
    answer = await generator.complete(hf_cb.Request(chat, tool_choice="none"))
    return {"question": question, "call": call, "result": result, "answer": answer.text}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--agents", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=32, help="of each final answer")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    if "tools" not in str(tokenizer.chat_template):
        tokenizer.chat_template = TEMPLATE
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    questions = [question.format(item) for item in SHOP for question in QUESTIONS]
    async with hf_cb.AsyncBatchGenerator(
        model, tokenizer, tools=[*TOOLS.values()], max_new_tokens=arguments.max_new_tokens
    ) as generator:
        agents = [agent(generator, questions[i % len(questions)]) for i in range(arguments.agents)]
        for report in await asyncio.gather(*agents):
            print(json.dumps(report))
    stats = generator.stats
    print(f"{stats.generated_tokens} tokens, up to {stats.peak_batch_size} rows at once")


if __name__ == "__main__":
    asyncio.run(main())
