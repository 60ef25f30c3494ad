"""Pairs of a context and a continuation, to their scores."""

from __future__ import annotations

import operator
import time
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from tqdm.auto import tqdm

from ..core.request import Score
from ..core.stats import Stats
from ..decoding.scores import Sheet, jobs_for
from ..inputs.jobs import check_job, check_tokens
from ..model.encoder import Encoder
from ..model.host import Host, lock_of
from ..model.ranks import needs_sync
from ..model.stock import NeedsStock
from ..scheduling.tree import common_length
from .adapters import acts_in_generate
from .fallback.notices import fall_back
from .fallback.uncached import differs_from_a_plain_pass
from .options import top_count
from .run import Run, StockCall
from .settings import Settings

Side = str | Sequence[int] | torch.Tensor
Ids = tuple[int, ...]

MAX_PLAIN_ROWS = 256  # of logits, that a plain pass turns into float32 at once


def score(
    settings: Settings, peft: Any, pairs: Iterable[tuple[Side, Side]], top: int
) -> tuple[list[Score], Stats]:
    """`peft` is the PEFT model around ours, if there is one."""
    model, top = settings.model, top_count(top, settings.model)
    with lock_of(model):
        host = Host(model, needs_sync(model, settings.synced_gpus))
        sides = [_read(pair, settings, host, f"pair {i}") for i, pair in enumerate(pairs)]
        try:
            if model.config.is_encoder_decoder:
                raise NeedsStock(f"{type(model).__name__} is an encoder-decoder model")
            if acts_in_generate(peft):
                raise NeedsStock("its adapter acts in PEFT's own forward")
            sheets = [Sheet(*pair, top) for pair in sides]
            stats = _together(sheets, settings)
        except NeedsStock as need:
            stats = Stats(runner="stock", prefill_tokens=sum(len(a) + len(b) - 1 for a, b in sides))
            if len(sides) > 1:
                fall_back(stats, f"{need}, so each pair gets a forward pass of its own", settings)
            sheets = [
                host.borrow(partial(_plainly, host, peft or model, context, tokens, top))
                for context, tokens in tqdm(sides, unit="pair", disable=not settings.progress_bar)
            ]
            host.wait_for_ranks()
    stats.generated_tokens = sum(len(sheet.tokens) for sheet in sheets)
    stats.add_time(time.perf_counter() - settings.started - stats.seconds)
    return [sheet.score() for sheet in sheets], stats


def _together(sheets: list[Sheet], settings: Settings) -> Stats:
    jobs = jobs_for(sheets)
    run = Run(settings, StockCall(jobs, width=None))
    engine = run.engine
    if not engine.choice.kind.refills:
        raise NeedsStock(engine.choice.why_not_faster)
    if differs_from_a_plain_pass(engine):  # RoBERTa's counts positions from its pad token
        raise NeedsStock("a plain pass of this model differs from the steps of `generate`")
    for job in jobs:
        check_job(engine, job, f"pair {job.id}")
    run.announce()
    for job in jobs:
        run.submit(job)
    with tqdm(total=len(jobs), unit="pair", disable=not settings.progress_bar) as progress:
        for ended in run.steps():
            if failed := next((job for job in ended if job.error), None):
                raise ValueError(f"pair {failed.id} cannot be scored: {failed.error}")
            progress.update(len(ended))
    engine.host.wait_for_ranks()
    return engine.stats


def _plainly(host: Host, model: torch.nn.Module, context: Ids, tokens: Ids, top: int) -> Sheet:
    sheet = Sheet(context, tokens, top)
    inputs: dict[str, Any] = {"input_ids": host.tensor([list(sheet.inputs)])}
    if host.model.config.is_encoder_decoder:  # it shifts the labels to make the decoder's input
        inputs = {"input_ids": host.tensor([list(context)]), "labels": host.tensor([list(tokens)])}
    elif "logits_to_keep" in host.arguments:
        inputs["logits_to_keep"] = len(tokens)
    output = host.call(partial(model, **inputs), [])
    for index, logits in enumerate(output.logits[0, -len(tokens) :].split(MAX_PLAIN_ROWS)):
        sheet.mark(sheet.first + index * MAX_PLAIN_ROWS, logits)
    return sheet


def _read(pair: Any, settings: Settings, host: Host, name: str) -> tuple[Ids, Ids]:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ValueError(f"{name} must be a context and a continuation, in a tuple")
    if all(isinstance(side, str) for side in pair):
        pair = _encode(pair[0], pair[1], settings, name)
    try:
        if any(isinstance(side, str | bytes | Set | Mapping) for side in pair):
            raise TypeError
        context, tokens = (tuple(map(operator.index, side)) for side in pair)
    except TypeError:
        raise ValueError(f"{name} needs two strings, or two flat lists of token ids") from None
    for side, ids in ("context", context), ("continuation", tokens):
        if not ids:
            raise ValueError(f"the {side} of {name} is empty; it needs at least one token")
    words = Encoder(host) if host.model.config.is_encoder_decoder else host
    check_tokens(context, words.vocabulary, name)
    check_tokens(tokens, host.text_config.vocab_size, name)
    length, limit = len(context) + len(tokens) - 1, host.max_positions
    if limit and length > limit and not host.model.config.is_encoder_decoder:
        raise ValueError(f"{name} takes {length} positions, but the model has only {limit}")
    return context, tokens


def _encode(context: str, continuation: str, settings: Settings, name: str) -> tuple[Side, Side]:
    if (tokenizer := settings.tokenizer) is None:
        raise ValueError(f"{name} is text, so the generator needs a tokenizer; or pass token ids")
    bare = partial(tokenizer.encode, add_special_tokens=False)
    if settings.model.config.is_encoder_decoder:
        return tokenizer.encode(context), bare(continuation)
    front = [*takewhile(tokenizer.all_special_ids.__contains__, tokenizer.encode("a"))]
    start, whole = front + bare(context), front + bare(context + continuation)
    cut = common_length(tuple(start), tuple(whole))
    if cut < len(start):  # a token spans the two. On its own, a text may get a space in front
        rest = bare(continuation)
        if tokenizer.decode(start + rest) == tokenizer.decode(whole):
            return start, rest
    return whole[:cut], whole[cut:]
