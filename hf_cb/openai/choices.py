"""The choices of a response, written in parts as their answers grow. A whole choice is one part.

The order of the keys is part of the stored format: a resumed file has the bytes of an unbroken run.
"""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..api.frontend import Frontend
from ..api.prepared import Progress
from ..core.chat import CALLS, JsonObject, reasoning_in
from ..core.request import Score
from ..decoding.messages import start_of
from ..decoding.text import TextStream
from .bodies import Body, is_ids
from .completions import is_more_than_text
from .decoder import AnswerDecoder, first_of
from .logprobs import Layouts, ScoredToken, steps_of
from .messages import text_of


@dataclass
class AskedPrompt:
    """One prompt of a body, and what the response says of it."""

    sent: Any  # as a chat or as token ids
    decoder: AnswerDecoder
    budget: int
    body: Body
    score: Score = field(default_factory=lambda: Score([], [], []))  # of its `pair`

    @property
    def pair(self) -> tuple[list[int], list[int]] | None:
        """What has to be scored, if anything: all of the prompt but its first token."""
        ids = self.decoder.prompt
        return (ids[:1], ids[1:]) if self.body.scored_by and len(ids) > 1 else None

    @property
    def layouts(self) -> Layouts:
        return Layouts(self.decoder.detokenizer, self.body.return_tokens_as_token_ids)

    def echo(self) -> str:
        """Return the prompt if the request asks for it. A text is not decoded, which may alter it."""
        if not self.body.echoes:
            return ""
        return self.decoder.prompt_text() if is_ids(self.sent) else text_of(self.sent)

    def echoed_logprobs(self, echo: str) -> JsonObject:
        steps, decoder = self._steps(self.body.alternatives or 0), self.decoder
        return self.layouts.of_an_echo(decoder.prompt[0], steps, decoder.prompt_offsets(echo))

    def fields(self) -> JsonObject:
        """Return those of vLLM's fields about it that the body asks for."""
        fields: JsonObject = {}
        if (alternatives := self.body.prompt_logprobs) is not None:
            steps = self._steps(alternatives)
            fields["prompt_logprobs"] = self.layouts.of_a_prompt(steps, self.score)
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = self.decoder.prompt
        return fields

    def _steps(self, alternatives: int) -> list[ScoredToken]:
        score = self.score
        tops = zip(score.top_tokens or (), score.top_logprobs or (), strict=True)
        return steps_of(score.tokens, score.logprobs, tops, alternatives)


class ChoiceWriter:
    """The writer of one choice, which `name` tells from all others. Nothing that it writes is taken back."""

    def __init__(self, prompt: AskedPrompt, name: str, frontend: Frontend) -> None:
        self._prompt, self._name, self._frontend = prompt, name, frontend
        self._body, self._decoder, self._echo = prompt.body, prompt.decoder, prompt.echo()
        self._stream = TextStream(prompt.decoder.detokenizer)
        self._told: Counter[str] = Counter()  # the length of each field so far
        self._offsets: list[int] = []  # of the tokens that have been told
        self._is_first = True

    def write(self, answer: Progress) -> JsonObject:
        """Return what the answer has gained since the last call. Its text leaves out the stop string."""
        body, reason = self._body, answer.finish_reason
        spoken = answer.tokens[: -1 if reason == "eos" else None]
        if body.kind == "tokens":
            text, end = "", None
        elif reason:
            text, end = self._decoder.text(spoken), self._decoder.stop_at(spoken)
        else:
            text = self._decoder.settled(spoken, self._stream)
            end = len(self._before_any_stop(text))

        choice: JsonObject = {}
        if body.kind == "chat":
            message = self._message(answer, text[:end], "" if end is None else text[end:])
            choice["delta" if body.stream else "message"] = message
        elif body.kind == "text":
            choice["text"] = self._echo * self._is_first + self._new("text", text[:end])
        choice["logprobs"], listed = self._logprobs(answer, spoken, end)
        choice["finish_reason"] = reason and self._finish_reason(answer, end is not None)

        count = len(answer.tokens) if reason else listed
        new, self._told["tokens"] = slice(self._told["tokens"], count), count
        if body.return_token_ids or body.kind == "tokens":
            choice["token_ids"] = answer.tokens[new]
        if answer.weight_versions is not None:
            choice["weight_versions"] = answer.weight_versions[new]
        if body.kind == "text" and self._is_first:
            choice |= self._prompt.fields()
        self._is_first = False
        return choice

    def _new(self, field: str, so_far: Any) -> Any:
        told, self._told[field] = self._told[field], len(so_far)
        return so_far[told:]

    def _finish_reason(self, answer: Progress, has_stop: bool) -> str:
        reason = self._frontend.finish_reason(answer, self._prompt.budget)
        if reason in ("length", "time") and not has_stop:
            return "length"
        return CALLS if self._told[CALLS] else "stop"

    def _message(self, answer: Progress, text: str, tail: str) -> JsonObject:
        """Return the new part of the message. `tail` is the answer from its stop string on."""
        parsed = answer.message or {"content": text}
        content, reasoning = parsed["content"], reasoning_in(parsed) or ""
        cut = (
            partial(self._up_to_stop, tail=tail) if answer.finish_reason else self._before_any_stop
        )
        if answer.message and content:
            content = cut(content)
        elif answer.message:
            reasoning = cut(reasoning)
        may_call = answer.message and getattr(self._body, "tools", None)
        is_empty = answer.finish_reason and not (content or is_more_than_text(parsed) or may_call)
        new_content = self._new("content", content) or ("" if is_empty else None)
        message: JsonObject = {"content": new_content}
        if not self._body.stream:
            message = {"role": "assistant", **message, "refusal": None}
        if new := self._new("reasoning", reasoning):
            message["reasoning"] = new
        if calls := self._new(CALLS, list(enumerate(parsed.get(CALLS, ())))):
            message[CALLS] = [self._call(index, call) for index, call in calls]
        return message

    def _call(self, index: int, call: JsonObject) -> JsonObject:
        name, arguments = call["function"]["name"], call["function"].get("arguments", {})
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return ({"index": index} if self._body.stream else {}) | {
            "id": call.get("id") or f"call_{self._name}_{index}",
            "type": "function",
            "function": {"name": name, "arguments": text},
        }

    def _before_any_stop(self, text: str) -> str:
        """Return as much of a growing text as no stop string can take away."""
        stops = self._body.stop or ()
        if any(stop.lstrip().startswith(text) for stop in stops):
            return ""
        begun = (start_of(stop, text) for stop in stops)
        return text[: first_of([*map(text.find, stops), *begun])]

    def _up_to_stop(self, text: str, tail: str) -> str:
        """Cut the answer's `tail` off a field of its message, whose blanks a parser may have stripped."""
        first = max(len(text) - len(tail), 0)
        if (end := first_of(text.find(stop, first) for stop in self._body.stop or ())) is not None:
            return text[:end]
        return "" if text == tail.strip() else text.removesuffix(tail.rstrip())

    def _logprobs(
        self, answer: Progress, spoken: list[int], end: int | None
    ) -> tuple[JsonObject | None, int]:
        """Describe the new tokens that start before the character `end`. Return that, and how many are told.

        The EOS is left out, except after an echo, where an evaluation counts on a new token. A client
        that asks for ids gets every token in the end.
        """
        body, layouts, first = self._body, self._prompt.layouts, self._told["tokens"]
        if body.alternatives is None:
            return None, len(answer.tokens)
        has_ids = body.return_token_ids or body.return_tokens_as_token_ids
        tokens = answer.tokens if has_ids or body.echoes else spoken
        if has_ids and answer.finish_reason:
            end = None
        if body.kind == "text" or (body.kind == "chat" and body.stop):
            offsets = self._decoder.offsets(tokens, self._offsets)
            self._offsets += [offset for offset in offsets if end is None or offset < end]
            tokens = tokens[: len(self._offsets)]
        logprobs, tops = answer.logprobs[first:], answer.tops[first:]
        steps = steps_of(tokens[first:], logprobs, tops, body.alternatives)
        if body.kind != "text":
            lay_out = layouts.of_a_chat if body.kind == "chat" else layouts.of_tokens
            return lay_out(steps), len(tokens)
        own = layouts.of_a_text(steps, [len(self._echo) + at for at in self._offsets[first:]])
        if body.echoes and self._is_first:
            echoed = self._prompt.echoed_logprobs(self._echo)
            own = {key: before + own[key] for key, before in echoed.items()}
        return own, len(tokens)
