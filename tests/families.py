"""Tokenizers under TRL's copies of the published chat templates, and a model that says what it is told."""

import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import zoo
from helpers import REAL_MODEL
from texts import byte_level
from transformers import AutoTokenizer

import hf_cb
from hf_cb import Request

trl = pytest.importorskip("trl.chat_template_utils")

TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))
}
# The tokens that real tokenizers add. Some families make them all special, and some only the first kind.
SPECIAL = r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|\[/?[A-Z_]{4,}\]"
TAGS = r"</?(?:think|tool_call|function_calls|arg_key|arg_value)>"
ENDS = """<eos> <|im_end|> <|eot_id|> <|eom_id|> <|return|> <|call|> <turn|> <|tool_response> <|user|>
    <|observation|> </assistant> <\uff5cend▁of▁sentence\uff5c>""".split()
MARKERS = ["special", "added", "plain"]

STRING = {"type": "string", "description": "Any"}
PROPERTIES = {
    "text": STRING,
    "count": {"type": "integer", "description": "Any"},
    "urgent": {"type": "boolean", "description": "Any"},
    "place": {"type": "object", "description": "Any"},
    "tags": {"type": "array", "items": STRING, "description": "Any"},
}


def tool(name, parameters):
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool", "parameters": parameters},
    }


def call(name, /, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


TOOLS = [
    tool("note", {"type": "object", "properties": PROPERTIES, "required": []}),
    tool("note_time", {"type": "object", "properties": {}, "required": []}),
]


def parser_of(name):
    try:
        return trl.add_response_schema(
            SimpleNamespace(chat_template=TEMPLATES[name])
        ).response_template
    except ValueError:
        return None


WITH_A_PARSER = [name for name in TEMPLATES if parser_of(name)]


def family(name, markers="added", is_real=False):
    """A fresh tokenizer. Its tokens are bytes, or else SmolLM2's, which run across a marker's ends."""
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL) if is_real else byte_level()
    template = tokenizer.chat_template = TEMPLATES[name]
    tokenizer.response_template, tokenizer.name_or_path = parser_of(name), name
    tokenizer.add_tokens(sorted({*re.findall(SPECIAL, template), *ENDS}), special_tokens=True)
    if markers != "plain":
        tags = {*re.findall(TAGS, template), "<think>", "</think>"}
        tokenizer.add_tokens(sorted(tags), special_tokens=markers == "special")
    return tokenizer


@cache
def model_of_width(width):
    model = zoo.tiny_model("llama")
    model.resize_token_embeddings(width, mean_resizing=False)
    model.config.max_position_embeddings = 10_000
    return model


def model_for(tokenizer):
    model = model_of_width(400 if len(tokenizer) < 400 else 49_216)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(ENDS)
    return model


def tokens_of(text, tokenizer):
    return tokenizer.encode(text, add_special_tokens=False)


def wanting(tokens, tokenizer):
    """A processor that prefers the next of these tokens until it gets it. A ban still holds."""
    left = list(tokens)

    def prefer(ids, scores):
        prefer.length = getattr(prefer, "length", ids.shape[1])
        if left and ids.shape[1] > prefer.length and ids[0, -1] == left[0]:
            del left[0]
        scores[0, left[0] if left else tokenizer.eos_token_id] += 99
        return scores

    return prefer


def said(text, tokenizer, prompt=({"role": "user", "content": "Hi"},), **options):
    """The completion of a model that wants to say this text, or these tokens."""
    tokens = tokens_of(text, tokenizer) if isinstance(text, str) else text
    generator = hf_cb.ContinuousBatchGenerator(model_for(tokenizer), tokenizer)
    wanted = {"logits_processor": [wanting(tokens, tokenizer)], "max_new_tokens": len(tokens)}
    generator.submit(Request(prompt, **wanted | options))
    return list(iter(generator.step, []))[-1][0].completion
