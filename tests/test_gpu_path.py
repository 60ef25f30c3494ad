"""The GPU path. Without a GPU, Triton's interpreter runs the kernel and Dynamo traces the step."""

import os
import subprocess
import sys

import pytest
import torch
import zoo
from helpers import alone, assert_as_alone, completions, continuous, make_prompts, pad, shared_model
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode

from hf_cb.backends.checks import attention_agrees
from hf_cb.backends.portable import Call

pytestmark = pytest.mark.filterwarnings("error:the accelerator")
PROMPTS, BUDGETS = make_prompts(20, 3, 11, 1, 7, 5), [5, 12, 9, 16, 3, 6]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
on_cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="the tests marked gpu cover this")


@needs_triton
@pytest.mark.parametrize(("heads", "shared", "dims", "softcap"), [(4, 4, (16, 16), None), (6, 2, (24, 40), 2.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_triton_kernel(heads, shared, dims, softcap, dtype):
    from hf_cb.backends.cuda.attention import TritonAttention

    shapes = (heads, dims[0]), (shared, dims[0]), (shared, dims[1])
    like = [torch.empty(1, count, 1, dim, dtype=dtype, device=DEVICE) for count, dim in shapes]
    assert attention_agrees(TritonAttention(), Call(*like, 1.0, softcap, like[0], None))


@needs_triton
@on_cpu_only
def test_triton_kernel_in_a_model(monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always,no-numba,triton")
    assert "triton" in assert_as_alone(shared_model("gpt_oss"), PROMPTS[:3], [2, 4, 3]).stats.accelerators


@needs_triton
def test_triton_kernel_compiles_for_a_real_gpu(tmp_path):
    program = """
import triton
from triton.backends.compiler import GPUTarget
from hf_cb.backends.cuda.attention import _decode
types = ["*fp16"] * 3 + ["*i64"] * 3 + ["*fp16", "*fp32", "fp32"] + ["constexpr"] * 9
constants = dict(zip(_decode.arg_names[9:], [2, 6, 128, 128, 50.0, 16, 128, 128, 64]))
source = triton.compiler.ASTSource(_decode, dict(zip(_decode.arg_names, types)), constants)
print(len(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]))"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and int(result.stdout) > 1000, result.stderr[-2000:]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "opt"])
def test_the_static_step_compiles_whole_and_once_for_each_batch_size(kind, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always,no-numba,graphs")
    model = zoo.tiny_model(kind)
    continuous(model, PROMPTS, max_new_tokens=1)  # the self-check has a cache of another size
    torch.compiler.reset()
    counters.clear()
    stats = assert_as_alone(model, PROMPTS, BUDGETS, 3).stats
    assert "graphs" in stats.accelerators and stats.trim_count >= 2
    assert not counters["graph_break"] and counters["stats"]["unique_graphs"] == 3  # 4, 2 and 1 rows


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    NAMES = frozenset("item tolist numpy cpu nonzero __bool__ __int__ __float__ __index__ equal".split())
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in self.NAMES
        return func(*args, **kwargs or {})


def test_one_read_from_the_device_in_each_step(model):
    def reads(budgets):
        settings = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "output_logprobs": True}
        with HostReads() as counter:
            stats = continuous(model, PROMPTS, max_new_tokens=budgets, max_batch_size=3, **settings).stats
        return counter.count, stats.decode_steps

    reads(1)
    (few, few_steps), (many, many_steps) = reads(1), reads(BUDGETS)
    assert many - few == many_steps - few_steps > 10


@pytest.mark.parametrize("kind", ["llama", "gpt_neo"])
def test_no_tensor_is_made_on_the_default_device(kind, either_path):
    model, batch = zoo.tiny_model(kind), pad(PROMPTS + PROMPTS[:1])
    settings = {"strategy": "continuous", "max_new_tokens": 5, "max_batch_size": 2, "do_sample": True, "seed": 1}
    settings |= {"repetition_penalty": 1.2, "min_new_tokens": 2, "eos_token_id": 2}
    with torch.device("meta"):
        output = model.generate(**batch, **settings)
    assert output.equal(model.generate(**batch, **settings))


@pytest.mark.gpu
@pytest.mark.parametrize("words", ["off", "always,triton", "always,graphs", "always,triton,graphs"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "opt", "gpt_oss", "lfm2"])
def test_on_a_gpu(kind, words, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", words)
    expected, model = alone(shared_model(kind), PROMPTS, BUDGETS), zoo.tiny_model(kind).cuda()
    settings = {
        "strategy": "continuous",
        "max_new_tokens": BUDGETS,
        "max_batch_size": 3,
        "return_dict_in_generate": True,
    }
    assert completions(model.generate(**pad(PROMPTS), **settings)) == expected
