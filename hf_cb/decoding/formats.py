"""Records of how a model writes its turns, and of how one request's answer is to be read."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..core.chat import REASONING, CallFrame, JsonObject, Thought
from .control import ControlTokens
from .tools import ToolChoice


class ChatFormat(NamedTuple):
    """What a chat template and a response template say of a turn. `inputs/formats.py` learns it."""

    control: ControlTokens
    header: str = ""  # from the end of a user's text to the start of the turn
    thought: Thought | None = None
    thinks: bool = False  # the chat template knows of thoughts, and not only the response template
    reasoning_field: str = REASONING[0]
    content_opening: str = ""
    ending: str = ""  # the control token after the content
    call_opening: str = ""  # up to the first call's name
    frame: CallFrame | None = None
    # A string argument, from its key on, if not in JSON.
    around_value: tuple[str, str] | None = None
    parser: JsonObject | None = None  # the response template, less the thought that `thought` marks
    misread: tuple[Any, Any] | None = None  # an argument, and what the parser makes of it


class AnswerFormat(NamedTuple):
    """All that is known of an answer before its first token."""

    chat: ChatFormat
    choice: ToolChoice
    eos: frozenset[int] = frozenset()
    thought: Thought | None = None  # if one may come, or has begun
    is_thinking: bool = False  # the prompt has opened it
    prefill: str = ""  # the prompt's part of the answer, after any thought
    is_constrained: bool = False
    frame: CallFrame | None = None  # of the calls that a constraint allows
