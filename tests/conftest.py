import atexit
import gc
import os
import shutil
import string
import tempfile
from contextlib import nullcontext
from functools import partial

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before transformers imports Triton
# Not the user's cache. Workers and other child processes inherit the folder.
if "HF_CB_TEST_CACHE" not in os.environ:
    os.environ["HF_CB_TEST_CACHE"] = tempfile.mkdtemp(prefix="hf-cb-tests-")
    atexit.register(shutil.rmtree, os.environ["HF_CB_TEST_CACHE"], ignore_errors=True)
os.environ["HF_CB_CACHE_DIR"] = os.environ["HF_CB_TEST_CACHE"]

import pytest
import sweeps
import zoo
from helpers import shared_model
from passes import Passes
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from hf_cb.engine import prefix_cache
from hf_cb.model.record import by_model
from hf_cb.probe import choose as probe


def pytest_addoption(parser):
    parser.addoption(
        "--everything", action="store_true", help="every architecture, whole sweeps, slow tests"
    )
    parser.addoption("--device", default="cpu", help="where the tiny models run")


def pytest_configure(config):
    zoo.DEVICE = config.getoption("device")


def pytest_collection_finish():
    """Many tests collect garbage, or list all objects. What the imports have made need not be among them."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.hookimpl(tryfirst=True)  # so that -k and -m do not change the sample
def pytest_collection_modifyitems(config, items):
    if not (config.getoption("everything") or any("::" in name for name in config.args)):
        dropped = sweeps.left_out(items)
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]
    for item in items:
        if "either_path" in item.fixturenames:
            item.add_marker("both_paths")
        if item.get_closest_marker("gpu") and zoo.DEVICE == "cpu":
            item.add_marker(pytest.mark.skip(reason="needs --device cuda"))


@pytest.fixture(autouse=True)
def _accelerators_as_the_run_asks(monkeypatch):
    """Off unless the variable is set, so that no test depends on how much work came before it."""
    monkeypatch.setenv("HF_CB_ACCELERATORS", os.environ.get("HF_CB_ACCELERATORS", "off"))


@pytest.fixture(autouse=True)
def _no_cache_outlives_its_test():
    """Tests share models, and some count what is reused or alive."""
    yield
    for model in list(by_model):
        prefix_cache.discard(model)


@pytest.fixture(params=["off", "always"])
def either_path(request, monkeypatch, _accelerators_as_the_run_asks):
    """In a run with bursts, both paths have them."""
    with_bursts = {"off": "bursts,no-numba,no-products", "always": "always,bursts"}
    is_asked = os.environ["HF_CB_ACCELERATORS"] == "bursts"
    monkeypatch.setenv(
        "HF_CB_ACCELERATORS", with_bursts[request.param] if is_asked else request.param
    )
    return request.param


@pytest.fixture
def cuda_target(monkeypatch):
    """All calls take the CUDA target: on the GPU, or else on what stands in for one."""
    pytest.importorskip("triton", reason="Triton is for Linux")
    import pretend_gpu

    monkeypatch.setenv("HF_CB_ACCELERATORS", "always,triton")
    with pretend_gpu.installed() if zoo.DEVICE == "cpu" else nullcontext():
        yield


@pytest.fixture
def probes(monkeypatch):
    """One entry for each time that a model is really probed."""
    seen, original = [], probe._probe
    monkeypatch.setattr(probe, "_probe", lambda host: seen.append(1) or original(host))
    return seen


@pytest.fixture
def watch(monkeypatch):
    """`watch(model)` gives its `Passes` from now on."""
    return partial(Passes, monkeypatch=monkeypatch)


@pytest.fixture
def model():
    return shared_model("llama")


@pytest.fixture(scope="session")
def tokenizer():
    """Fits the tiny models: three special tokens, single characters, and pairs of letters."""
    pairs = [a + b for a in "abcdefg" for b in "abcdefgh"]
    words = ["<pad>", "<bos>", "<eos>", *string.ascii_letters, *string.digits, *" \n.,:?#", *pairs][
        : zoo.VOCAB
    ]
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges=[]))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<bos>", eos_token="<eos>"
    )


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory, tokenizer):
    """The folder of a tiny model that ends its answers now and then."""
    folder, model = tmp_path_factory.mktemp("model"), zoo.tiny_model("llama")
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.lm_head.weight.data[tokenizer.eos_token_id] *= 2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
