"""The kinds of runner that the probe chooses among, and what each can do."""

from __future__ import annotations

from dataclasses import replace

from .base import RunnerKind
from .cohorts import CohortRunner, StatefulRunner
from .packed import PackedRunner
from .padded import PaddedRunner
from .seq2seq import DecoderRunner, Seq2SeqRunner

PACKED = RunnerKind("packed", "packed", PackedRunner, cuts_typed_prompts=True)
# For a model that counts positions on from the length of its cache, as Llama 4 does.
COUNTING = replace(PACKED, key="counting", counts_from_cache=True)
PADDED = RunnerKind("padded", "padded", PaddedRunner)
# For a model that takes a prompt only in one piece, as some state-space layers do.
WHOLE_PROMPTS = replace(PADDED, key="whole prompts", takes_chunks=False)
COHORTS = RunnerKind("cohorts", "cohorts", CohortRunner, refills=False)

SEQ2SEQ = replace(PACKED, key="seq2seq", runner=Seq2SeqRunner)
DECODER = replace(PACKED, key="decoder", runner=DecoderRunner)

# One job at a time. This is the reference itself, so it needs no probe.
STOCK_STEPS = replace(COHORTS, key="stock steps", name="alone", max_rows=1)
# For an encoder-decoder model whose rows must not even share a stock batch.
APART = replace(STOCK_STEPS, key="apart")
# For a model that keeps state outside its cache.
STATEFUL = replace(STOCK_STEPS, key="stateful", runner=StatefulRunner)

# Fastest first.
FOR_DECODERS = (PACKED, COUNTING, PADDED, WHOLE_PROMPTS, COHORTS)
FOR_ENCODER_DECODERS = (SEQ2SEQ, DECODER)
BY_KEY = {
    kind.key: kind for kind in (*FOR_DECODERS, *FOR_ENCODER_DECODERS, STOCK_STEPS, APART, STATEFUL)
}
