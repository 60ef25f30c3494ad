"""The process in which OpenVINO GenAI runs, at its best. See `make openvino` for its environment."""

from __future__ import annotations

import os
import subprocess
import sys
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from .timing import Outcome, serve

LONG_PREFIX = 64
BLOCK = 32  # tokens in a block of its cache


def _export(model: str, weights: str) -> Path:
    folder = Path(sys.prefix, "exported", weights, model.strip("/").replace("/", "--"))
    if not (folder / "openvino_detokenizer.xml").exists():
        options = ["--model", model, "--weight-format", weights]
        options += ["--group-size", "32", "--ratio", "1"] * (weights == "int4")
        options += "--task", "text-generation-with-past", str(folder)
        subprocess.run(
            [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", *options],
            check=True,
        )
    return folder


class Contender:
    def __init__(self, task: dict[str, Any]) -> None:
        """For bfloat16 it gets half-size weights, and computes in bfloat16 if the processor can."""
        import openvino

        is_half = task["dtype"] == "bfloat16"
        weights = task["setup"] or ("fp16" if is_half else "fp32")
        self.task, self.folder = task, _export(task["model"], weights)
        abilities = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self.precision = "bf16" if is_half and "BF16" in abilities else "f32"

    def before(self) -> None:
        """A new pipeline, so that its prefix cache never holds the timed prompts, warmed on others."""
        import openvino_genai as genai

        task, scheduler = self.task, genai.SchedulerConfig()
        work = task["work"]
        replies = work["replies"] or [[]] * len(work["prompts"])
        columns = [
            len(prompt) + budget + sum(len(reply) + budget for reply in later)
            for prompt, budget, later in zip(work["prompts"], work["budgets"], replies, strict=True)
        ]
        scheduler.num_kv_blocks = sum(-(-count // BLOCK) + 1 for count in columns) + 16
        scheduler.enable_prefix_caching = True
        scheduler.max_num_batched_tokens = 512
        scheduler.max_num_seqs = task["batch_size"] or 256
        exact = {
            "INFERENCE_PRECISION_HINT": self.precision,
            "KV_CACHE_PRECISION": self.precision,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        if task["setup"]:  # with quantised weights it may round the activations, as by default
            del exact["DYNAMIC_QUANTIZATION_GROUP_SIZE"]
        self.pipeline: Any = None  # frees the last one first
        self.pipeline = genai.ContinuousBatchingPipeline(
            self.folder, scheduler, "CPU", exact | {"INFERENCE_NUM_THREADS": task["threads"]}
        )
        warm_up = task["warm_up"]
        self.run(warm_up | {"budgets": [min(budget, 4) for budget in warm_up["budgets"]]})

    def run(self, work: dict[str, Any]) -> Outcome:
        import openvino_genai as genai

        options, rows = work["options"], list(zip(work["prompts"], work["budgets"], strict=True))
        common = [
            same[0]
            for same in takewhile(
                lambda tokens: len(set(tokens)) == 1, zip(*work["prompts"], strict=False)
            )
        ]
        if len(common) >= LONG_PREFIX and len(rows) > 1:
            # Whole blocks only: prompts that go on from a partly filled block get wrong tokens.
            self._generate([(common[: len(common) // BLOCK * BLOCK], 1, 1)], {})
        if options["do_sample"]:
            requests = [
                (prompt, budget, len(list(copies))) for (prompt, budget), copies in groupby(rows)
            ]
        else:
            requests = [(prompt, budget, 1) for prompt, budget in rows]
        tokens = self._generate(requests, options)
        details = {"version": genai.__version__, "precision": self.precision}
        return tokens, details | {"computed_tokens": sum(map(len, tokens))}

    def _generate(
        self, requests: list[tuple[list[int], int, int]], options: dict[str, Any]
    ) -> list[list[int]]:
        import numpy as np
        import openvino

        configs: list[Any] = []
        for _, budget, copies in requests:
            config = self.pipeline.get_config()
            config.max_new_tokens, config.num_return_sequences = budget, copies
            config.min_new_tokens = min(options.get("min_new_tokens", 0), budget)
            config.do_sample, config.temperature = (
                options.get("do_sample", False),
                options.get("temperature", 1.0),
            )
            config.stop_strings, config.include_stop_str_in_output = (
                set(options.get("stop_strings", ())),
                True,
            )
            config.rng_seed = self.task["seed"] + len(configs)
            configs.append(config)
        prompts = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt, _, _ in requests]
        return [
            list(ids)
            for result in self.pipeline.generate(prompts, configs)
            for ids in result.m_generation_ids
        ]


if __name__ == "__main__":
    os.environ["CI"] = (
        "true"  # OpenVINO's tools then send no telemetry, whatever the consent file says
    )
    serve(Contender)
