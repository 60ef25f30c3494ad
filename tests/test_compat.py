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

from hf_cb.model import adapters, compat
from hf_cb.ops import mixers

pytestmark = pytest.mark.core
PACKAGE = Path(compat.__file__).parents[1]
# Where each library defines the names that we use.
FILES = {
    "torch": """_tensor.py _ops.py _C/__init__.pyi _C/_VariableFunctions.pyi nn/modules/module.py
        amp/autocast_mode.py _dynamo/eval_frame.py utils/_pytree.py utils/mkldnn.py
        _inductor/fx_passes/mkldnn_fusion.py _inductor/utils.py""",
    "transformers": """*.py generation/*.py integrations/*.py utils/*.py pipelines/base.py
        models/whisper/*.py models/t5/*.py models/m2m_100/*.py models/qwen2_vl/*.py models/mamba*/*.py
        models/recurrent_gemma/*.py models/mpt/*.py models/qwen3_next/*.py models/kimi_linear/*.py""",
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


@pytest.mark.parametrize(("module", "name"), sorted(compat.COMPUTING_WRAPPERS))
def test_the_wrappers_of_trainers(module, name):
    words_of(module.partition(".")[0])
    source = Path(importlib.util.find_spec(module).origin).read_text(encoding="utf-8")
    assert re.search(rf"\b(def|class) {name}\b", source)
