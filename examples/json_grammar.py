"""JSON that fits a schema. It needs the extra: pip install 'hf-cb[json]'"""

from __future__ import annotations

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_cb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {
        "capital": {"type": "string", "maxLength": 24},
        "landlocked": {"type": "boolean"},
    },
    "required": ["capital", "landlocked"],
    "additionalProperties": False,
}


def request(country: str) -> hf_cb.Request:
    question = f"Give the capital of {country}, and whether it is landlocked, as JSON."
    return hf_cb.Request([{"role": "user", "content": question}], id=country, json_schema=SCHEMA)


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    generator = hf_cb.ContinuousBatchGenerator(model, tokenizer, max_new_tokens=64)
    countries = ["France", "Japan", "Bolivia", "Kenya", "Austria"]
    for completion in generator.run(map(request, countries)):
        if completion.finish_reason != "eos":  # only then is the value whole
            raise SystemExit(completion.error or f"the answer for {completion.id} was cut short")
        print(json.dumps({"country": completion.id, **json.loads(completion.text or "")}))


if __name__ == "__main__":
    main()
