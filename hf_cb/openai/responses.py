"""The choices of a response in OpenAI's format, from `Completion`s.

The order of the keys is part of the stored format: a resumed file has the bytes of an unbroken run.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from ..api.frontend import Frontend
from ..core.chat import JsonObject, reasoning_in
from ..core.request import Completion, Score
from ..decoding.text import Detokenizer
from .bodies import Body, CompletionBody, is_ids
from .completions import alternatives, is_more_than_text
from .decoder import AnswerDecoder
from .messages import text_of

_IMPOSSIBLE = -9999.0  # OpenAI writes this in place of a log-probability of minus infinity


@dataclass
class ChoiceBuilder:
    """The maker of the `choices` that answer one prompt of a request."""

    sent: Any  # the prompt, as a chat or as token ids
    decoder: AnswerDecoder
    budget: int
    body: Body
    frontend: Frontend
    score: Score | None = None  # of its `pair`, once that is known

    @property
    def pair(self) -> tuple[list[int], list[int]] | None:
        """What has to be scored for `echo`: all of the prompt but its first token."""
        prompt, is_due = self.decoder.prompt, self._echoes and self.body.alternatives is not None
        return (prompt[:1], prompt[1:]) if is_due and len(prompt) > 1 else None

    def choice(self, done: Completion, name: str) -> JsonObject:
        """Return a choice, which `name` tells from all others. Its text leaves out the stop string."""
        end = self.decoder.stop_at(done.tokens)
        whole = self.decoder.text(done.tokens)
        text = whole[:end]
        is_cut_off = end is None and self.frontend.finish_reason(done, self.budget) == "length"
        if self.body.is_chat:
            choice: JsonObject = {
                "message": self._message(done, text, len(whole) - len(text), name)
            }
        else:
            choice = {"text": self._echo() + text}
        choice["logprobs"] = None if self.body.alternatives is None else self._logprobs(done, end)
        has_calls = "tool_calls" in choice.get("message", ())
        choice["finish_reason"] = "length" if is_cut_off else "tool_calls" if has_calls else "stop"
        return choice

    def _message(self, done: Completion, text: str, stopped: int, name: str) -> JsonObject:
        """`stopped` counts the answer's characters from its stop string on."""
        message: JsonObject = {"role": "assistant", "content": text, "refusal": None}
        if not (parsed := done.message):
            return message
        content, reasoning = parsed["content"], reasoning_in(parsed)
        may_be_null = is_more_than_text(done) or getattr(self.body, "tools", None)
        message["content"] = self._up_to_stop(content, stopped) or (None if may_be_null else "")
        if reasoning:
            message["reasoning"] = self._up_to_stop(reasoning, 0 if content else stopped)
        if calls := parsed.get("tool_calls"):
            message["tool_calls"] = [
                _call(one["function"], one.get("id") or f"call_{name}_{i}")
                for i, one in enumerate(calls)
            ]
        return message

    def _up_to_stop(self, text: str, stopped: int) -> str:
        places = (text.find(stop, max(len(text) - stopped, 0)) for stop in self.body.stop or ())
        return text[: min((place for place in places if place >= 0), default=None)]

    @property
    def _echoes(self) -> bool:
        return isinstance(self.body, CompletionBody) and self.body.echo

    def _echo(self) -> str:
        """Return the prompt if the request asks for it. A text is not decoded, which may alter it."""
        if not self._echoes:
            return ""
        return self.decoder.prompt_text() if is_ids(self.sent) else text_of(self.sent)

    def _of_the_prompt(self) -> JsonObject:
        """Describe the prompt's tokens. As at OpenAI, the first has nulls, since nothing comes before it."""
        pieces, prompt, score = (
            self.frontend.detokenizer,
            self.decoder.prompt,
            self.score or Score([], [], []),
        )
        logprobs = [max(logprob, _IMPOSSIBLE) for logprob in score.logprobs]
        steps = zip(prompt[1:], logprobs, alternatives(score), strict=True)
        return {
            "tokens": [_name(token, pieces) for token in prompt],
            "token_logprobs": [None, *logprobs],
            "top_logprobs": [
                None,
                *(_by_name([*top, (token, p)], pieces) for token, p, top in steps),
            ],
            "text_offset": self.decoder.prompt_offsets(self._echo()),
        }

    def _logprobs(self, done: Completion, end: int | None) -> JsonObject:
        """Describe the tokens that start before the character `end`, leaving out EOS."""
        pieces, tokens = (
            self.frontend.detokenizer,
            done.tokens[: -1 if done.finish_reason == "eos" else None],
        )
        if self._echoes:  # an evaluation counts on the new token being there, whichever it is
            tokens = done.tokens
        offsets = [offset for offset in self.decoder.offsets(tokens) if end is None or offset < end]
        steps = [
            (token, max(logprob, _IMPOSSIBLE), [(other, max(p, _IMPOSSIBLE)) for other, p in top])
            for token, logprob, top in zip(
                tokens[: len(offsets)], done.logprobs or (), alternatives(done), strict=False
            )
        ]
        if self.body.is_chat:
            content = [
                _entry(token, p, pieces) | {"top_logprobs": [_entry(*one, pieces) for one in top]}
                for token, p, top in steps
            ]
            return {"content": content, "refusal": None}
        own: JsonObject = {
            "tokens": [_name(token, pieces) for token, _, _ in steps],
            "token_logprobs": [logprob for _, logprob, _ in steps],
            "top_logprobs": [_by_name([*top, (token, p)], pieces) for token, p, top in steps],
            "text_offset": [len(self._echo()) + offset for offset in offsets],
        }
        if not self._echoes:
            return own
        return {name: values + own[name] for name, values in self._of_the_prompt().items()}


def _call(function: JsonObject, id: str) -> JsonObject:
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": id, "type": "function", "function": {"name": function["name"], "arguments": text}}


def _by_name(likeliest_first: list[tuple[int, float]], pieces: Detokenizer) -> dict[str, float]:
    """Key log-probabilities by token text. Of two tokens spelt alike, the likelier is kept."""
    named: dict[str, float] = {}
    for token, logprob in likeliest_first:
        named.setdefault(_name(token, pieces), max(logprob, _IMPOSSIBLE))
    return named


def _entry(token: int, logprob: float, pieces: Detokenizer) -> JsonObject:
    return {"token": _name(token, pieces), "logprob": logprob, "bytes": list(pieces.shown(token))}


def _name(token: int, pieces: Detokenizer) -> str:
    return pieces.piece(token).decode(errors="backslashreplace")
