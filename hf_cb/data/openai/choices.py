"""A `Completion` as one of OpenAI's choices."""

from __future__ import annotations

from ...core.request import Completion
from ..completions import alternatives
from ..json_text import JsonObject
from ..model import JobModel
from .bodies import Body
from .decoder import AnswerDecoder

_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for what cannot be


def choice(
    done: Completion, budget: int, echo: str, decoder: AnswerDecoder, body: Body, model: JobModel
) -> JsonObject:
    """As there, the text leaves out its stop string, and the log-probabilities leave out EOS."""
    end = decoder.stop_at(done.tokens)
    text = decoder.text(done.tokens)[:end]
    is_cut_off = end is None and model.finish_reason(done, budget) == "length"
    logprobs = None if body.top is None else _logprobs(done, end, decoder, body, model)
    if body.is_chat:
        content: JsonObject = {"message": {"role": "assistant", "content": text, "refusal": None}}
    else:
        content = {"text": echo + text}
    return {**content, "logprobs": logprobs, "finish_reason": "length" if is_cut_off else "stop"}


def _logprobs(
    done: Completion, end: int | None, decoder: AnswerDecoder, body: Body, model: JobModel
) -> JsonObject:
    """Those of the tokens that start before `end`, where a stop string cuts the text."""
    tokens = done.tokens[: -1 if done.finish_reason == "eos" else None]
    offsets = [offset for offset in decoder.offsets(tokens) if end is None or offset < end]
    steps = [
        (token, max(logprob, _IMPOSSIBLE), [(other, max(p, _IMPOSSIBLE)) for other, p in top])
        for token, logprob, top in zip(
            tokens[: len(offsets)], done.logprobs or (), alternatives(done), strict=False
        )
    ]
    if body.is_chat:
        content = [
            _entry(token, logprob, model) | {"top_logprobs": [_entry(*one, model) for one in top]}
            for token, logprob, top in steps
        ]
        return {"content": content, "refusal": None}
    return {
        "tokens": [_name(token, model) for token, _, _ in steps],
        "token_logprobs": [logprob for _, logprob, _ in steps],
        "top_logprobs": [_by_name([*top, (token, p)], model) for token, p, top in steps],
        "text_offset": offsets,
    }


def _by_name(likeliest_first: list[tuple[int, float]], model: JobModel) -> dict[str, float]:
    """Where two tokens have one spelling, as `a` and `<0x61>` do, the likelier stands for both."""
    named: dict[str, float] = {}
    for token, logprob in likeliest_first:
        named.setdefault(_name(token, model), logprob)
    return named


def _entry(token: int, logprob: float, model: JobModel) -> JsonObject:
    return {"token": _name(token, model), "logprob": logprob, "bytes": list(model.shown(token))}


def _name(token: int, model: JobModel) -> str:
    return model.piece(token).decode(errors="backslashreplace")
