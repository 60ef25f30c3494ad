"""The body of a request, checked. A field is honoured, has no bearing on the answer, or is refused."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..chats import Chat, images_of, read_chat
from ..images import ImageFolder
from ..json_text import JsonObject
from ..model import sampling
from ..text import utf8_size

MAX_CHOICES, MAX_TOP, MAX_STOPS = 2048, 20, 64
_GREEDY_BELOW = 1e-5  # a lower temperature would overflow the scores

_WITHOUT_EFFECT = """user metadata store service_tier safety_identifier prediction prompt_cache_key
    prompt_cache_options prompt_cache_retention parallel_tool_calls""".split()
# What we cannot honour, and the values that ask for nothing.
_ONLY_WHEN_OFF: dict[str, tuple[object, ...]] = {
    "stream": (False,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "suffix": ("",),
}


class RequestError(ValueError):
    """The `error` of a line of the output."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_request"):
        super().__init__(message)
        self.param, self.code = param, code


class Body(NamedTuple):
    """As plain JSON."""

    is_chat: bool
    prompts: list[Chat | list[int]]  # a text is a chat of one message
    n: int
    max_tokens: int | None
    seed: int | None
    stop: list[str] | None
    top: int | None  # alternatives for each token; None for no log-probabilities at all
    echo: bool
    thinks: bool  # False to turn the template's thinking off
    penalties: JsonObject  # the arguments of `Penalties`, if any is set
    options: JsonObject  # of a `Request`

    def chats(self) -> list[Chat]:
        return [prompt for prompt in self.prompts if not is_ids(prompt)]  # type: ignore[misc]

    def images(self) -> list[str]:
        return [image for chat in self.chats() for image in images_of(chat)]


def is_ids(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(type(one) is int for one in prompt)


def read_body(given: JsonObject, is_chat: bool, folder: ImageFolder) -> Body:
    """Images are sought from `folder`."""
    fields = _Fields(given)
    fields.take("model", str)
    with _about("messages" if is_chat else "prompt"):
        prompts: list[Chat | list[int]]
        prompts = [_chat(fields, folder)] if is_chat else _prompts(fields, folder)
    n = fields.whole("n", 1, MAX_CHOICES // len(prompts)) or 1
    budget, echo, thinks = fields.whole("max_tokens", 1), False, True
    if is_chat:
        newer = fields.whole("max_completion_tokens", 1)
        if budget and newer and budget != newer:
            raise RequestError(
                "`max_tokens` and `max_completion_tokens` differ; give one", "max_tokens"
            )
        budget, top = newer or budget, _top_of_chat(fields)
        thinks = _thinks(fields)
    else:
        top, echo = fields.whole("logprobs", 0, MAX_TOP), bool(fields.take("echo", bool))
        if echo and top is not None:
            raise _unsupported("echo", " together with `logprobs`")
        if fields.whole("best_of", 1) not in (None, 1, n):
            raise _unsupported("best_of", " unless it equals `n`")
    seed, stop = fields.take("seed", int), _stop(fields)
    body = Body(
        is_chat,
        prompts,
        n,
        budget,
        seed,
        stop,
        top,
        echo,
        thinks,
        _penalties(fields),
        _options(fields),
    )
    fields.refuse_the_rest()
    return body


class _Fields:
    """Each is taken out as it is read, so none can be overlooked. Null is the same as absent."""

    def __init__(self, given: JsonObject) -> None:
        self._left = {name: value for name, value in given.items() if value is not None}

    def take(self, name: str, kind: Any) -> Any:
        value = self._left.pop(name, None)
        if kind is int and isinstance(value, float) and value.is_integer():  # as pandas writes one
            value = int(value)
        if not isinstance(value, kind | None) or (isinstance(value, bool) and kind is not bool):
            raise RequestError(f"`{name}` has the wrong type: {value!r:.60}", name)
        return value

    def number(self, name: str, least: float, most: float, kind: Any = int | float) -> Any:
        value = self.take(name, kind)
        if value is not None and not least <= value <= most:
            raise RequestError(
                f"`{name}` must be from {least} to {most:,}, not {value!r:.40}", name
            )
        return value

    def whole(self, name: str, least: int, most: int = 10**9) -> int | None:
        value: int | None = self.number(name, least, most, int)
        return value

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            if name not in _WITHOUT_EFFECT and value not in _ONLY_WHEN_OFF.get(name, ()):
                raise _unsupported(name)


def _unsupported(name: str, when: str = "") -> RequestError:
    name = name[:100]
    return RequestError(f"hf-cb cannot honour `{name}`{when}", name, "unsupported_parameter")


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(str(error), name) from None


def _chat(fields: _Fields, folder: ImageFolder) -> Chat:
    messages = fields.take("messages", list)
    if messages is None:
        raise ValueError("`messages` is missing")
    chat = read_chat(messages, folder)
    for given, message in zip(messages, chat, strict=True):
        for name in message.keys() - {"role", "content", "name"}:
            if message[name]:  # most templates would leave it out without a word
                raise _unsupported(name, " in a message")
        for part in given["content"] if isinstance(given.get("content"), list) else ():
            image = part.get("image_url") if isinstance(part, dict) else None
            if isinstance(image, dict) and image.get("detail") == "low":
                raise _unsupported("detail", ": images are read at the processor's own size")
    return chat


def _prompts(fields: _Fields, folder: ImageFolder) -> list[Chat | list[int]]:
    given = fields.take("prompt", str | list)
    given = [given] if isinstance(given, str) or is_ids(given) else given
    if not given or not all(isinstance(one, str) or is_ids(one) for one in given):
        raise ValueError("`prompt` must be a text, a list of token ids, or a list of either")
    if len(given) > MAX_CHOICES:
        raise ValueError(f"`prompt` may hold at most {MAX_CHOICES:,} prompts")
    return [
        one if is_ids(one) else read_chat([{"role": "user", "content": one}], folder)
        for one in given
    ]


def _top_of_chat(fields: _Fields) -> int | None:
    is_on, top = fields.take("logprobs", bool), fields.whole("top_logprobs", 0, MAX_TOP)
    if top and not is_on:
        raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
    return top or 0 if is_on else None


def _thinks(fields: _Fields) -> bool:
    effort = fields.take("reasoning_effort", str)
    if effort not in (None, "none"):
        raise _unsupported("reasoning_effort", ' unless it is "none"')
    return effort is None


def _stop(fields: _Fields) -> list[str] | None:
    if (given := fields.take("stop", str | list)) is None:
        return None
    stop = [given] if isinstance(given, str) else given
    with _about("stop"):
        if len(stop) > MAX_STOPS or not all(isinstance(one, str) and one for one in stop):
            raise ValueError(f"`stop` must be a text or a list of up to {MAX_STOPS}, none empty")
        utf8_size("".join(stop), "`stop`")
    return stop


def _penalties(fields: _Fields) -> JsonObject:
    bias = fields.take("logit_bias", dict) or {}
    for token, value in bias.items():
        is_id = token.isascii() and token.isdecimal() and len(token) < 10
        if not (is_id and isinstance(value, int | float) and -100 <= value <= 100):
            raise RequestError("`logit_bias` must map token ids to -100 to 100", "logit_bias")
    penalties = {
        "frequency": fields.number("frequency_penalty", -2, 2) or 0,
        "presence": fields.number("presence_penalty", -2, 2) or 0,
        "bias": bias,
    }
    return penalties if any(penalties.values()) else {}


def _options(fields: _Fields) -> JsonObject:
    """With OpenAI's defaults. `top_k` and the three after it are as in vLLM.

    None leaves an option to the checkpoint, so a 0 must stay a 0.
    """
    temperature, top_p = fields.number("temperature", 0, 2), fields.number("top_p", 0, 1)
    temperature, top_p = (1 if value is None else value for value in (temperature, top_p))
    options = sampling(temperature if temperature >= _GREEDY_BELOW and top_p else 0, top_p)
    top_k, min_p = fields.whole("top_k", -1), fields.number("min_p", 0, 1)
    if options["do_sample"]:  # else the likeliest token wins, which these never ban
        options |= {"top_k": max(top_k or 0, 0), "min_p": None if min_p is None else float(min_p)}
    penalty = fields.number("repetition_penalty", 0.01, 100)
    return options | {
        "repetition_penalty": penalty and float(penalty),
        "min_new_tokens": fields.whole("min_tokens", 0),
        "json_schema": _schema(fields.take("response_format", dict)),
    }


def _schema(form: JsonObject | None) -> JsonObject | None:
    if form is None or form.get("type") == "text":
        return None
    if form.get("type") == "json_object":
        return {"type": "object"}
    wrapper = form.get("json_schema") if form.get("type") == "json_schema" else None
    if isinstance(wrapper, dict) and isinstance(schema := wrapper.get("schema"), dict):
        return schema
    raise RequestError(
        "`response_format` must have the `type` text, json_object, or json_schema with "
        "`json_schema.schema`",
        "response_format",
    )
