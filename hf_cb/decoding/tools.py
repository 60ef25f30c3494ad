"""The checks of a request's `tools` and `tool_choice`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from ..core.chat import Tool

MAX_TOOLS = 512


class ToolChoice(NamedTuple):
    """The calls that an answer may hold."""

    tools: list[Tool]
    is_required: bool = False
    is_single: bool = False
    is_exclusive: bool = False  # a free answer's call of any other tool is mere text

    @property
    def names(self) -> list[str]:
        return [function_of(tool)["name"] for tool in self.tools]

    def types_of(self, name: str, argument: str) -> set[str]:
        """Return the types that a tool's schema names for an argument."""
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            schema = function_of(_named(self.tools, name))["parameters"]["properties"][argument]
            return {str(one.get("type")) for one in schema.get("anyOf", [schema])}
        return set()


def read_tools(given: object) -> list[Tool] | None:
    """Take JSON schemas, or functions with docstrings, as `apply_chat_template` does. Later edits change nothing."""
    if given is None:
        return None
    if not isinstance(given, list | tuple) or len(given) > MAX_TOOLS:
        raise ValueError(f"`tools` must be a list of at most {MAX_TOOLS} functions or schemas")
    try:
        tools = [
            get_json_schema(one) if callable(one) else json.loads(json.dumps(one)) for one in given
        ]
    except Exception as error:  # transformers has errors of its own for docstrings and types
        raise ValueError(f"`tools` cannot be read: {error}") from None
    names = set()
    for index, tool in enumerate(tools):
        function = function_of(tool) if isinstance(tool, dict) else None
        if not (
            isinstance(function, dict) and isinstance(name := function.get("name"), str) and name
        ):
            raise ValueError(f"tool {index} must be a function with a `name`")
        if name in names or not isinstance(function.get("parameters") or {}, dict):
            raise ValueError(
                f"the tool {name!r:.60} comes twice, or its `parameters` are no JSON schema"
            )
        names.add(name)
    return tools or None


def function_of(tool: Tool) -> Any:
    return tool.get("function", tool)


def read_choice(tools: list[Tool] | None, choice: Any, is_parallel: object) -> ToolChoice:
    """Check `tool_choice` and `parallel_tool_calls`."""
    if is_parallel not in (None, True, False):
        raise ValueError(f"`parallel_tool_calls` must be True or False, not {is_parallel!r:.40}")
    is_single = is_parallel is False
    if choice in (None, "auto", "none"):
        return ToolChoice(tools if tools and choice != "none" else [], False, is_single)
    if not tools:
        raise ValueError("`tool_choice` needs `tools`")
    if choice == "required":
        return ToolChoice(tools, True, is_single)
    if not (isinstance(choice, Mapping) and choice.get("type") == "allowed_tools"):
        return ToolChoice([_named(tools, choice)], True, True)
    match choice.get("allowed_tools"):
        case {"mode": "auto" | "required" as mode, "tools": [_, *_] as names}:
            allowed = [_named(tools, name) for name in names]
            return ToolChoice(allowed, mode == "required", is_single, is_exclusive=True)
    raise ValueError("`allowed_tools` needs a `mode`, 'auto' or 'required', and a list of `tools`")


def _named(tools: list[Tool], choice: object) -> Tool:
    function = function_of(dict(choice)) if isinstance(choice, Mapping) else {"name": choice}
    name = function.get("name") if isinstance(function, Mapping) else None
    if named := [tool for tool in tools if function_of(tool)["name"] == name]:
        return named[0]
    known = ", ".join(repr(function_of(tool)["name"]) for tool in tools)
    raise ValueError(
        f"`tool_choice` must be 'auto', 'none', 'required' or name one of {known:.200}, not {choice!r:.80}"
    )
