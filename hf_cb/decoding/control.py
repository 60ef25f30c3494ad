"""The control tokens of a chat template, and an answer's text with those in it."""

from __future__ import annotations

import codecs
import copy
import re
from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

from .text import Detokenizer

MARK = "\ufdd0"  # a noncharacter, which no text has


class ControlTokens:
    """The added tokens that occur in some `text` of a template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, text: str) -> None:
        self.detokenizer = Detokenizer(tokenizer)
        known = tokenizer.added_tokens_decoder  # mistral-common's, which has no template, has none
        added = [(one.content, id) for id, one in known.items()] if isinstance(known, dict) else []
        self.ids = {name: id for name, id in added if name in text and len(name.strip()) > 1}
        self.names = {id: name for name, id in self.ids.items()}
        self.longest = max(map(len, self.ids), default=1)
        self.pattern = _any_of(self.ids)
        special = (name for name, id in self.ids.items() if not self.detokenizer.decode([id]))
        self._hidden = _any_of(special)

    def with_special(self) -> ControlTokens:
        """Return a copy under which an answer shows those special tokens that the template lacks."""
        other = copy.copy(self)
        other.detokenizer = self.detokenizer.with_special
        return other

    def shown(self, text: str) -> str:
        """Return text from a `Speller` as users see it: without its special tokens and its marks."""
        return self._hidden.sub("", text).replace(MARK, "")


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class Speller:
    """The text of one answer, token by token.

    Where ordinary tokens spell a control token, a `MARK` is put into it, so that it is no marker.
    """

    def __init__(self, control: ControlTokens, starts_text: bool) -> None:
        self._control, self._is_first = control, starts_text
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._recent = ""

    def spell(self, token: int) -> str:
        control, is_first, self._is_first = self._control, self._is_first, False
        if name := control.names.get(token):
            self._recent = ""
            return self._decode(name.encode())
        text = self._decode(control.detokenizer.shown(token))
        if is_first and not control.detokenizer.decode([token]).startswith(" "):
            text = text.removeprefix(" ")  # as SentencePiece does
        known = len(self._recent)
        marked = control.pattern.sub(lambda m: f"{m[0][:-1]}{MARK}{m[0][-1]}", self._recent + text)
        self._recent = marked[-control.longest :]
        return marked[known:]
