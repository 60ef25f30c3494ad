"""The check of a chat's options against its template."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..core.chat import ChatOptions
from ..model import compat

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # variables of templates
_OURS = ("messages", "tools", "add_generation_prompt", "chat_template")
_QUESTION = [{"role": "user", "content": "?"}]


class NotInTemplate(ValueError):
    """The error for an option that the chat template has no use for."""

    def __init__(self, option: str, why: str) -> None:
        super().__init__(f"`{option}` cannot be honoured: {why}")
        self.option, self.why = option, why


def template_of(encoder: Any, options: ChatOptions) -> str | None:
    """Return the text of the template that a tokenizer or a processor would use, if it has one."""
    own = getattr(encoder, "chat_template", None)
    if not own and hasattr(encoder, "image_processor"):
        own = encoder.tokenizer.chat_template
    if isinstance(own, Mapping):
        return own.get("tool_use" if options.tools and "tool_use" in own else "default")
    return own or None


def add_known_response_template(encoder: Any) -> None:
    """Give a tokenizer or a processor that has none TRL's response template, if TRL knows its chat's."""
    if encoder.chat_template and not getattr(encoder, "tokenizer", encoder).response_template:
        with suppress(ImportError, ValueError):
            from trl.chat_template_utils import add_response_schema

            add_response_schema(encoder)


def name_of(encoder: Any) -> str:
    """Name a tokenizer's or a processor's model, for an error."""
    return getattr(encoder, "tokenizer", encoder).name_or_path or "this tokenizer"


def template_arguments(encoder: Any, options: ChatOptions) -> dict[str, Any]:
    """Turn the options into keywords of `apply_chat_template`. Raises for any that it would pass over."""
    template, kwargs = template_of(encoder, options), options.chat_template_kwargs
    if not isinstance(kwargs, Mapping | None):
        raise ValueError(f"`chat_template_kwargs` must be a dict, not a {type(kwargs).__name__}")
    if options.continue_final_message not in (None, True, False):
        raise ValueError("`continue_final_message` must be True or False")
    arguments: dict[str, Any] = {"chat_template": template} if template else {}
    known = compat.template_variables(template) if template and options.given else frozenset()
    for name in kwargs or ():
        if name not in known or name in _OURS:
            others = ", ".join(f"`{one}`" for one in sorted(known.difference(_OURS))) or "none"
            why = f"the chat template takes no argument {name!r:.60}; it reads {others}"
            raise NotInTemplate("chat_template_kwargs", why)
    if options.tools:
        if "tools" not in known:
            why = (
                f"the chat template of {name_of(encoder)} never reads them; use one that does, or "
                "describe them in the chat and pass its token ids"
            )
            raise NotInTemplate("tools", why)
        arguments["tools"] = options.tools
    render = _renderer(encoder, arguments)
    effort = _effort(options.reasoning_effort, known, render) if options.reasoning_effort else {}
    if clash := [
        name for name, value in effort.items() if (kwargs or {}).get(name, value) != value
    ]:
        raise ValueError(f"`reasoning_effort` and `{clash[0]}` of `chat_template_kwargs` disagree")
    goes_on = bool(options.continue_final_message)
    ending = {"continue_final_message": True} if goes_on else {}
    return {**arguments, **effort, **(kwargs or {}), **ending, "add_generation_prompt": not goes_on}


def _renderer(encoder: Any, arguments: dict[str, Any]) -> Callable[..., str]:
    def render(chat: list[Any], **more: Any) -> str:
        return str(encoder.apply_chat_template(chat, tokenize=False, **arguments | more))

    return render


def _effort(effort: object, known: frozenset[str], render: Callable[..., str]) -> dict[str, Any]:
    if not isinstance(effort, str):
        raise ValueError(f"`reasoning_effort` must be a string, such as 'low', not {effort!r:.40}")
    if effort != "none":
        if "reasoning_effort" not in known:
            raise NotInTemplate("reasoning_effort", "the chat template has no levels of effort")
        return {"reasoning_effort": effort}
    for name in known.intersection(_THINKING_SWITCHES):
        on, off = (
            render(_QUESTION, add_generation_prompt=True, **{name: v}) for v in (True, False)
        )
        if on != off:
            return {name: False}
    why = "the chat template has no `enable_thinking`, to turn thinking off with"
    raise NotInTemplate("reasoning_effort", why)
