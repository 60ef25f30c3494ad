"""A request's schema, choices, regex or forced tool calls, as one grammar for llguidance."""

from __future__ import annotations

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

from ..core.chat import Thought, Tool
from .schema import ONE_LINE, Guide, Schemas, llguidance_for, schema_text
from .tools import function_of

OPTIONS = ("json_schema", "choices", "regex")
MAX_CHOICES, MAX_CHARACTERS, MAX_PATTERN = 10_000, 1_000_000, 10_000
_CLOSED = {"type": "object", "additionalProperties": False}  # a function takes only what it names
_ANY_TEXT = r"/(.|\n)*/"


class Constraint(NamedTuple):
    """What an answer must be, as Lark rules of which the first is `answer`."""

    option: str  # that asked for it
    rules: str

    def guide(self, schemas: Schemas, thought: Thought | None = None) -> Guide:
        """Start an answer, before which a `thought` may come. Raises if the grammar is wrong."""
        if thought:  # the answer's own faults show only at its start
            self.guide(schemas)
        return schemas.guide(self.option, self._grammar(thought, schemas))

    def _grammar(self, thought: Thought | None, schemas: Schemas) -> str:
        if not thought:
            return f"start: answer\n{self.rules}"
        marker = thought.closing.rstrip()
        opening, (first, *closing) = (_parts(text, schemas) for text in (thought.opening, marker))
        # A special token ends any text. Other text has to be looked for.
        body = (
            f"body[lazy]: {_ANY_TEXT} {first}" if first[0] == '"' else f"body: {_ANY_TEXT} {first}"
        )
        space = thought.closing[len(marker) :] or "\n\n"
        whole = " ".join([*opening, "body", *closing, f"{_quoted(space)}?"])
        start = f"({whole})? answer" if opening else f"{whole} answer"
        return f"start: {start}\n{body}\n{self.rules}"


def read_constraint(
    options: Mapping[str, Any], forced: list[Tool], is_single: bool = False
) -> Constraint | None:
    """Check the `OPTIONS` of a request. With `forced` tools the answer is calls, or a single one."""
    given = [name for name in OPTIONS if options.get(name) is not None] + ["tool_choice"] * bool(
        forced
    )
    if len(given) > 1:
        raise ValueError(
            f"`{given[0]}` and `{given[1]}` each say what the answer must be; pass one"
        )
    if not given:
        return None
    (option,) = given
    llguidance_for(option)
    if forced:
        return Constraint(option, _calls(forced, is_single))
    write = {"json_schema": _json, "choices": _choices, "regex": _regex}[option]
    return Constraint(option, f"answer: {write(options[option])}")


def _json(schema: object) -> str:
    return "%json " + json.dumps({"x-guidance": ONE_LINE} | json.loads(schema_text(schema)))


def _choices(choices: object) -> str:
    if not (
        isinstance(choices, list | tuple)
        and choices
        and all(isinstance(one, str) and one for one in choices)
    ):
        raise ValueError(f"`choices` must be a list of strings, none empty, not {choices!r:.60}")
    if len(choices) > MAX_CHOICES or sum(map(len, choices)) > MAX_CHARACTERS:
        raise ValueError(
            f"`choices` may be at most {MAX_CHOICES:,} strings, of {MAX_CHARACTERS:,} characters in all"
        )
    return "CHOICE\nCHOICE: " + " | ".join(map(_quoted, choices))


def _regex(pattern: object) -> str:
    if not isinstance(pattern, str) or not pattern:
        raise ValueError(f"`regex` must be a pattern, as a string, not {pattern!r:.60}")
    if len(pattern) > MAX_PATTERN:
        raise ValueError(f"`regex` has {len(pattern):,} characters; the limit is {MAX_PATTERN:,}")
    return f"/{llguidance_for('regex').regex_to_lark(pattern, use_ascii='d')}/"


def _calls(tools: list[Tool], is_single: bool) -> str:
    """Write the rules for a JSON list of calls, which needs no parser of the model's own format."""
    rules = ['answer: "[" call "]"' if is_single else 'answer: "[" call (", " call)* "]"']
    calls = []
    for index, function in enumerate(map(function_of, tools)):
        start = f'{{"name": {_quoted(function["name"])}, "arguments": '
        calls.append(f'{_quoted(start)} arguments{index} "}}"')
        schema = function.get("parameters") or {}
        rules.append(f"arguments{index}: {_json(_CLOSED | schema)}")
    return "\n".join([*rules, f"call: {' | '.join(calls)}"])


def _parts(text: str, schemas: Schemas) -> list[str]:
    """Spell a marker in Lark, which knows special tokens by their ids."""
    parts, tokenizer = [], schemas.tokenizer
    ids = tokenizer.encode(text, add_special_tokens=False)
    for are_special, run in groupby(ids, schemas.is_special):
        tokens = list(run)
        parts += (
            [f"<[{one}]>" for one in tokens] if are_special else [_quoted(tokenizer.decode(tokens))]
        )
    return parts


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
