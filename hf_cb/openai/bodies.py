"""The bodies of OpenAI's two kinds of request, and of vLLM's for token ids, as pydantic models.

Every field is honoured, ignored because it cannot change the answer, or refused. So a field that
is not declared here is refused. A field's `description`, if it has one, ends the sentence
"`name` must ..." in the error for a wrong value.
"""

from __future__ import annotations

import json
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ..core.chat import ChatOptions, JsonObject
from ..core.checks import utf8_size
from ..inputs.image_files import ImageFolder
from .errors import RequestError, plain_error, unsupported
from .messages import CheckedChat, check_size, read_chat

MAX_CHOICES, MAX_TOP, MAX_STOPS, MAX_COUNT = 2048, 20, 64, 10**9
MAX_STOP_SIZE, MAX_STOP_IDS = 10_000, 1024  # each is searched for after every token
SentPrompt = CheckedChat | list[int]  # a text is held as a chat of one message
_STOP_RULE = (
    f"be a text or a list of up to {MAX_STOPS}, none empty, of {MAX_STOP_SIZE:,} bytes in all"
)
_OF_A_MESSAGE = "role content name tool_calls tool_call_id reasoning reasoning_content".split()
_PROMPT_RULE = "be a text, a list of token ids, or a list of either"


def _as_integer(value: object) -> object:
    """Accept 3.0 for 3, since pandas writes a column of integers so if it has a gap."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _only(*allowed: object, when: str = "") -> AfterValidator:
    """Return a validator that refuses its field as unsupported, unless it has one of these values."""

    def check(value: object, info: ValidationInfo) -> object:
        if value not in allowed:
            raise unsupported(str(info.field_name), when)
        return value

    return AfterValidator(check)


_Integer = Annotated[int | None, BeforeValidator(_as_integer)]
FieldsT = TypeVar("FieldsT", bound="Fields")
_Ignored = Annotated[Any, Field(exclude=True)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class _PlainFormat(BaseModel):
    type: Literal["text", "json_object"]


class _NamedSchema(BaseModel):
    content: JsonObject = Field(alias="schema")


class _SchemaFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: _NamedSchema


class _StructuredOutputs(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    json_schema: JsonObject | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    choice: list[str] | None = None
    regex: str | None = None


class _Function(BaseModel):
    name: str


class _NamedFunction(BaseModel):
    type: Literal["function"]
    function: _Function


class _Allowed(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[_NamedFunction]


class _AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class _StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: _Ignored = None


class Fields(BaseModel):
    """The base of every body. Null counts as absent."""

    model_config = ConfigDict(strict=True, extra="forbid")

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: JsonObject) -> JsonObject:
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def read(cls: type[FieldsT], given: JsonObject) -> FieldsT:
        """Validate a body. Raises a `RequestError` that names the first field at fault."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise plain_error(error, cls, given) from None


class Body(Fields):
    """The fields that all requests for an answer share."""

    kind: ClassVar[Literal["chat", "text", "tokens"]]

    stream: bool = False
    stream_options: _StreamOptions | None = Field(
        None, description="have only `include_usage` and `continuous_usage_stats`"
    )
    n: Annotated[int, BeforeValidator(_as_integer)] = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: _Integer = Field(None, ge=0, le=MAX_COUNT)
    seed: _Integer = None
    stop: list[str] | None = Field(None, max_length=MAX_STOPS, description=_STOP_RULE)
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, description="map token ids to -100 to 100"
    )
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    response_format: _PlainFormat | _SchemaFormat | None = Field(
        None,
        description="have the `type` text, json_object, or json_schema with `json_schema.schema`",
    )

    # These are vLLM's additions. None leaves one to the model's generation config.
    top_k: _Integer = Field(0, ge=-1, le=MAX_COUNT)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    min_tokens: _Integer = Field(None, ge=0, le=MAX_COUNT)
    thinking_token_budget: _Integer = Field(None, ge=0, le=MAX_COUNT)
    structured_outputs: _StructuredOutputs | None = Field(
        None, description="have one of `json`, `json_object`, `choice` and `regex`"
    )
    ignore_eos: bool = False
    stop_token_ids: list[int] = Field(
        [], max_length=MAX_STOP_IDS, description=f"be a list of up to {MAX_STOP_IDS:,} token ids"
    )
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: _Integer = Field(None, ge=0, le=MAX_TOP)
    cache_salt: str | None = Field(
        None, min_length=1, max_length=1024, description="be a text of 1 to 1,024 characters"
    )

    # These cannot change the answer.
    user: _Ignored = None
    metadata: _Ignored = None
    store: _Ignored = None
    service_tier: _Ignored = None
    safety_identifier: _Ignored = None
    prediction: _Ignored = None
    prompt_cache_key: _Ignored = None
    prompt_cache_options: _Ignored = None
    prompt_cache_retention: _Ignored = None

    # These are not implemented, but clients often send the values that turn them off.
    priority: Annotated[_Ignored, _only(0)] = None
    functions: Annotated[_Ignored, _only([])] = None
    function_call: Annotated[_Ignored, _only("none", "auto")] = None
    modalities: Annotated[_Ignored, _only(["text"])] = None
    verbosity: Annotated[_Ignored, _only("medium")] = None
    suffix: Annotated[_Ignored, _only("")] = None

    @field_validator("stop", mode="before")
    @classmethod
    def _list_one_stop(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("stop")
    @classmethod
    def _check_stops(cls, stop: list[str]) -> list[str]:
        if not all(stop) or utf8_size("".join(stop), "`stop`") > MAX_STOP_SIZE:
            raise ValueError(f"`stop` must {_STOP_RULE}")
        return stop

    @property
    def budget(self) -> int | None:
        """The most new tokens that a choice may have, if the request says."""
        return self.max_tokens

    @property
    def scored_by(self) -> str | None:
        """The field that asks for the log-probabilities of the prompt, if any."""
        if self.prompt_logprobs is not None:
            return "prompt_logprobs"
        return "echo" if self.echoes and self.alternatives is not None else None

    @property
    def echoes(self) -> bool:
        return getattr(self, "echo", False)

    @model_validator(mode="after")
    def _check_limits(self) -> Body:
        if self.max_tokens == 0 and not self.echoes:
            raise RequestError(f"`max_tokens` must be from 1 to {MAX_COUNT:,}, not 0", "max_tokens")
        if self.stream_options and not self.stream:
            raise RequestError("`stream_options` needs `stream` to be true", "stream_options")
        if len(self._constraints()) > 1 or (self.structured_outputs and not self._constraints()):
            message = "give one constraint, in either `structured_outputs` or `response_format`"
            raise RequestError(message, "structured_outputs")
        return self

    @property
    def constraints(self) -> JsonObject:
        """The options of an `hf_cb.Request` that say what the answer must be."""
        return dict(self._constraints())

    def _constraints(self) -> list[tuple[str, Any]]:
        form, more = self.response_format, self.structured_outputs or _StructuredOutputs()
        any_object = {"type": "object"}
        found = [
            ("json_schema", form.json_schema.content if isinstance(form, _SchemaFormat) else None),
            ("json_schema", any_object if form and form.type == "json_object" else None),
            ("json_schema", any_object if more.json_object else None),
            ("json_schema", more.json_schema),
            ("choices", more.choice),
            ("regex", more.regex),
        ]
        return [(name, value) for name, value in found if value is not None]

    @property
    @abstractmethod
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list at each step. None for no log-probabilities."""

    @abstractmethod
    def read_prompts(self, folder: ImageFolder | None) -> list[SentPrompt]:
        """Check the prompts and return them, with each image's path resolved from `folder`.

        A dump of the body leaves the prompts out, so that a task holds them only in this form.
        """


class ChatBody(Body):
    """The body of a request to `/v1/chat/completions`."""

    kind = "chat"

    messages: list[Any] | None = Field(None, exclude=True)
    max_completion_tokens: _Integer = Field(None, ge=1, le=MAX_COUNT)
    logprobs: bool = False
    top_logprobs: _Integer = Field(0, ge=0, le=MAX_TOP)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        Field(None, description="be none, minimal, low, medium, high, xhigh or max")
    )
    tools: list[JsonObject] | None = Field(None, description="be a list of functions")
    tool_choice: Literal["none", "auto", "required"] | _NamedFunction | _AllowedTools | None = (
        Field(None, description="be none, auto, required, a named function, or `allowed_tools`")
    )
    parallel_tool_calls: bool | None = None

    # These are vLLM's additions.
    chat_template_kwargs: JsonObject | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _check_together(self) -> ChatBody:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            message = "`max_tokens` and `max_completion_tokens` differ; give one"
            raise RequestError(message, "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        if self.add_generation_prompt is self.continue_final_message:
            raise unsupported(
                "add_generation_prompt", " unless it is the opposite of `continue_final_message`"
            )
        if any(
            tool.get("type") != "function" or "function" not in tool for tool in self.tools or ()
        ):
            raise unsupported("tools", ' unless each has the `type` "function", and a `function`')
        check_size(json.dumps([self.tools, self.chat_template_kwargs], ensure_ascii=False))
        return self

    @property
    def chat(self) -> ChatOptions:
        return ChatOptions(*(getattr(self, name) for name in ChatOptions._fields))

    @property
    def budget(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def read_prompts(self, folder: ImageFolder | None) -> list[SentPrompt]:
        if self.messages is None:
            raise RequestError("`messages` is missing", "messages")
        chat = _chat(self.messages, folder, "messages")
        for message in self.messages:
            _refuse_unsupported(message)
        return [chat]


class CompletionBody(Body):
    """The body of a request to `/v1/completions`."""

    kind: ClassVar[Literal["text", "tokens"]] = "text"

    prompt: str | list[Any] | None = Field(None, exclude=True)
    logprobs: _Integer = Field(None, ge=0, le=MAX_TOP)
    echo: bool = False
    best_of: _Integer = Field(1, ge=1, le=MAX_COUNT)

    # Only a chat has tools, but clients send the values that turn them off.
    tools: Annotated[_Ignored, _only([])] = None
    tool_choice: Annotated[_Ignored, _only("none", "auto")] = None
    parallel_tool_calls: _Ignored = None

    @model_validator(mode="after")
    def _check_together(self) -> CompletionBody:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", " unless it equals `n`")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def read_prompts(self, folder: ImageFolder | None) -> list[SentPrompt]:
        given: Any = self.prompt
        given = [given] if isinstance(given, str) or is_ids(given) else given
        if len(given or ()) > MAX_CHOICES:
            raise RequestError(f"`prompt` may hold at most {MAX_CHOICES:,} prompts", "prompt")
        if not given or not all(isinstance(one, str) or is_ids(one) for one in given):
            raise RequestError(f"`prompt` must {_PROMPT_RULE}", "prompt")
        if self.n > (most := MAX_CHOICES // len(given)):
            raise RequestError(f"`n` must be from 1 to {most:,}, not {self.n}", "n")
        return [
            one if is_ids(one) else _chat([{"role": "user", "content": one}], folder, "prompt")
            for one in given
        ]


class TokensBody(CompletionBody):
    """The body of a request to vLLM's `/inference/v1/generate`, with its `sampling_params` merged in."""

    kind = "tokens"

    token_ids: list[Any] = Field(description="be a list of token ids")
    request_id: str | None = Field(None, max_length=1024)
    return_tokens_as_token_ids: Annotated[bool, _only(True)] = True
    prompt: Annotated[_Ignored, _only()] = None
    echo: Annotated[bool, _only(False)] = False

    # There is no text in its response, and no routes of experts.
    detokenize: _Ignored = None
    output_kind: _Ignored = None
    routed_experts_prompt_start: _Ignored = None

    def read_prompts(self, folder: ImageFolder | None) -> list[SentPrompt]:
        if not is_ids(self.token_ids):
            raise RequestError("`token_ids` must be a list of token ids", "token_ids")
        return [self.token_ids]


BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}


def is_ids(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and set(map(type, prompt)) == {int}


def _chat(messages: list[Any], folder: ImageFolder | None, field: str) -> CheckedChat:
    try:
        return read_chat(messages, folder)
    except ValueError as error:
        raise RequestError(str(error), field) from None


def _refuse_unsupported(message: JsonObject) -> None:
    """Refuse what a message asks for and would not get: most templates drop unknown fields."""
    for name, value in message.items():
        if value and name not in _OF_A_MESSAGE:
            raise unsupported(name, " in a message")
    for part in message["content"] if isinstance(message.get("content"), list) else ():
        image = part.get("image_url") if isinstance(part, dict) else None
        if isinstance(image, dict) and image.get("detail") == "low":
            raise unsupported("detail", ": images are read at the processor's own size")
