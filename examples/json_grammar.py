"""JSON that fits a schema, with llguidance. Each request has its own processor, so rows are still refilled."""

from __future__ import annotations

import json
from typing import Any

import llguidance
import llguidance.hf
import llguidance.numpy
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
    "x-guidance": {"whitespace_flexible": False},
}


class Grammar:
    """A logits processor for one request: it sees that request's own ids, `[1, length]`, once for each new token."""

    def __init__(self, vocabulary: Any, schema: dict[str, Any]) -> None:
        self.matcher = llguidance.LLMatcher(
            vocabulary, llguidance.LLMatcher.grammar_from_json_schema(schema)
        )
        self.allowed = llguidance.numpy.allocate_token_bitmask(1, vocabulary.vocab_size)
        self.started = False

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self.started:
            self.matcher.consume_token(int(input_ids[0, -1]))
        self.started = True
        llguidance.numpy.fill_next_token_bitmask(self.matcher, self.allowed)
        masked = scores.cpu().numpy().copy()
        llguidance.numpy.apply_token_bitmask_inplace(masked, self.allowed)
        return torch.from_numpy(masked).to(scores.device)


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    vocabulary = llguidance.hf.from_tokenizer(tokenizer)

    def request(country: str) -> hf_cb.Request:
        turn = [
            {
                "role": "user",
                "content": f"Give the capital of {country}, and whether it is landlocked, as JSON.",
            }
        ]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        return hf_cb.Request(ids, id=country, logits_processor=[Grammar(vocabulary, SCHEMA)])

    generator = hf_cb.ContinuousBatchGenerator(
        model, max_new_tokens=64, max_batch_size=2, allow_fallback=False
    )
    for completion in generator.run(
        map(request, ["France", "Japan", "Bolivia", "Kenya", "Austria"])
    ):
        answer = json.loads(tokenizer.decode(completion.tokens, skip_special_tokens=True))
        print(json.dumps({"country": completion.id, **answer}))


if __name__ == "__main__":
    main()
