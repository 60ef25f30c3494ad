"""An agent with tools, written for the `openai` package, on a model in this process.

It needs: pip install 'hf-cb[serve]' openai
"""

from __future__ import annotations

import argparse
import json
from typing import Any, Literal

import openai
import pydantic
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_cb

PRICES = {"apples": 3, "bread": 4, "cheese": 9}
# For a model whose own chat template knows no tools, as SmolLM2's does not.
TEMPLATE = """<|im_start|>system
You work in a shop. Call a tool, and then answer in one sentence. The tools are:
{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}
{% endfor %}<|im_end|>
{% for message in messages %}<|im_start|>{{ 'user' if message.role == 'tool' else message.role }}
{{ message.content }}{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


class Price(pydantic.BaseModel):
    """Look up what an item costs."""

    item: Literal["apples", "bread", "cheese"]

    def run(self) -> str:
        return f"The price of {self.item} is {PRICES[self.item]} euros."


def agent(client: openai.OpenAI, question: str) -> dict[str, Any]:
    chat: list[Any] = [{"role": "user", "content": question}]
    options: dict[str, Any] = {"model": "shop", "tools": [openai.pydantic_function_tool(Price)]}
    asked: Any = client.chat.completions.create(
        messages=chat, tool_choice="required", parallel_tool_calls=False, max_tokens=64, **options
    ).choices[0]
    (call,) = asked.message.tool_calls
    result = Price.model_validate_json(call.function.arguments).run()
    chat += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answered = client.chat.completions.create(messages=chat, tool_choice="none", **options)
    return {"question": question, "result": result, "answer": answered.choices[0].message.content}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=32, help="of each final answer")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    if "tools" not in str(tokenizer.chat_template):
        tokenizer.chat_template = TEMPLATE
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    defaults = {"do_sample": False, "max_new_tokens": arguments.max_new_tokens}
    with hf_cb.serve(model, tokenizer, port=0, name="shop", **defaults) as server:
        client = openai.OpenAI(base_url=server.url, api_key=server.api_key)
        for item in PRICES:
            print(json.dumps(agent(client, f"What is the price of {item}?")))
    print(f"{server.stats.reused_tokens} tokens of prompts were kept from earlier turns")


if __name__ == "__main__":
    main()
