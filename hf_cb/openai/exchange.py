"""One exchange in OpenAI's format: a body becomes `Request`s, and their completions the response."""

from __future__ import annotations

from typing import Any

from transformers import MinPLogitsWarper

from ..api.frontend import Frontend
from ..core.request import Encoded, Request, Score
from ..decoding import noise_key
from ..decoding.stop_strings import AnswerStop
from ..inputs.templates import NotInTemplate
from ..model.limits import output_vocabulary
from .bodies import Body, ChatBody, SentPrompt, is_ids
from .choices import AskedPrompt
from .completions import sampling
from .decoder import AnswerDecoder
from .errors import RequestError, unsupported
from .messages import encode
from .responses import Response

_GREEDY_BELOW = 1e-5  # a lower temperature would overflow the scores
_TEXT_BUDGET = 16  # OpenAI's default for a text completion; a chat may fill the model's context
_CHAT_BUDGET = 2048  # if the model's config names no context length
_TOKEN_BYTES, _LOGPROB_BYTES = 32, 256  # as Python holds them


class Exchange:
    """The `requests` and the `pairs` to score that answer one body. A bad body raises a `ValueError`.

    Args:
        prompts: From `body.read_prompts`.
        seed: The numbers from which all choices draw, if the body has no seed.
        budget: It applies if the body has no token limit.
    """

    def __init__(
        self,
        body: Body,
        prompts: list[SentPrompt],
        frontend: Frontend,
        seed: list[int],
        budget: int | None,
    ) -> None:
        self._frontend, self._prompts = frontend, list[AskedPrompt]()
        self.requests: list[Request] = []
        self._tensor_bytes = 0
        seed, options = seed if body.seed is None else [body.seed], _options(body, frontend)
        for sent in prompts:
            prompt = encode_prompt(sent, body, frontend)
            room = _room_after(prompt, body, frontend)
            if body.scored_by and (frontend.model.config.is_encoder_decoder or prompt.nbytes):
                raise unsupported(
                    body.scored_by, ": no prompt with an image or an encoder is scored"
                )
            decoder, limit = AnswerDecoder(prompt.ids, body, frontend), _budget(body, budget, room)
            self._prompts.append(AskedPrompt(sent, decoder, limit, body))
            self._tensor_bytes += prompt.nbytes
            stops = body.stop and _stop_strings(body, decoder)
            own: dict[str, Any] = options | {"max_new_tokens": limit, "stop_strings": stops}
            for _ in range(body.n):
                self.requests.append(
                    Request(prompt, seed=noise_key(*seed, len(self.requests)), **own)
                )
        self.pairs = [prompt.pair for prompt in self._prompts if prompt.pair]
        self.top_logprobs = body.alternatives or 0 if body.echoes else 0  # of the pairs
        if body.prompt_logprobs is not None:  # a score has ranks only beside alternatives
            self.top_logprobs = max(self.top_logprobs, body.prompt_logprobs, 1)

    def footprint(self) -> int:
        """Estimate the bytes that its prompts take until the response is sent, with their scores."""
        each = _TOKEN_BYTES + _LOGPROB_BYTES * (1 + self.top_logprobs) * bool(self.pairs)
        tokens = sum(len(prompt.decoder.prompt) * prompt.body.n for prompt in self._prompts)
        return each * tokens + self._tensor_bytes

    def response(self, scores: list[Score], name: str, model: str, created: int = 0) -> Response:
        """Begin the response, from the scores of the `pairs`. Its choices are the `requests`, in order."""
        for prompt, score in zip((one for one in self._prompts if one.pair), scores, strict=True):
            prompt.score = score
        return Response(self._prompts, self._frontend, name, model, created)


def encode_prompt(sent: Any, body: Body, frontend: Frontend) -> Encoded:
    """Tokenise one of `body.read_prompts`."""
    chat = body.chat if isinstance(body, ChatBody) else None
    try:
        return Encoded(sent) if is_ids(sent) else encode(sent, chat, frontend)
    except NotInTemplate as error:
        raise unsupported(error.option, f": {error.why}") from None


def _room_after(prompt: Encoded, body: Body, frontend: Frontend) -> int | None:
    """Return the positions that a prompt leaves, of which there must be one."""
    try:
        return frontend.room_after(prompt, least=1)
    except ValueError as error:
        field = {"chat": "messages", "text": "prompt", "tokens": "token_ids"}[body.kind]
        raise RequestError(str(error), field, "context_length_exceeded") from None


def _budget(body: Body, default: int | None, room: int | None) -> int:
    if body.budget == 0:  # only the prompt is echoed, and this token is dropped
        return 1
    budget = body.budget or default or (_TEXT_BUDGET if body.kind == "text" else None)
    return min(budget or room, room) if room else budget or _CHAT_BUDGET


def _options(body: Body, frontend: Frontend) -> dict[str, Any]:
    """Return the options that all the body's requests have.

    One that is None is left to the model's generation config, so a 0 must stay a 0.
    """
    size = output_vocabulary(frontend.model)
    for name in ("logit_bias", "stop_token_ids"):
        if not all(0 <= int(token) < size for token in getattr(body, name)):
            raise RequestError(f"`{name}` has an id past this model's {size:,}", name)
    is_sampled = body.temperature >= _GREEDY_BELOW and body.top_p > 0
    options = sampling(body.temperature if is_sampled else 0, body.top_p) | body.constraints
    penalties = {"presence_penalty", "frequency_penalty", "logit_bias"}
    options |= body.model_dump(include=penalties, exclude_defaults=True)
    if isinstance(body, ChatBody):
        options |= body.chat.as_options()
        options |= body.model_dump(include={"tool_choice", "parallel_tool_calls"})
    if is_sampled:  # otherwise the likeliest token wins, and these filters never ban it
        options |= {"top_k": max(body.top_k or 0, 0), "min_p": body.min_p}
        if warper := _early_min_p(body, frontend):
            options |= {"logits_processor": [warper], "min_p": 0.0}
    if body.ignore_eos or body.stop_token_ids:
        own = () if body.ignore_eos else frontend.settings.eos
        # Without a pad token, stock takes the first EOS for one. No request is padded.
        options |= {"eos_token_id": sorted({*own, *body.stop_token_ids}), "pad_token_id": 0}
    return options | {
        "skip_special_tokens": body.skip_special_tokens,
        "cache_salt": body.cache_salt,
        "min_new_tokens": body.min_tokens,
        "thinking_token_budget": body.thinking_token_budget,
        "repetition_penalty": body.repetition_penalty,
        "output_logprobs": body.alternatives is not None,
        "top_logprobs": body.alternatives or None,
    }


def _early_min_p(body: Body, frontend: Frontend) -> object | None:
    """Return a processor that applies `min_p` before `top_p`, as vLLM does and stock does not.

    Stock runs a custom processor before the temperature, so the threshold is raised to that power.
    """
    if body.top_p == 1:
        return None
    min_p = frontend.model.generation_config.min_p if body.min_p is None else body.min_p
    return MinPLogitsWarper(min_p**body.temperature) if min_p else None


def _stop_strings(body: Body, decoder: AnswerDecoder) -> list[object]:
    """Return stop strings that count only where the choice's text has them, as OpenAI's do."""

    def has_stop(tokens: list[int]) -> bool:
        return decoder.stop_at(tokens) is not None

    return [AnswerStop(one, has_stop, not body.skip_special_tokens) for one in body.stop or ()]
