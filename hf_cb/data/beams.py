"""This module answers a job's requests with beam search by stock `generate`, where ours cannot."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from ..api.answers import OF_REQUESTS, THOUGHT, AnswerOptions
from ..api.generator import ContinuousBatchGenerator
from ..api.options import vocabulary_of
from ..core.options import Penalties
from ..core.request import Completion, FinishReason, Request, Score
from ..decoding.penalties import penalise
from ..decoding.scores import read_top, top_of, unzipped
from ..decoding.stop_strings import Spelling, spelling_of
from ..decoding.text import Decoder
from ..inputs.jobs import check_tokens
from ..model import compat
from ..model.host import Host
from ..probe.choose import choose_runner


def obstacle_to_beams(model: compat.Model, is_sampled: bool) -> str | None:
    """Say why the generator cannot run the job's beams, if it cannot."""
    if is_sampled:
        return "they are sampled"
    choice = choose_runner(host := Host(model))
    if host.rope.refill_length:
        return "the model drops its cache at one length"
    return None if choice.kind.refills else choice.why_not_faster


class StockBeamSearch:
    """This class stands in for a job's `ContinuousBatchGenerator` for such a job.

    It takes the same requests, except those with a grammar, and answers one at a time.
    """

    def __init__(self, model: compat.Model, tokenizer: PreTrainedTokenizerBase, beams: int) -> None:
        self._model, self._tokenizer, self._beams = model, tokenizer, beams
        self._decoder = Decoder(tokenizer)
        model.generation_config.max_length = None  # or stock warns of it for every prompt
        eos = model.generation_config.eos_token_id
        self._eos = [eos] if isinstance(eos, int) else eos or []

    def run(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Yield a completion for each request. That of a bad request has the reason "error"."""
        for request in requests:
            try:
                yield self._answer(request)
            except ValueError as error:
                yield Completion(request.id, [], None, "error", str(error), "")

    def score(self, pairs: Iterable[Any], top_logprobs: int | None = None) -> list[Score]:
        return ContinuousBatchGenerator(self._model).score(pairs, top_logprobs)

    def _answer(self, request: Request) -> Completion:
        options = {name: value for name, value in request.options.items() if value is not None}
        seed, top = options.pop("seed"), options.pop("top_logprobs", 0)
        keeps_logprobs = options.pop("output_logprobs")
        inputs = self._inputs(request.prompt_ids)
        width = 1 if self._model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        asked = {name: options.pop(name) for name in (*OF_REQUESTS, THOUGHT) if name in options}
        answer = AnswerOptions(asked, {}, vocabulary_of(self._model))
        if answer.penalties:
            penalty = partial(_penalise, answer.penalties, width)
            options["logits_processor"] = [penalty, *options.get("logits_processor", ())]
        answer_format = answer.format_of(
            [], tuple(inputs["input_ids"][0].tolist()), self._tokenizer, None
        )
        stop = None
        if strings := options.pop("stop_strings", self._model.generation_config.stop_strings):
            spelling = spelling_of(self._tokenizer)
            stop = _StopStringCriterion(spelling, spelling.spell(strings), width)
        device = self._model.device
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            torch.manual_seed(seed)  # stock samples beams from torch's own generator
            output = self._model.generate(
                **inputs,
                **options,
                num_beams=self._beams,
                num_return_sequences=1,
                stop_strings=None,
                stopping_criteria=[stop] if stop else None,
                return_dict_in_generate=True,
                output_logits=keeps_logprobs,
            )
        beams = [beam for beam in output.beam_indices[0].tolist() if beam >= 0]
        tokens = output.sequences[0, width : width + len(beams)].tolist()
        reason: FinishReason = "length"
        if tokens[-1] in self._eos:
            reason = "eos"
        elif stop and stop(output.sequences[:, : width + len(tokens)], None):
            reason = "stop"
        text = self._decoder.decode(tokens)
        is_whole, message = reason == "eos", None
        if answer_format:
            message = answer_format.message(tokens[:-1] if is_whole else tokens, is_whole)
        if not keeps_logprobs:
            return Completion(request.id, tokens, None, reason, None, text, message=message)
        steps = zip(output.logits, beams, strict=False)  # the search may outlast its best beam
        logits = torch.stack([step[beam] for step, beam in steps])
        table = (logits / options["temperature"]).log_softmax(-1)
        logprobs = table[range(len(tokens)), tokens].tolist()
        likeliest, values = (
            unzipped([*map(read_top, top_of(table, top).tolist())]) if top else (None, None)
        )
        return Completion(
            request.id, tokens, logprobs, reason, None, text, likeliest, values, message=message
        )

    def _inputs(self, prompt: Any) -> dict[str, Any]:
        model = self._model
        if not isinstance(prompt, Mapping):
            if not prompt:
                raise ValueError("the prompt is empty; a prompt needs at least one token")
            check_tokens(tuple(prompt), model.get_input_embeddings().weight.shape[0], "the prompt")
            ids = torch.tensor([prompt])
            prompt = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return {
            name: value.to(model.device, model.dtype if value.is_floating_point() else None)
            if torch.is_tensor(value)
            else value
            for name, value in prompt.items()
        }


def _penalise(
    penalties: Penalties, width: int, ids: torch.Tensor, scores: torch.Tensor
) -> torch.Tensor:
    return penalise(scores.clone(), ids[:, width:].tolist(), [penalties] * len(ids))


@dataclass
class _StopStringCriterion:
    """This stopping criterion finds a request's stop strings by the generator's rules."""

    spelling: Spelling
    strings: tuple[str | bytes, ...]
    width: int  # of the prompt

    def __call__(self, ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        found = [
            self.spelling.has_ended(row[: self.width], row[self.width :], self.strings)
            for row in ids.tolist()
        ]
        return torch.tensor(found, device=ids.device)
