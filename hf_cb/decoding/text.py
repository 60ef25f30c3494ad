"""The text of an answer's tokens, at once or as they come.

The text is always what the tokenizer's own `decode` makes of the whole answer. A later token can
change the end of that, so a stream gives out only the part that is settled.
"""

from __future__ import annotations

import copy
import re
import warnings
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

from ..core.lazy import cached_property
from .stop_strings import Spelling, spelling_of

BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
UNTIDY = "Well , it 's so ."  # `clean_up_tokenization_spaces` takes a space out at each mark
HELD_BACK = 8  # characters; that clean-up reaches less far back
WINDOW = 32  # tokens


class Detokenizer:
    """What the answers of one tokenizer have in common."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, skips_special: bool = True) -> None:
        self.tokenizer, self._skips_special = tokenizer, skips_special
        self.backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._settles: dict[int, bool] = {}

    def decode(self, tokens: list[int], skips_special: bool = True) -> str:
        if self.backend is None:  # a model may have more ids, which only the Rust back end skips
            tokens = [token for token in tokens if token < self._size]
        skips_special &= self._skips_special
        return str(self.tokenizer.decode(tokens, skip_special_tokens=skips_special))

    @cached_property
    def with_special(self) -> Detokenizer:
        """Its twin, whose texts have the special tokens too."""
        return Detokenizer(self.tokenizer, skips_special=False)

    def piece(self, token: int) -> bytes:
        """Return the bytes that spell the token, which may be part of a character."""
        return _as_bytes(self._spelling.texts.get(token, b""))

    def shown(self, token: int) -> bytes:
        """Return the bytes that the token adds to a text. One that is skipped adds none."""
        return _as_bytes(self._spelling.shown(token)) if self._skips_special else self.piece(token)

    def settles(self, token: int) -> bool:
        """Tell whether the text up to this token is final.

        Byte tokens are decoded as a run, which one bad byte spoils and no skipped token ends.
        """
        if token not in self._settles:
            name = self.decode([token]) and self.tokenizer.convert_ids_to_tokens(token)
            self._settles[token] = bool(name) and not BYTE_TOKEN.fullmatch(name)
        return self._settles[token]

    @cached_property
    def beginning(self) -> Streamed | Windowed:
        """The stream decoder serves unless transformers edits the text after it."""
        if self.backend is None:
            return Windowed()
        try:
            ids = self.backend.encode(UNTIDY, add_special_tokens=False).ids
        except Exception:  # it lacks these words, and has no token for unknown ones
            ids = []
        text = self.decode(ids)
        # Most tokenizers that ask for the clean-up do not get it.
        is_tidied = self.tokenizer.clean_up_tokenization_spaces and " ," not in text
        if is_tidied or text != self.backend.decode(ids, skip_special_tokens=True):
            return Windowed()
        return Streamed(DecodeStream(skip_special_tokens=self._skips_special))

    @cached_property
    def _size(self) -> int:
        return len(self.tokenizer)

    @cached_property
    def _spelling(self) -> Spelling:
        return spelling_of(self.tokenizer)


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


class Streamed(NamedTuple):
    """An answer's text so far, from the stream decoder of the tokenizers library."""

    stream: DecodeStream
    read: int = 0  # tokens
    text: str = ""

    def after(self, tokens: list[int], detokenizer: Detokenizer) -> Streamed:
        stream = copy.copy(self.stream)
        try:
            piece = stream.step(detokenizer.backend, tokens[self.read :]) or ""
        except Exception:  # it has no narrower type to say that earlier text has changed
            return self
        return Streamed(stream, len(tokens), self.text + piece)


class Windowed(NamedTuple):
    """An answer's text so far, for any other tokenizer.

    It decodes the last tokens again, and holds back their end.
    """

    first: int = 0  # token of the window
    taken: int = 0  # characters of the window's text
    text: str = ""

    def after(self, tokens: list[int], detokenizer: Detokenizer) -> Windowed:
        first, window = self.first, detokenizer.decode(tokens[self.first :])
        taken = max(self.taken, len(window) - HELD_BACK)
        text = self.text + window[self.taken : taken]
        if len(tokens) - first > 2 * WINDOW:
            shorter = detokenizer.decode(tokens[-WINDOW:])
            if shorter[1:].endswith(window[-2 * HELD_BACK :]):
                first, taken = len(tokens) - WINDOW, taken + len(shorter) - len(window)
        return Windowed(first, taken, text)


class TextStream:
    """The text of one answer, in deltas.

    Each change is one assignment, which a Ctrl-C cannot split.
    """

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._place: Streamed | Windowed | None = None
        self._told = ""

    def whole(self, tokens: list[int]) -> str:
        return self._detokenizer.decode(tokens)

    def delta(self, tokens: list[int]) -> str:
        """Return what has settled since `acknowledge`."""
        place = self._place or self._detokenizer.beginning
        if tokens and self._detokenizer.settles(tokens[-1]):
            self._place = place = place.after(tokens, self._detokenizer)
        return place.text[len(self._told) :]

    def rest_of(self, whole: str) -> str:
        if not whole.startswith(self._told):
            notice = "this tokenizer rewrote text that was streamed; trust `completion.text`"
            warnings.warn(notice, stacklevel=2)
        return whole[len(self._told) :]

    def acknowledge(self) -> None:
        if self._place:
            self._told = self._place.text
