"""A generator for the commands, which gives stock the beam searches that ours cannot run."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...core.job import Job
from ...decoding.penalties import penalise
from ...decoding.scores import read_top
from ...decoding.stopping import mark_finished
from ...model.compat import Model
from ...model.stock import stock_generate
from ...ops.sampling import top_of
from ..fallback import Attempt
from ..generator import ContinuousBatchGenerator
from ..options import OURS
from ..prepared import PreparedRequest
from ..run import Run


class SearchingGenerator(ContinuousBatchGenerator):
    """A generator that answers such a request as soon as it arrives, and says so once."""

    _has_told = False

    def _admit(self, run: Run, prepared: PreparedRequest) -> None:
        if not prepared.settings.has_beams:
            return super()._admit(run, prepared)
        with Attempt() as attempt:
            return super()._admit(run, prepared)
        if not self._has_told:
            notice = f"stock generate answers one prompt at a time, since {attempt.fallback.reason}"
            print(f"{notice}; --num-beams 1 is faster", file=sys.stderr)
            self._has_told = True
        _search(prepared)


def _search(prepared: PreparedRequest) -> None:
    """Fill the request's job with the best beam of stock's search."""
    job, settings = prepared.job, prepared.settings
    options, rules, model = job.options, job.options.rules, settings.model
    arguments = {name: value for name, value in settings.arguments.items() if name not in OURS}
    processors = [partial(_penalised, job)] * bool(options.penalties)
    arguments |= _inputs(job, model) | dict(options.row_options)
    arguments |= {
        "max_new_tokens": options.budget,
        "max_length": None,  # or stock warns of the checkpoint's for every prompt
        "logits_processor": processors + settings.callbacks.processors,
        "stop_strings": None,
        "stopping_criteria": [partial(_stopped, job)],
        "return_dict_in_generate": True,
        "output_logits": rules.keeps_logprobs,
    }
    with torch.random.fork_rng([model.device] * (model.device.type == "cuda")):
        torch.manual_seed(prepared.seed)  # stock samples beams from torch's own generator
        output = stock_generate(model, **arguments)
    beams = [beam for beam in output.beam_indices[0].tolist() if beam >= 0]
    job.tokens = output.sequences[0, len(job.prompt.ids) :][: len(beams)].tolist()
    if rules.keeps_logprobs:
        steps = zip(output.logits, beams, strict=False)  # the search may outlast its best beam
        logits = torch.stack([step[beam] for step, beam in steps])
        table = (logits / options.row_options.get("temperature", rules.temperature)).log_softmax(-1)
        job.details.logprobs = table[range(len(beams)), job.tokens].tolist()
        job.details.tops = list(map(read_top, top_of(table, rules.top_count).tolist()))
    mark_finished([job])
    job.finish_reason = job.finish_reason or "time"


def _inputs(job: Job, model: Model) -> dict[str, Any]:
    prompt, ids = job.prompt, torch.tensor([job.prompt.ids])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs |= prompt.images.tensors if prompt.images else {}
    return {
        name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, tensor in (prompt.source.inputs if prompt.source else inputs).items()
    }


def _penalised(job: Job, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    assert job.options.penalties
    answers = ids[:, len(job.prompt.ids) :].tolist()
    return penalise(scores.clone(), answers, [job.options.penalties] * len(ids))


def _stopped(job: Job, ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
    beams = [replace(job, tokens=row) for row in ids[:, len(job.prompt.ids) :].tolist()]
    stopped = [beam for stopper in job.options.rules.stoppers for beam in stopper(beams)]
    return torch.tensor([beam in stopped for beam in beams], device=ids.device)
