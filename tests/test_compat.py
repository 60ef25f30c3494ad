"""Each name that we rely on in another library exists in the version that is installed.

A name that we only look for would otherwise go missing in silence, and a check with it.
"""

import abc
import ast
import importlib.util
import re
from functools import cache
from pathlib import Path

import pytest
import transformers
from packaging.version import Version

from hf_cb.model import adapters, compat, pictures
from hf_cb.ops import mixers
from hf_cb.runners import padded, padded_cache

pytestmark = pytest.mark.core
PACKAGE = Path(compat.__file__).parents[1]
# Where each library defines the names that we use.
FILES = {
    "torch": """_tensor.py _ops.py _C/__init__.pyi _C/_VariableFunctions.pyi nn/modules/module.py
        amp/autocast_mode.py _dynamo/eval_frame.py utils/_pytree.py utils/mkldnn.py
        _inductor/fx_passes/mkldnn_fusion.py _inductor/utils.py""",
    "transformers": """*.py generation/*.py integrations/*.py utils/*.py pipelines/base.py
        models/whisper/*.py models/t5/*.py models/m2m_100/*.py models/qwen2_vl/*.py models/mamba*/*.py
        models/recurrent_gemma/*.py models/mpt/*.py models/qwen3_next/*.py models/kimi_linear/*.py
        models/qwen3_vl/*.py models/phimoe/*.py models/llava_onevision/*.py""",
    "accelerate": "hooks.py utils/operations.py",
    "peft": "*.py utils/other.py tuners/tuners_utils.py tuners/lora/*.py",
    "trl": "trainer/utils.py trainer/grpo_trainer.py models/utils.py",
    "kernels": "**/*.py",
    "bitsandbytes": "nn/modules.py autograd/_functions.py functional.py",
    "torchao": "quantization/quantize_/workflows/**/*.py",
}
# Public names that the code has as strings, or reads with a default.
LOOKED_FOR = {
    "transformers": [
        *(compat.HAS_BIAS, compat.MAKE_BIAS, compat.GROWS_TABLE, "rope_deltas", "recurrent_states"),
        *("get_image_features", "build_mpt_alibi_tensor", "is_loaded_in_4bit", "time_step_limit"),
    ],
    "accelerate": ["add_hook_to_module", "new_forward", "execution_device", "post_forward"],
    "peft": [
        *(
            *adapters._LINEAR,
            *adapters._WRAPPERS,
            "AuxiliaryTrainingWrapper",
            "adapter_layer_names",
        ),
        *("merged_adapters", "special_peft_forward_args", "alora_invocation_tokens", "use_dora"),
    ],
    "kernels": ["kernel_layer_name", "get_loaded_kernels"],
    "bitsandbytes": [
        *(name for pair in compat.LEFT_BY_A_PASS.items() for name in pair),
        *("Int8Params", "packing_format_for_cpu", "compute_dtype"),
    ],
    "torchao": """Int8Tensor IntxUnpackedToInt8Tensor qdata zero_point block_size act_quant_kwargs
        act_pre_scale activation_quantization""".split(),
}
IS_CURRENT = Version(transformers.__version__) >= Version("5.27")


@cache
def words_of(library):
    if not (spec := importlib.util.find_spec(library)):
        pytest.skip(f"{library} is not installed")
    paths = (
        path for some in FILES[library].split() for path in Path(spec.origin).parent.glob(some)
    )
    return {word for path in paths for word in re.findall(r"\w+", path.read_text(encoding="utf-8"))}


def private_names(path):
    nodes = list(ast.walk(ast.parse((PACKAGE / path).read_text(encoding="utf-8"))))
    names = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    names += (node.value for node in nodes if isinstance(node, ast.Constant))
    return {name for name in names if isinstance(name, str) and re.fullmatch(r"_[a-z]\w+", name)}


@pytest.mark.parametrize("library", LOOKED_FOR)
def test_public_names(library):
    assert set(LOOKED_FOR[library]) - words_of(library) == set()


@pytest.mark.skipif(not IS_CURRENT, reason="some came later, and the code allows for that")
def test_private_names_and_the_functions_of_recurrent_layers():
    ends = {*compat.CLASS_CACHES, "_kwargs_for_generation"}
    words = set().union(*map(words_of, FILES), vars(abc.ABC))
    names = private_names("model/compat.py") | private_names("trl.py") | mixers._STAND_INS.keys()
    assert len(names) > 60 and names - ends - words == set()
    assert all(any(word.endswith(end) for word in words) for end in ends)


@pytest.mark.skipif(not IS_CURRENT, reason="some came later, and the code allows for that")
def test_the_names_of_caches_experts_and_image_inputs():
    of_caches = [*padded_cache.TENSORS, *padded_cache.FLAGS.split(), *padded_cache.INDEXED]
    of_caches += *padded_cache._WITH_INDEXER, *padded.WINDOWS, "DummyLayer", "record_past"
    of_experts = "has_gate has_bias is_transposed has_post_expert_norm experts_interface".split()
    of_images = pictures.GRID, pictures.GROUPS, pictures.SIZES, "deepstack_features"
    others = "long_mscale s_aux softcap hf_device_map get_kernel_mapping_transformers".split()
    assert {*of_caches, *of_experts, *of_images, *others} - words_of("transformers") == set()


def test_each_method_that_the_harness_is_to_call_replaces_one_of_its_own():
    harness = pytest.importorskip("lm_eval.models.huggingface").HFLM
    from hf_cb.lm_eval import ContinuousLM

    names = "_loglikelihood_tokens", "_model_generate", "generate_until", "tok_batch_encode"
    assert all(name in vars(ContinuousLM) and hasattr(harness, name) for name in names)


@pytest.mark.parametrize(("module", "name"), sorted(compat.COMPUTING_WRAPPERS))
def test_the_wrappers_of_trainers(module, name):
    words_of(module.partition(".")[0])
    source = Path(importlib.util.find_spec(module).origin).read_text(encoding="utf-8")
    assert re.search(rf"\b(def|class) {name}\b", source)
