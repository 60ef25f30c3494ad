"""A request's schema, choices, regex or forced tool calls, as grammars for llguidance."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..core.chat import ID, NAME, CallFrame
from .schema import ONE_LINE, llguidance_for, schema_text
from .tools import ToolChoice, function_of

OPTIONS = ("json_schema", "choices", "regex")
MAX_CHOICES, MAX_CHARACTERS, MAX_PATTERN = 10_000, 1_000_000, 10_000
_SEPARATORS = ("item_separator", "key_separator")
_COMPOSED = {"$ref", "allOf", "anyOf", "oneOf"}  # such a schema names its properties elsewhere


class Constraint(NamedTuple):
    """What an answer must be."""

    option: str  # that asked for it
    rules: str | None  # of its content, in Lark, from `answer` on; None if it must be calls


def read_constraint(options: Mapping[str, Any], choice: ToolChoice) -> Constraint | None:
    """Check the `OPTIONS` of a request."""
    given = [name for name in OPTIONS if options.get(name) is not None]
    given += ["tool_choice"] * choice.is_required
    if len(given) > 1:
        raise ValueError(
            f"`{given[0]}` and `{given[1]}` each say what the answer must be; pass one"
        )
    if not given:
        return None
    (option,) = given
    llguidance_for(option)
    if choice.is_required:
        return Constraint(option, None)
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
    return "CHOICE\nCHOICE: " + " | ".join(map(quoted, choices))


def _regex(pattern: object) -> str:
    if not isinstance(pattern, str) or not pattern:
        raise ValueError(f"`regex` must be a pattern, as a string, not {pattern!r:.60}")
    if len(pattern) > MAX_PATTERN:
        raise ValueError(f"`regex` has {len(pattern):,} characters; the limit is {MAX_PATTERN:,}")
    return f"/{llguidance_for('regex').regex_to_lark(pattern, use_ascii='d')}/"


def call_rules(choice: ToolChoice, frame: CallFrame, spell: Callable[[str], str]) -> str:
    """Write the rules for calls in this frame. `spell` writes literal text in Lark."""

    def framed(text: str) -> str:
        return f" /[a-zA-Z0-9]{{{len(ID)}}}/ ".join(map(spell, text.split(ID)))

    def calls(lead: str) -> str:
        leads = (framed(lead.replace(NAME, name)) for name in choice.names)
        return f"({' | '.join(f'{one} arguments{i}' for i, one in enumerate(leads))})"

    more = f"{calls(frame.separator)}*" if frame.separator and not choice.is_single else ""
    rules = [f"answer: {calls(frame.opening)} {more} {framed(frame.closing)}"]
    layout = ONE_LINE | dict(zip(_SEPARATORS, frame.separators or (), strict=False))
    for index, tool in enumerate(choice.tools):
        schema = json.loads(schema_text(function_of(tool).get("parameters") or {}))
        # A function takes only what it names.
        closed = {} if schema.keys() & _COMPOSED else {"additionalProperties": False}
        schema = {"x-guidance": layout, "type": "object"} | closed | _with_nulls(schema)
        rules.append(f"arguments{index}: {_json(schema)}")
    return "\n".join(rules)


def _with_nulls(node: Any) -> Any:
    """Write `nullable`, by which transformers marks an `Optional`, as JSON Schema does."""
    if isinstance(node, list):
        return [*map(_with_nulls, node)]
    if not isinstance(node, dict):
        return node
    node = {
        name: one if name in ("enum", "const") else _with_nulls(one) for name, one in node.items()
    }
    return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
