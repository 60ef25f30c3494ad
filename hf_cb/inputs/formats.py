"""A model's format for a turn, learnt by having its chat template write made-up ones."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template

from ..core.chat import CALLS, ID, NAME, REASONING, CallFrame, ChatOptions, JsonObject, Thought
from ..decoding.control import ControlTokens
from ..decoding.formats import AnswerFormat, ChatFormat
from ..decoding.messages import message_of
from ..decoding.tools import ToolChoice
from .chats import for_template
from .histories import MADE_UP_TOOL, made_up_call
from .reader import tokenizer_in
from .templates import template_of

_QUESTION, _THOUGHT, _CONTENT, _KEY, _VALUE = (f"q70913000{digit}" for digit in range(3, 8))
_ARGUMENTS = {_KEY: _VALUE, "z": "z"}
_AWKWARD = 'it\'s "a", (b)\n\\ é'
_TAG = r"(?:<[^<>]+>|\[[^][]+\])"
_LAST_TOKENS = 32  # of a prompt; enough for a marker
_USUAL = Thought("<think>", "</think>")

_Writer = Callable[..., str]  # takes the fields of a turn, and returns all text after the question


def format_of(encoder: Any, options: ChatOptions) -> ChatFormat:
    """Return the format of a tokenizer's or a processor's templates, which is learnt once."""
    tokenizer, template = tokenizer_in(encoder), template_of(encoder, options)
    parser = json.dumps(getattr(tokenizer, "response_template", None), ensure_ascii=False)
    return _learn(encoder, template or "", parser, len(tokenizer))


def after_prompt(format: AnswerFormat, ids: tuple[int, ...], may_have_begun: bool) -> AnswerFormat:
    """Add where the prompt leaves off: before a thought, within one, or within the answer.

    Unless the turn `may_have_begun`, the prompt ends as the template ends one.
    """
    chat, thought = format.chat, format.chat.thought
    decode = chat.control.detokenizer.decode
    text = decode(list(ids if may_have_begun else ids[-_LAST_TOKENS:]), skips_special=False)
    turn = text.rpartition(chat.header)[2] if chat.header and chat.header in text else ""
    turn *= may_have_begun
    if thought:
        _, is_opened, since = text.rpartition(thought.opening.strip())
        if is_opened and (not since.strip() or since in turn) and thought.closing not in since:
            return format._replace(thought=thought, is_thinking=True)
        turn = turn.partition(thought.closing)[2].lstrip() if thought.closing in turn else turn
        is_closed = text.rstrip().endswith(thought.closing)
        # A grammar should not lead a model that never thinks into a thought.
        thought = None if format.is_constrained and (is_closed or not chat.thinks) else thought
    if chat.parser:  # some templates go on after a tool's result with no header
        turn = load_response_template(chat.parser).truncate_past_last_anchor(turn)
    if chat.ending and chat.ending in turn:  # that was an earlier turn
        turn = ""
    return format._replace(thought=None if turn else thought, prefill=turn)


@lru_cache(maxsize=16)
def _learn(encoder: Any, template: str, response_template: str, size: int) -> ChatFormat:
    """The size is in the cache's key since tokens can be added."""
    write, parser = _writer(encoder, template), json.loads(response_template)
    fields = parser["fields"] if parser and load_response_template(parser) else {}  # it checks
    field = next(filter(fields.__contains__, REASONING), REASONING[0])
    prompt, plain = write(), write(content=_CONTENT)
    written = _written_thought(prompt, write(content=_CONTENT, reasoning_content=_THOUGHT))
    thought = written or _parsed_thought(fields.get(field, {}))
    thought = thought or (
        _USUAL if _USUAL.opening in template or _USUAL.closing in template else None
    )
    empty = ""  # a thought that a template begins or leaves empty
    if thought:
        opening, closing = (re.escape(marker.strip()) for marker in thought[:2])
        empty = rf"(?:{opening}\s*)?(?:{closing}\s*)?"
        fields.pop(field, None)
        fields.setdefault("content", {})
    header = re.sub(rf"{empty}\Z", "", prompt, count=1)

    def turn(text: str) -> str:
        rest = text.removeprefix(header) if text.startswith(header) else ""
        return re.sub(rf"\A\s*(?=\S){empty}", lambda m: m[0] * m[0].isspace(), rest)

    content_opening, has_content, ending = turn(plain).partition(_CONTENT)
    content_opening = content_opening * bool(has_content and content_opening.strip())
    if thought:
        thought = thought._replace(after=thought.after.removesuffix(content_opening))
    one, two = (turn(write(tool_calls=[made_up_call(_ARGUMENTS)] * count)) for count in (1, 2))
    known = [template, response_template.replace("\\", ""), prompt, plain, one, *(thought or ())]
    control = ControlTokens(tokenizer_in(encoder), "\n".join(known))
    frame, around = _frame(one, two), re.search(rf"{_KEY}(.*){_VALUE}(\s*{_TAG})", one, re.DOTALL)
    format = ChatFormat(
        control,
        header,
        thought,
        bool(written or (thought and any(marker.strip() in template for marker in thought[:2]))),
        field,
        content_opening,
        next(iter(control.pattern.findall(ending)), ""),
        one.partition(NAME)[0] * (NAME in one),
        frame,
        (around[1], around[2]) if around and not frame else None,
        parser,
    )
    return format._replace(
        misread=_misread(format, turn(write(tool_calls=[made_up_call({_KEY: _AWKWARD})])))
    )


def _writer(encoder: Any, template: str) -> _Writer:
    def write(**turn: Any) -> str:
        """Without a turn, write the prompt for one."""
        chat = [{"role": "user", "content": _QUESTION}]
        chat += [{"role": "assistant", "content": ""} | turn] * bool(turn)
        arguments = {"chat_template": template, "add_generation_prompt": not turn}
        try:
            messages = for_template(chat, encoder, arguments)
            text = encoder.apply_chat_template(messages, tokenize=False, **arguments)
        except Exception:  # a template may raise anything, as on a field that it does not know
            return ""
        return str(text).rpartition(_QUESTION)[2]

    return write


def _written_thought(prompt: str, whole: str) -> Thought | None:
    """Find the markers in a turn that has a thought, if the template has kept that."""
    around = rf"(.*){_THOUGHT}(\s*)({_TAG}|\S.*?)((?(3).*?)){_CONTENT}"
    if not (found := re.match(around, whole, re.DOTALL)):
        return None
    opening = found[1].removeprefix(prompt) if found[1].startswith(prompt) else ""
    if not opening.strip():  # the prompt opens it, or closes it
        opening = next(reversed(re.findall(rf"{_TAG}[^<[]*", found[1])), "")
    return Thought(opening.rstrip(), found[3], found[2], found[4]) if opening else None


def _parsed_thought(field: JsonObject) -> Thought | None:
    """Read the markers off a response template's field, if they are more than patterns."""

    def marker(side: str, pattern: str) -> str:
        if given := field.get(side):
            return (given if isinstance(given, str) else given[0]).strip()
        bare = re.sub(r"\\[sn][*+?]?", "", field.get(pattern, ""))
        return "" if re.search(r"(?<!\\)[][()|*+?.]", bare) else bare.replace("\\", "")

    closing = marker("close", "close_pattern")
    opening = marker("open", "open_pattern") or (
        _USUAL.opening if closing == _USUAL.closing else ""
    )
    return Thought(opening, closing) if opening and closing else None


def _frame(one: str, two: str) -> CallFrame | None:
    """Find the frame in turns of one call and of two, if they have the arguments as JSON."""
    for separators in ((", ", ": "), (",", ":")):
        arguments = json.dumps(_ARGUMENTS, separators=separators)
        opening, found, closing = one.partition(arguments)
        if found and NAME in opening and ID not in opening:
            parts = two.split(arguments)
            has_two = parts[::2] == [opening, closing] and NAME in parts[1]
            return CallFrame(opening, parts[1] if has_two else None, closing.rstrip(), separators)
    return None


def _misread(format: ChatFormat, turn: str) -> tuple[str, Any] | None:
    """Have the parser read a call that the template has written, and tell if it alters an argument."""
    tokenizer = format.control.detokenizer.tokenizer
    tokens = tokenizer.encode(turn, add_special_tokens=False)
    if not format.parser or _AWKWARD[-1] not in tokenizer.decode(tokens):
        return None
    for call in message_of(AnswerFormat(format, ToolChoice([MADE_UP_TOOL])), tokens).get(CALLS, ()):
        if (arguments := call["function"]["arguments"]) != {_KEY: _AWKWARD}:
            return _AWKWARD, arguments.get(_KEY) if isinstance(arguments, dict) else arguments
    return None
