"""A `Completion` as one of OpenAI's choices."""

from __future__ import annotations

import codecs
from itertools import accumulate

from ...core.request import Completion
from ..completions import alternatives
from ..json_text import Row
from ..model import Model
from .fields import Body

_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for what cannot be
_CONTEXT = 8  # tokens of the prompt; they decide whether a continuation begins with a space


def choice(index: int, done: Completion, prompt: list[int], body: Body, model: Model) -> Row:
    """As there, the text leaves out its stop string, and the log-probabilities leave out EOS."""
    text = (done.text or "") if body.is_chat else _continuation(prompt, done, model)
    end = min((at for stop in body.stop if (at := text.find(stop)) >= 0), default=len(text))
    reason = "length" if done.finish_reason == "length" else "stop"
    logprobs = None if body.top is None else _logprobs(done, body, model)
    if body.is_chat:
        content: Row = {"message": {"role": "assistant", "content": text[:end], "refusal": None}}
    else:
        content = {"text": (_decode(prompt, model) if body.echo else "") + text[:end]}
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}


def _decode(tokens: list[int], model: Model) -> str:
    from ...decoding.text import Decoder

    return Decoder(model.tokenizer).decode(tokens)


def _continuation(prompt: list[int], done: Completion, model: Model) -> str:
    """Alone, a SentencePiece answer would lose its first space."""
    context = [] if model.config.is_encoder_decoder else prompt[-_CONTEXT:]
    before, whole = _decode(context, model), _decode(context + done.tokens, model)
    return whole[len(before) :] if whole.startswith(before) else done.text or ""


def _logprobs(done: Completion, body: Body, model: Model) -> Row:
    pieces = [*map(model.piece, done.tokens[: -1 if done.finish_reason == "eos" else None])]
    starts, spelt = [0, *accumulate(map(len, pieces))], b"".join(pieces)
    found = (at for stop in body.stop if (at := spelt.find(stop.encode())) >= 0)
    end = min(found, default=len(spelt) + 1)
    steps = [
        (piece, max(logprob, _IMPOSSIBLE), [(model.piece(t), max(p, _IMPOSSIBLE)) for t, p in top])
        for piece, logprob, top, start in zip(
            pieces, done.logprobs or (), alternatives(done), starts, strict=False
        )
        if start < end
    ]
    if body.is_chat:
        content = [
            _entry(piece, logprob) | {"top_logprobs": [_entry(*other) for other in top]}
            for piece, logprob, top in steps
        ]
        return {"content": content, "refusal": None}
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    return {
        "tokens": [_name(piece) for piece, _, _ in steps],
        "token_logprobs": [logprob for _, logprob, _ in steps],
        "top_logprobs": [
            {_name(other): p for other, p in [*top, (piece, logprob)]}
            for piece, logprob, top in steps
        ],
        "text_offset": [0, *accumulate(len(decode(piece)) for piece, _, _ in steps)][:-1],
    }


def _entry(piece: bytes, logprob: float) -> Row:
    return {"token": _name(piece), "logprob": logprob, "bytes": list(piece)}


def _name(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")
