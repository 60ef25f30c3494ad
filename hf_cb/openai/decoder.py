"""The text of an answer, and the offsets of its tokens and stop strings."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate

from ..api.frontend import Frontend
from ..core.lazy import cached_property
from ..decoding.text import TextStream
from .bodies import Body

_CONTEXT = 8  # tokens of the prompt; they decide whether a continuation begins with a space
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_utf8_decoder = codecs.getincrementaldecoder("utf-8")


class AnswerDecoder:
    """The decoder of the answers to one prompt. Special tokens add no text, unless the body asks."""

    def __init__(self, prompt: list[int], body: Body, frontend: Frontend) -> None:
        self.prompt, self._body, plain = prompt, body, frontend.detokenizer
        self.detokenizer = plain if body.skip_special_tokens else plain.with_special
        self._continues_prompt = not (
            body.kind == "chat" or frontend.model.config.is_encoder_decoder
        )

    def text(self, tokens: list[int]) -> str:
        """Decode an answer: a chat's alone, and a text completion's as its prompt's continuation."""
        decode = self.detokenizer.decode
        context, before = self._context
        whole = decode(context + tokens)
        return whole[len(before) :] if whole.startswith(before) else decode(tokens)

    def settled(self, tokens: list[int], stream: TextStream) -> str:
        """Return as much of the `text` as no later token can change. Each answer needs its own `stream`."""
        context, before = self._context
        whole = stream.delta(context + tokens)
        return whole[len(before) :] if whole.startswith(before) else ""

    def stop_at(self, tokens: list[int]) -> int | None:
        """Return the offset of the first stop string that ends after `min_tokens` tokens, if any."""
        stops, least = self._body.stop, self._body.min_tokens or 0
        if not stops or len(tokens) <= least:
            return None
        text = self.text(tokens)
        floor = self._offset(tokens[:least], text)
        return first_of(text.find(stop, max(floor - len(stop) + 1, 0)) for stop in stops)

    def offsets(self, tokens: list[int], known: list[int]) -> list[int]:
        """Return, for each token past the `known` offsets, that of the character with its first byte."""
        text, decode = self.text(tokens), _utf8_decoder("replace").decode
        if not known:
            pieces = [decode(self.detokenizer.shown(token)) for token in tokens]
            if _BROKEN not in (spelt := "".join(pieces)) and text.rstrip(_BROKEN) == spelt:
                return [0, *accumulate(map(len, pieces))][:-1]
        # Only a few are new, or the tokenizer has edited the text, or some bytes make no character.
        offsets = (self._offset(tokens[:count], text) for count in range(len(known), len(tokens)))
        return list(accumulate(offsets, max, initial=known[-1] if known else 0))[1:]

    def prompt_text(self) -> str:
        """Decode a prompt that was sent as token ids, with its special tokens."""
        decode = partial(self.detokenizer.decode, skips_special=False)
        return self._whole_characters(self.prompt, decode)

    def prompt_offsets(self, echoed: str) -> list[int]:
        """Return where each of the prompt's tokens begins in its echo. One that is not there takes no room."""
        offsets, at, decode = [], 0, _utf8_decoder("replace").decode
        for token in self.prompt:
            offsets.append(at)
            piece = decode(self.detokenizer.piece(token))
            # A tokenizer may put a space before the first word, or write a character another way.
            found = next(
                (one for one in (piece, piece.lstrip()) if echoed.startswith(one, at)), None
            )
            size = len(piece) * bool(self.detokenizer.shown(token)) if found is None else len(found)
            at = min(at + size, len(echoed))
        return offsets

    def _offset(self, start: list[int], text: str) -> int:
        """Return how many characters of `text` these first tokens of the answer make."""
        made = self.text(start) if start else ""
        while not text.startswith(made):  # later tokens have changed its end
            made = made[:-1]
        return len(made)

    @cached_property
    def _context(self) -> tuple[list[int], str]:
        """The prompt's last tokens, from the start of a character on, and their text."""
        if not self._continues_prompt:
            return [], ""
        first, decode = max(len(self.prompt) - _CONTEXT, 0), self.detokenizer.decode
        if (text := decode(self.prompt[first:])) and _BROKEN not in text:
            return self.prompt[first:], text  # without the table of pieces, which is slow to make
        while first and not _starts_a_character(self.detokenizer.shown(self.prompt[first])):
            first -= 1
        return self.prompt[first:], self._whole_characters(self.prompt[first:], decode)

    def _whole_characters(self, tokens: list[int], decode: Callable[[list[int]], str]) -> str:
        """Decode a prompt, leaving out a last character that only the answer completes."""
        text, utf8 = decode(tokens), _utf8_decoder("replace")
        if text.endswith(_BROKEN):
            utf8.decode(b"".join(map(self.detokenizer.shown, tokens[-3:])))
        if not (begun := len(utf8.getstate()[0])):
            return text
        # With byte fallback, each of those bytes is a token, and spoils the whole run before it.
        return max(text.rstrip(_BROKEN), decode(tokens[:-begun]), key=len)


def first_of(places: Iterable[int]) -> int | None:
    """Return the first place at which `str.find` has found something, if any."""
    return min((place for place in places if place >= 0), default=None)


def _starts_a_character(piece: bytes) -> bool:
    return bool(piece) and piece[0] & 0xC0 != 0x80
