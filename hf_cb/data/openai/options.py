"""This module turns a request's body into the prompt and the options of an `hf_cb.Request`."""

from __future__ import annotations

from typing import Any

from ..model import EncodedPrompt, JobModel, sampling
from .bodies import Body, ChatBody, is_ids
from .decoder import AnswerDecoder
from .errors import RequestError, unsupported
from .penalties import PenaltyProcessor

_GREEDY_BELOW = 1e-5  # a lower temperature would overflow the scores
_TEXT_BUDGET = 16  # OpenAI's default for a text completion; a chat may fill the model's context
_CHAT_BUDGET = 2048  # if the model's config names no context length


def encode_prompt(sent: Any, body: Body, model: JobModel) -> EncodedPrompt:
    """Tokenize one of the body's prompts. Raises unless it leaves room for a new token."""
    from ...inputs.chats import NoThinkingSwitch

    thinks = not (isinstance(body, ChatBody) and body.reasoning_effort == "none")
    try:
        prompt = sent if is_ids(sent) else model.encode(sent, body.is_chat, thinks)
    except NoThinkingSwitch as error:
        raise unsupported("reasoning_effort", f": {error}") from None
    try:
        model.check_length(prompt, spare=1)
    except ValueError as error:
        field = "messages" if body.is_chat else "prompt"
        raise RequestError(str(error), field, "context_length_exceeded") from None
    return prompt


def request_options(
    prompt: EncodedPrompt, body: Body, model: JobModel, decoder: AnswerDecoder, budget: int | None
) -> dict[str, Any]:
    """Return the options for this prompt. `budget` applies if the body has no token limit.

    An option that is None is left to the model's generation config, so a 0 must stay a 0.
    """
    if body.answer_schema is not None:
        model.check_no_beams()
    is_sampled = body.temperature >= _GREEDY_BELOW and body.top_p > 0
    options = sampling(body.temperature if is_sampled else 0, body.top_p)
    processors: list[object] = [*_penalties(prompt, body, model)]
    if is_sampled:  # otherwise the likeliest token wins, and these filters never ban it
        options |= {"top_k": max(body.top_k or 0, 0), "min_p": body.min_p}
        if warper := _early_min_p(body, model):
            processors.append(warper)
            options["min_p"] = 0.0
    return options | {
        "max_new_tokens": _budget(prompt, body, model, budget),
        "min_new_tokens": body.min_tokens,
        "repetition_penalty": body.repetition_penalty,
        "json_schema": body.answer_schema,
        "output_logprobs": body.alternatives is not None,
        "top_logprobs": body.alternatives or None,
        "logits_processor": processors or None,
        "stop_strings": body.stop and _stop_strings(body.stop, decoder),
    }


def _budget(prompt: EncodedPrompt, body: Body, model: JobModel, default: int | None) -> int:
    budget = body.budget or default or (None if body.is_chat else _TEXT_BUDGET)
    if model.positions:
        budget = min(budget or model.positions, model.positions - model.width_of(prompt))
    return budget or _CHAT_BUDGET


def _penalties(prompt: EncodedPrompt, body: Body, model: JobModel) -> list[PenaltyProcessor]:
    frequency, presence, bias = body.frequency_penalty, body.presence_penalty, body.logit_bias
    if not (frequency or presence or bias):
        return []
    size = model.config.get_text_config(decoder=True).vocab_size
    if any(int(token) >= size for token in bias):
        raise RequestError(f"`logit_bias` has an id past this model's {size:,}", "logit_bias")
    return [PenaltyProcessor(model.width_of(prompt), frequency, presence, bias)]


def _early_min_p(body: Body, model: JobModel) -> object | None:
    """Return a processor that applies `min_p` before `top_p`, as vLLM does and stock does not.

    Stock runs a custom processor before the temperature, so the threshold is raised to that power.
    """
    from transformers import MinPLogitsWarper

    if body.top_p == 1:
        return None
    min_p = model.generation_config.min_p if body.min_p is None else body.min_p
    return MinPLogitsWarper(min_p**body.temperature) if min_p else None


def _stop_strings(stop: list[str], decoder: AnswerDecoder) -> list[object]:
    """Return stop strings that count only where the choice's text has them, as OpenAI's do."""
    from ...decoding.stop_strings import AnswerStop

    def has_stop(tokens: list[int]) -> bool:
        return decoder.stop_at(tokens) is not None

    return [AnswerStop(one, has_stop) for one in stop]
