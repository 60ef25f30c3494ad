"""The process in which CTranslate2 runs an encoder-decoder model, at its best batch size."""

from __future__ import annotations

import json
import tempfile
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2

from .timing import Outcome, serve

BATCH_SIZES = (4, 8, 16, 32, 64, 128)


class Contender:
    def __init__(self, task: dict[str, Any]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            converter = ctranslate2.converters.TransformersConverter(task["model"])
            converter.convert(folder, quantization="float32", force=True)
            self.words = json.loads(Path(folder, "shared_vocabulary.json").read_bytes())
            self.translator = ctranslate2.Translator(
                folder, compute_type="float32", intra_threads=task["threads"]
            )
        self.ids = {word: id for id, word in enumerate(self.words)}
        self.size, self.trials = task["batch_size"], {}
        if not self.size:  # it keeps nothing between calls, so the timed prompts may decide
            self._translate(task["warm_up"], BATCH_SIZES[0])
            for size in BATCH_SIZES:
                trial = partial(self._translate, task["work"], size)
                self.trials[size] = timeit.timeit(trial, number=1)
            self.size = min(self.trials, key=self.trials.__getitem__)

    def before(self) -> None:
        pass

    def run(self, work: dict[str, Any]) -> Outcome:
        tokens = self._translate(work, self.size)
        details = {"version": ctranslate2.__version__, "batch_size": self.size}
        if self.trials:
            details["seconds_by_batch_size"] = self.trials
        return tokens, details | {"computed_tokens": sum(map(len, tokens))}

    def _translate(self, work: dict[str, Any], size: int) -> list[list[int]]:
        budget = max(work["budgets"])
        results = self.translator.translate_batch(
            [[self.words[id] for id in prompt] for prompt in work["prompts"]],
            max_batch_size=size,
            beam_size=work["options"].get("num_beams", 1),
            max_input_length=0,
            min_decoding_length=min(work["options"].get("min_new_tokens", 0), budget),
            max_decoding_length=budget,
            return_end_token=True,
        )
        return [[self.ids[word] for word in result.hypotheses[0]] for result in results]


if __name__ == "__main__":
    serve(Contender)
