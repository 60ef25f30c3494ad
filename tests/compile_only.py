"""Compiles all that some calls would launch, for a GPU that is not there, and prints each kernel as JSON.

Usage: TRITON_INTERPRET=0 python compile_only.py CAPABILITY CASE...
"""

import json
import re
import sys

import pretend_gpu
import torch
from helpers import continuous, make_prompts
from real_shapes import model_like
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, jit

from hf_cb.backends.cuda import checksum, gpu, target

SHARED_BYTES = {80: 166_912, 86: 101_376, 90: 232_448}
compiled = {}


def pretend(capability):
    class Driver:
        def get_current_device(self):
            return 0

        def get_current_stream(self, _):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    def only_compile(function, *arguments, warmup, run=jit.JITFunction.run, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        if not warmup:
            compiled[kernel.hash] = kernel

    driver.set_active(Driver())
    jit.JITFunction.run = only_compile
    gpu.INTERPRETED = gpu.Gpu(capability, SHARED_BYTES[capability])
    target._problem_with = lambda _: None


def call(name, rows, **settings):
    """Half of the rows share a start, and they end one after the other."""
    model, (start,) = model_like(name, **settings), make_prompts(70)
    prompts = [start * (row % 2) + own for row, own in enumerate(make_prompts(*[2] * rows))]
    budgets = [3 + 4 * (rows.bit_length() - row.bit_length()) for row in range(rows)]
    options = {"do_sample": True, "max_batch_size": rows, "drafts": False}
    assert continuous(model, prompts, max_new_tokens=budgets, **options).stats.replayed_steps


CASES = {
    "checksum": lambda: checksum.sums([torch.ones(9)]),
    "dense": lambda: call("Qwen2.5-1.5B", 64, vocabulary=66_000),
    "small": lambda: call("Qwen3-0.6B", 256),
    "large": lambda: call("Llama-3.1-8B", 64),
    "lora": lambda: call("Qwen2.5-1.5B", 4, layers=1, lora="all-linear"),
    "experts": lambda: call("Qwen3-30B-A3B", 16, layers=1),
    "experts with lora": lambda: call("Qwen3-30B-A3B", 2, layers=1, lora=["q_proj", "v_proj"]),
    "hybrid": lambda: call("Qwen3.5-0.8B", 4),
    "encoder-decoder": lambda: call("T5-base", 4, layers=1),
    "wide heads": lambda: call("heads of 512", 4, layers=1),
    "wide heads in float32": lambda: call("heads of 512", 4, layers=1, dtype=torch.float32),
}

if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    with pretend_gpu.without_kernels():
        for case in sys.argv[2:]:
            CASES[case]()
    for kernel in compiled.values():
        ptx = kernel.asm["ptx"]
        facts = {"name": kernel.name, "shared": kernel.metadata.shared}
        facts["overlaps"], facts["stages"] = kernel.metadata.launch_pdl, kernel.metadata.num_stages
        facts["is_pipelined"], facts["waits"] = "cp.async" in ptx, "griddepcontrol.wait" in ptx
        facts["narrow_loads"] = len(re.findall(r"ld\.global\S*(?<!v\d)\.b16", ptx))
        print(json.dumps(facts))
