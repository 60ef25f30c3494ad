"""The checks of a request's `tools` and `tool_choice`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from transformers.utils import get_json_schema

from ..core.chat import Tool

MAX_TOOLS = 512
NO_PARSER = (
    "the tokenizer cannot parse tool calls, so `tool_choice` cannot be 'auto'. Set "
    "`tokenizer.response_template`, as TRL's `add_response_schema(tokenizer)` does for known "
    "families, or pass `tool_choice='required'`"
)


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


def forced_tools(tools: list[Tool] | None, choice: object) -> list[Tool]:
    """List the tools of which the answer must call one. There are none under "auto" and "none"."""
    if choice is None or choice in ("auto", "none"):
        return []
    if not tools:
        raise ValueError("`tool_choice` needs `tools`")
    if choice == "required":
        return tools
    function = function_of(dict(choice)) if isinstance(choice, Mapping) else {"name": choice}
    name = function.get("name") if isinstance(function, Mapping) else None
    if named := [tool for tool in tools if function_of(tool)["name"] == name]:
        return named
    known = ", ".join(repr(function_of(tool)["name"]) for tool in tools)
    raise ValueError(
        f"`tool_choice` must be 'auto', 'none', 'required' or name one of {known:.200}, not {choice!r:.80}"
    )
