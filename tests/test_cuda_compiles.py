"""The kernels compile for GPUs that are not there, at the sizes of real models."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton is for Linux")

from compile_only import CASES, SHARED_BYTES

# Outside their loops, they load a bias or one logit.
MAX_NARROW_LOADS = {"_multiply": 4, "choose": 2}


def compiled(capability, cases, folder):
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    variables |= {"HF_CB_ACCELERATORS": "always,triton", "CUDA_VISIBLE_DEVICES": ""}
    line = [sys.executable, Path(__file__).with_name("compile_only.py"), str(capability), *cases]
    result = subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert kernel["waits"] == kernel["overlaps"] <= (capability == 90), kernel
        if kernel["name"] in ("attend", "_multiply"):
            assert kernel["narrow_loads"] <= MAX_NARROW_LOADS.get(kernel["name"], 0), kernel
            assert kernel["is_pipelined"] or kernel["stages"] == 1, kernel
    return kernels


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_fits_and_has_wide_loads(capability, tmp_path, request):
    sample = ["experts with lora", "hybrid", "checksum"]
    cases = CASES if request.config.getoption("everything") else sample
    assert {kernel["name"] for kernel in compiled(capability, cases, tmp_path)} == {
        *("write", "attend", "merge", "_multiply", "_shrink", "_expand", "_route", "fused"),
        *("_convolve", "_scan", "reduce_blocks", "choose", "_sums"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dense", "large"])
def test_a_first_call_compiles_few_kernels(case, tmp_path):
    assert len(compiled(90, [case], tmp_path)) <= 20
