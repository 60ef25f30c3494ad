"""What each route answers: a JSON object, or the chunks of a stream."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any, TypeVar

from pydantic import Field

from ..api.asynchronous import Channel
from ..api.frontend import Frontend
from ..api.prepared import PreparedRequest
from ..core.chat import JsonObject
from ..core.variant import BASE
from ..inputs.reader import check_tokens
from ..model.adapters import names_of
from ..model.limits import context_length, input_vocabulary
from ..openai.bodies import Body, ChatBody, CompletionBody, Fields, SentPrompt, TokensBody, is_ids
from ..openai.errors import RequestError
from ..openai.exchange import Exchange, encode_prompt
from ..openai.messages import images_of
from ..openai.responses import Response
from .defaults import Defaults
from .jobs import CLOSED, Jobs, Pacer, in_clients_words
from .limits import Load, check_images

T = TypeVar("T")
BodyT = TypeVar("BodyT", bound=Body)
Answer = JsonObject | AsyncIterator[list[JsonObject]]
Handler = Callable[[JsonObject, ExitStack], Coroutine[Any, Any, Answer]]


class _TokenizeText(CompletionBody):
    prompt: str = Field(description="be a text")
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _TokenizeChat(ChatBody):
    return_token_strs: bool = False


class _Detokenize(Fields):
    tokens: list[Any] = Field(
        max_length=10**6, description="be a list of up to a million token ids"
    )


class Routes:
    """The handlers, in a `table`. Each takes a body, and a stack for what to free when the client has gone."""

    def __init__(self, channel: Channel, frontend: Frontend, name: str, defaults: Defaults) -> None:
        self._channel, self._frontend, self._name = channel, frontend, name
        self._defaults, self._pacer = defaults, Pacer()
        self._ids, self._created, self.load = count(), int(time.time()), Load()
        self.table: dict[str, Handler] = {
            "GET /health": self._health,
            "GET /v1/models": self._models,
            "POST /v1/chat/completions": partial(self._answer, ChatBody),
            "POST /v1/completions": partial(self._answer, CompletionBody),
            "POST /inference/v1/generate": self._generate,
            "POST /tokenize": self._tokenize,
            "POST /detokenize": self._detokenize,
            "GET /tokenizer_info": self._tokenizer_info,
        }

    @property
    def _context_length(self) -> int | None:
        return context_length(self._frontend.model.config.get_text_config(decoder=True))

    async def _health(self, *_: object) -> JsonObject:
        return {}

    async def _models(self, *_: object) -> JsonObject:
        card = {"object": "model", "created": self._created, "owned_by": "hf-cb"}
        parents = {self._name: None} | dict.fromkeys(names_of(self._frontend.model), self._name)
        cards = [
            {"id": id, **card, "parent": parent, "max_model_len": self._context_length}
            for id, parent in parents.items()
        ]
        return {"object": "list", "data": cards}

    async def _tokenizer_info(self, *_: object) -> JsonObject:
        tokenizer = self._frontend.tokenizer
        names = ("bos_token", "eos_token", "pad_token", "chat_template")
        about = {name: getattr(tokenizer, name) for name in names}
        return about | {"tokenizer_class": type(tokenizer).__name__}

    async def _tokenize(self, given: JsonObject, held: ExitStack) -> JsonObject:
        kind = _TokenizeChat if "messages" in given else _TokenizeText
        body, (sent,) = await self._check(kind, given)

        def encode(frontend: Frontend) -> JsonObject:
            self._adapter_of(body)
            if isinstance(body, _TokenizeText) and not body.add_special_tokens:
                tokens = frontend.tokenizer.encode(body.prompt, add_special_tokens=False)
            else:
                tokens = encode_prompt(sent, body, frontend).ids
            wants_names = given.get("return_token_strs")
            names = frontend.tokenizer.convert_ids_to_tokens(tokens) if wants_names else None
            return {"count": len(tokens), "tokens": tokens, "token_strs": names}

        return await self._read(encode) | {"max_model_len": self._context_length}

    async def _detokenize(self, given: JsonObject, held: ExitStack) -> JsonObject:
        body = _Detokenize.read(given)
        if body.tokens and not is_ids(body.tokens):
            raise RequestError("`tokens` must be a list of token ids", "tokens")

        def decode(frontend: Frontend) -> str:
            self._adapter_of(body)
            if body.tokens:
                check_tokens(tuple(body.tokens), input_vocabulary(frontend.model), "`tokens`")
            return frontend.detokenizer.decode(body.tokens, skips_special=False)

        return {"prompt": await self._read(decode)}

    async def _generate(self, given: JsonObject, held: ExitStack) -> Answer:
        if not isinstance(sampling := given.pop("sampling_params", None), dict):
            raise RequestError("`sampling_params` must be an object", "sampling_params")
        return await self._answer(TokensBody, sampling | given, held)

    async def _answer(self, kind: type[Body], given: JsonObject, held: ExitStack) -> Answer:
        body, prompts = await self._check(kind, given)
        held.enter_context(self.load.holding(choices=body.n * len(prompts)))
        seed = self._defaults.next_seed()
        exchange = await self._read(
            partial(Exchange, body, prompts, seed=seed, budget=self._defaults.budget)
        )
        held.enter_context(self.load.holding(bytes=exchange.footprint()))
        choices, pairs = await self._read(partial(self._prepare, exchange, body))
        jobs = Jobs(self._channel, self._pacer, choices, pairs, body.stream)
        held.callback(jobs.abandon)
        await jobs.wait()  # so that a job which is not admitted has a status of its own
        scores = [jobs.scores[index] for index in range(len(pairs))]
        name, model = secrets.token_hex(12), body.model or self._name
        response = exchange.response(scores, name, model, int(time.time()))
        if body.stream:
            return _chunks(jobs, response)
        return await asyncio.to_thread(lambda: response.whole(list(jobs.take().values())))

    async def _check(self, kind: type[BodyT], given: JsonObject) -> tuple[BodyT, list[SentPrompt]]:
        """Check all that needs no tokenizer, so that it is refused even during a pause."""

        def check() -> tuple[BodyT, list[SentPrompt]]:
            body = kind.read(self._defaults.under(given, kind))
            prompts = body.read_prompts(None)
            chats: list[Any] = [prompt for prompt in prompts if not is_ids(prompt)]
            check_images([image for chat in chats for image in images_of(chat)])
            return body, prompts

        return await _refusing(asyncio.to_thread(check))

    async def _read(self, read: Callable[[Frontend], T]) -> T:
        """Run a function on the reader's thread. If the server closes first, nobody would answer."""
        if self._channel.is_open:
            result = await _refusing(self._channel.read(read))
        if not self._channel.is_open:
            raise CLOSED()
        return result

    def _prepare(
        self, exchange: Exchange, body: Body, frontend: Frontend
    ) -> tuple[list[PreparedRequest], list[PreparedRequest]]:
        adapter, id = self._adapter_of(body), None
        choices, pairs = [], []
        try:
            for request in exchange.requests:
                request.options |= adapter
                choices.append(frontend.read(request, id := next(self._ids)))
            for pair in exchange.pairs:
                id = next(self._ids)
                pairs.append(frontend.read_pair(pair, id, exchange.top_logprobs, **adapter))
        except (ValueError, TypeError) as error:
            raise in_clients_words(error, id) from None
        return choices, pairs

    def _adapter_of(self, body: Fields) -> dict[str, Any]:
        """Return the option that picks the adapter which a body names as its `model`, if it does."""
        adapters = names_of(self._frontend.model)
        if body.model in (None, self._name):
            return {}
        if adapters and body.model in (*adapters, BASE):
            return {"adapter_name": body.model}
        known = ", ".join(map(repr, [self._name, *adapters]))
        message = f"there is no model {body.model!r:.100}; there is {known}"
        raise RequestError(message, "model", "model_not_found")


async def _refusing(reading: Awaitable[T]) -> T:
    """Await the reading of a request, whose errors for bad input or a missing package are for the client."""
    try:
        return await reading
    except RequestError:
        raise
    except (ValueError, ImportError) as error:
        raise RequestError(str(error)) from None


async def _chunks(jobs: Jobs, response: Response) -> AsyncIterator[list[JsonObject]]:
    while not jobs.have_ended:
        await jobs.wait()
        yield [chunk for news in jobs.take().items() for chunk in response.chunks(*news)]
    yield response.last_chunks()
