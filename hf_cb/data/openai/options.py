"""This module turns a request's body into the prompt and the options of an `hf_cb.Request`."""

from __future__ import annotations

from typing import Any

from ..chat_flags import chat_options
from ..model import EncodedPrompt, JobModel, sampling
from .bodies import Body, ChatBody, is_ids
from .decoder import AnswerDecoder
from .errors import RequestError, unsupported

_GREEDY_BELOW = 1e-5  # a lower temperature would overflow the scores
_TEXT_BUDGET = 16  # OpenAI's default for a text completion; a chat may fill the model's context
_CHAT_BUDGET = 2048  # if the model's config names no context length


def encode_prompt(sent: Any, body: Body, model: JobModel) -> EncodedPrompt:
    """Tokenize one of the body's prompts. Raises unless it leaves room for a new token."""
    from ...inputs.templates import NotInTemplate

    chat = body.chat if isinstance(body, ChatBody) else None
    try:
        prompt = sent if is_ids(sent) else model.encode(sent, body.is_chat, chat)
    except NotInTemplate as error:
        raise unsupported(error.option, f": {error.why}") from None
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
    options = sampling(body.temperature if is_sampled(body) else 0, body.top_p)
    options |= _answer_options(body, model)
    processors: list[object] = []
    if is_sampled(body):  # otherwise the likeliest token wins, and these filters never ban it
        options |= {"top_k": max(body.top_k or 0, 0), "min_p": body.min_p}
        if warper := _early_min_p(body, model):
            processors.append(warper)
            options["min_p"] = 0.0
    return options | {
        "max_new_tokens": _budget(prompt, body, model, budget),
        "min_new_tokens": body.min_tokens,
        "repetition_penalty": body.repetition_penalty,
        "output_logprobs": body.alternatives is not None,
        "top_logprobs": body.alternatives or None,
        "logits_processor": processors or None,
        "stop_strings": body.stop and _stop_strings(body.stop, decoder),
    }


def _budget(prompt: EncodedPrompt, body: Body, model: JobModel, default: int | None) -> int:
    if body.budget == 0:  # only the prompt is echoed, and this token is dropped
        return 1
    budget = body.budget or default or (None if body.is_chat else _TEXT_BUDGET)
    if model.positions:
        budget = min(budget or model.positions, model.positions - model.width_of(prompt))
    return budget or _CHAT_BUDGET


def is_sampled(body: Body) -> bool:
    return body.temperature >= _GREEDY_BELOW and body.top_p > 0


def _answer_options(body: Body, model: JobModel) -> dict[str, Any]:
    """Return the options for tools, constraints and penalties, once they are known to be right."""
    size = model.config.get_text_config(decoder=True).vocab_size
    if any(int(token) >= size for token in body.logit_bias):
        raise RequestError(f"`logit_bias` has an id past this model's {size:,}", "logit_bias")
    options = body.constraints | body.model_dump(
        include={"presence_penalty", "frequency_penalty", "logit_bias"}, exclude_defaults=True
    )
    if isinstance(body, ChatBody):
        options |= body.model_dump(
            include={"tool_choice", "parallel_tool_calls"}, exclude_none=True
        )
        is_constrained = bool(body.constraints) or body.tool_choice not in (None, "auto", "none")
        options |= chat_options(model, body.chat, is_constrained)
    model.check_answer_options(options)
    return options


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
