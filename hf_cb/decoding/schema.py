"""Constrained decoding: llguidance says which tokens may come next, and we ban the others."""

from __future__ import annotations

import json
import math
from functools import cache, lru_cache
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from transformers import PreTrainedTokenizerBase

from ..cache.memory import upload
from ..core.job import Job

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# The compiler recurses in native code, where a stack that runs out ends the process.
MAX_CHARACTERS, MAX_DEPTH, MAX_CHAIN = 100_000, 64, 1000
_TOO_DEEP = f"`json_schema` is nested more than {MAX_DEPTH} deep"
# With llguidance's own default, any whitespace, a model can spend its whole budget on newlines.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def schema_text(schema: object) -> str:
    """Check `json_schema` against our limits, and return it as text, which later edits do not change."""
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps(parsed, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"`json_schema` must be a dict, or its JSON text: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"`json_schema` must be a dict, or its JSON text, not {text[:40]}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"`json_schema` takes {len(text):,} characters as JSON; the limit is {MAX_CHARACTERS:,}"
        )
    references: dict[tuple[str, str], int] = {}
    _measure(json.loads(text), 1, "", references)
    # No chain of references meets a target twice, so none goes deeper than this.
    if (total := sum(references.values())) > MAX_CHAIN:
        raise ValueError(
            f"`json_schema` has too many `$ref`s: their depths add up to {total:,}, "
            f"with each target counted once; the limit is {MAX_CHAIN:,}"
        )
    return text


def _measure(node: object, depth: int, base: str, references: dict[tuple[str, str], int]) -> None:
    """Note the depth of the deepest `$ref` to each target. An `$id` changes what one means."""
    if isinstance(node, dict | list) and depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(node, dict):
        base += str(node.get("$id", ""))
        if "$ref" in node:
            target = base, str(node["$ref"])
            references[target] = max(depth, references.get(target, 0))
        _check_numbers(node)
        node = list(node.values())
    for part in node if isinstance(node, list) else ():
        _measure(part, depth + 1, base, references)


def _check_numbers(schema: dict[str, object]) -> None:
    """Refuse an integer that llguidance would round. It clips a bound to 64 bits, which is safe."""

    def check(digits: str, limit: float = math.inf) -> None:
        if abs(number := int(digits)) < limit and float(digits) != number:
            raise ValueError(
                f"`json_schema` has the integer {digits:.40}, which llguidance would round; make it "
                "a string, or use `choices` or `regex`"
            )

    if values := [schema[name] for name in ("enum", "const") if name in schema]:
        json.loads(json.dumps(values), parse_int=check)
    for name in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        if type(schema.get(name)) is int:
            check(str(schema[name]), limit=2**63 - 1)


class Schemas:
    """The stage that masks the scores of all guided jobs as one batch, and the check of their ends.

    Only a special token may end a value, since any other would be part of the text. So an EOS that
    is not special is banned, and lends its score to one that is.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase | None, eos: frozenset[int], option: str | None
    ) -> None:
        """Choose the EOS: if none of the model's `eos` is a special token, the tokenizer's own.

        `option` is what errors name as the cause. Without one, the jobs only have budgets for thought.
        """
        self.eos, self.option = eos, option
        if option is None:
            return
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise ValueError(f"`{option}` needs the model's tokenizer; give it to the generator")
        size = len(tokenizer)
        known = {token for token in eos if token < size}
        ends = _special(tokenizer, known) or _special(tokenizer, {tokenizer.eos_token_id} - {None})
        if not ends:
            raise ValueError(
                f"`{option}` needs an `eos_token_id` that is a special token, to end the answer with"
            )
        self.eos, self.ends, self._banned = eos | ends, ends, sorted(known - ends)
        try:
            self.vocabulary = _vocabulary(tokenizer, size, frozenset(ends))
        except ValueError as error:
            raise ValueError(
                f"`{option}` needs a fast tokenizer that is byte-level or has byte fallback: {error}"
            ) from None

    def compile(self, grammar: str) -> LLMatcher:
        """Return a matcher at the start of this Lark grammar, to be copied. Raises if that is wrong."""
        return _compiled(self.vocabulary, self.option, grammar)

    def __call__(self, jobs: list[Job], scores: torch.Tensor) -> torch.Tensor:
        if self.option:
            scores = self._masked(jobs, scores)
        for row, job in enumerate(jobs):
            if (token := job.options.guide.forced_token(job.tokens)) is not None:
                scores[row].fill_(-torch.inf)[token].fill_(0)
        return scores

    def _masked(self, jobs: list[Job], scores: torch.Tensor) -> torch.Tensor:
        width, last = scores.shape[1], min(self.ends)  # the width is often not the tokenizer's
        allowed = np.zeros((len(jobs), (width + 7) // 8), np.uint8)
        for row, job in zip(allowed, jobs, strict=True):
            job.options.guide.allow(job.tokens, row)
        for token in (token for token in self._banned if max(token, last) < width):
            allowed[:, token // 8] &= 0xFF ^ 1 << token % 8
            end = scores[:, last]  # which stays banned if another option has banned it
            end.copy_(torch.where(end.isneginf(), end, end.maximum(scores[:, token])))
        # They cross to the device as bits. `masked_fill_` would take several times as long.
        packed = upload(allowed, scores.device)
        ceilings = F.embedding(packed.int(), _ceilings(scores.device)).flatten(1)
        return scores.clamp_(max=ceilings[:, :width])

    def check(self, jobs: list[Job]) -> list[Job]:
        """Fail those that have left their schema. It stops none: EOS follows a whole value."""
        for job in jobs:
            has_ended = job.tokens[-1] in self.eos
            matchers = job.options.guide.matchers(job.tokens[:-1] if has_ended else job.tokens)
            why = _error_of(matchers[0]) if matchers and matchers[0].is_error() else None
            if has_ended and not any(matcher.is_accepting() for matcher in matchers):
                why = why or "it ended inside the value"
            elif job.tokens[-1] in self._banned:
                why = "it ended with an EOS that is not a special token"
            if why is not None:
                job.fail(
                    f"its `{self.option}` cannot be met, as when another option bans or forces "
                    f"a token: {why}"
                )
        return []


def _special(tokenizer: PreTrainedTokenizerBase, tokens: set[int]) -> set[int]:
    """Return those of the tokens that an answer's text leaves out."""
    return {
        token
        for token in tokens
        if tokenizer.decode([token]) and not tokenizer.decode([token], skip_special_tokens=True)
    }


def _error_of(matcher: LLMatcher) -> str:
    """Return the matcher's error, without the dump of the parser that follows it."""
    return matcher.get_error().partition("\n<state>")[0]


@cache
def _ceilings(device: torch.device) -> torch.Tensor:
    """Return, for each byte of a mask, the most that each of its eight tokens may score."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return torch.from_numpy(np.where(bits, np.inf, -np.inf)).float().to(device)


def llguidance_for(option: str) -> ModuleType:
    try:
        import llguidance.hf
    except ImportError as error:
        raise ValueError(f"`{option}` needs llguidance: pip install 'hf-cb[json]'") from error
    return llguidance


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: PreTrainedTokenizerBase, size: int, eos: frozenset[int]) -> LLTokenizer:
    """Index a tokenizer for llguidance. The size is in the cache's key since tokens can be added."""
    return llguidance_for("json_schema").hf.from_tokenizer(tokenizer, eos_token=sorted(eos))


@lru_cache(maxsize=64)
def _compiled(vocabulary: LLTokenizer, option: str, grammar: str) -> LLMatcher:
    kind = llguidance_for(option).LLMatcher
    try:
        matcher = kind(vocabulary, kind.grammar_from_lark(grammar), log_level=0)
        matcher.compute_bitmask()  # only this shows that no value can begin
        problem = _error_of(matcher)
    except ValueError as error:
        problem = str(error)
    if problem:
        raise ValueError(f"`{option}` is wrong, or beyond llguidance: {problem:.600}")
    return matcher
