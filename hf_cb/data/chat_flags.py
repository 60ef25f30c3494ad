"""This module makes the options of a request that tell the generator about a chat which a command has encoded."""

from __future__ import annotations

from typing import Any

from ..core.chat import ChatOptions
from ..core.request import Completion
from .json_text import JsonObject
from .model import JobModel


def chat_options(model: JobModel, chat: ChatOptions, is_constrained: bool) -> dict[str, Any]:
    from ..api.answers import THOUGHT

    return {"tools": chat.tools, THOUGHT: (is_constrained and model.thought(chat)) or False}


def is_more_than_text(done: Completion) -> bool:
    """Whether the answer has reasoning or tool calls."""
    message: JsonObject = done.message or {}
    return any(value for name, value in message.items() if name not in ("role", "content"))
