"""The private names of transformers, torch, accelerate, PEFT, bitsandbytes and `kernels` that we rely on.

tests/test_compat.py checks that each exists. `trl.py` has TRL's own.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import jinja2.meta
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StopStringCriteria,
)
from transformers.utils import ModelOutput, chat_template_utils

__all__ = ["TorchDispatchMode", "tree_leaves"]

Model: TypeAlias = PreTrainedModel  # one that can generate
ModelInputs = dict[str, Any]
T = TypeVar("T")

# Of a config. Setting it skips the property's checks.
ATTENTION_FIELD = "_attn_implementation_internal"
PREPARE_CACHE = "_prepare_cache_for_generation"  # a method of GenerationMixin
# Methods of WhisperGenerationMixin.
PREPARE_PROMPTS, NEEDS_RETRY = "_prepare_decoder_input_ids", "_need_fallback"
# Attributes of modules that only training reads, and that trainers set anew around every call.
OF_TRAINING = ("_gradient_checkpointing_func", "_require_grads_hook", "_require_grads_hooks")
HOOKS_INSTALLED = "_output_capturing_hooks_installed"  # set by the first pass that needs them
# `kernels` notes on a module where its kernel is from, and keeps a module for each function that
# may have one. transformers notes on the model for which mode they were attached.
KERNEL_REPO, KERNEL_FUNCTIONS = "_kernel_repo", "_kernel_funcs"
OF_KERNELS = ("_kernels_mode", "_use_kernels")
# By class: bitsandbytes' outlier columns of its last input.
LEFT_BY_A_PASS = {"MatmulLtState": "idx"}
# The ends of the names under which a class remembers something about itself.
CLASS_CACHES = ("_cached_value", "_abc_impl")
# Of an attention layer that adds a bias by distance: whether it has one, and its method for that.
HAS_BIAS, MAKE_BIAS = "has_relative_attention_bias", "compute_bias"
# The hooks and wrappers of trainers that only do torch's operations, by module and name. A
# recording holds all that they do.
COMPUTING_WRAPPERS = frozenset(
    [
        ("torch.amp.autocast_mode", "decorate_autocast"),
        ("accelerate.utils.operations", "forward"),  # of `convert_outputs_to_fp32`
        ("accelerate.utils.operations", "ConvertOutputsToFp32"),
        ("trl.trainer.utils", "_fused_forward"),
        ("trl.trainer.grpo_trainer", "cast_forward_to_fp32"),
        ("trl.trainer.grpo_trainer", "cast_outputs_to_original_dtype"),
        ("peft.peft_model", "make_inputs_require_grad"),
        ("peft.utils.other", "make_inputs_require_grad"),
    ]
)
# Of PEFT's layers: the names of the adapters in use, whether they are off, and a wrapper's own.
ACTIVE_ADAPTER, DISABLED, WRAPPED_ADAPTERS = "_active_adapter", "_disable_adapters", "_adapters"
ROUTES_ROWS = "_enable_peft_forward_hooks"  # a method of those of PEFT's tuners that mix adapters
GROWS_TABLE = "make_weights"  # a method of position embeddings that have no last position


# The steps of stock `generate`


def merge_options(
    model: Model, config: GenerationConfig | None, options: dict[str, Any]
) -> tuple[GenerationConfig, ModelInputs]:
    return model._prepare_generation_config(config, **options)


def config_defaults() -> dict[str, Any]:
    """Return every field of a generation config, with the value that it has when nobody sets it."""
    return vars(GenerationConfig()) | GenerationConfig._get_default_generation_params()


def check_inputs(model: Model, inputs: ModelInputs) -> None:
    model._validate_model_kwargs(dict(inputs))


def resolve_special_tokens(model: Model, config: GenerationConfig) -> None:
    """Put the special tokens into the config as tensors. The three functions below need this first."""
    model._prepare_special_tokens(config, True, device="cpu")


def eos_tokens(config: GenerationConfig) -> frozenset[int]:
    tokens = config._eos_token_tensor
    return frozenset(() if tokens is None else tokens.tolist())


def pad_token(config: GenerationConfig) -> int | None:
    """Return the pad token, or else the first EOS token."""
    token = config._pad_token_tensor
    return None if token is None else int(token)


def logits_processors(
    model: Model, config: GenerationConfig, device: torch.device, **given: Any
) -> list[LogitsProcessor]:
    config = copy.copy(config)
    if config._eos_token_tensor is not None:
        config._eos_token_tensor = config._eos_token_tensor.to(device)
    return model._get_logits_processor(
        generation_config=config, device=device, model_kwargs={}, **given
    )


def has_own_positions(model: Model) -> bool:
    own = type(model)._prepare_position_ids_for_generation
    return own is not GenerationMixin._prepare_position_ids_for_generation


def first_positions(model: Model, ids: torch.Tensor, inputs: ModelInputs) -> torch.Tensor:
    return model._prepare_position_ids_for_generation(ids, inputs)


def prefill(
    model: Model, ids: torch.Tensor, config: GenerationConfig, inputs: ModelInputs
) -> ModelOutput:
    return model._prefill(ids, config, inputs)


def next_inputs(model: Model, outputs: ModelOutput, inputs: ModelInputs) -> ModelInputs:
    has_encoder = model.config.is_encoder_decoder
    return model._update_model_kwargs_for_generation(outputs, inputs, has_encoder)


def encoder_input(model: Model) -> str:
    """Name the argument that stock takes as `inputs`."""
    return str(getattr(getattr(model, "encoder", None), "main_input_name", model.main_input_name))


def decoder_start(config: GenerationConfig) -> torch.Tensor:
    """Return one token, or one for each row. It needs `resolve_special_tokens` first."""
    return config._decoder_start_token_tensor


def decoder_prompts(
    model: Model, rows: int, given: torch.Tensor | None, start: torch.Tensor
) -> torch.Tensor:
    """Make the `decoder_input_ids`, to which stock may add the start token."""
    inputs = {} if given is None else {"decoder_input_ids": given}
    return model._prepare_decoder_input_ids_for_generation(rows, "", inputs, start, start.device)[0]


def sample_loop(model: Model, ids: torch.Tensor, **arguments: Any) -> Any:
    """Run stock's loop for greedy search and sampling."""
    return model._sample(ids, **arguments)


def has_own_loop(model: Model) -> bool:
    return any(
        getattr(type(model), name) is not getattr(GenerationMixin, name)
        for name in ("_sample", "_get_stopping_criteria")
    )


def has_own_encoding(model: Model) -> bool:
    """Tell whether it has replaced a step by which stock runs the encoder and starts the decoder."""
    steps = [name for name in vars(GenerationMixin) if name.endswith("_kwargs_for_generation")]
    steps += "_prepare_model_inputs", "_prepare_decoder_input_ids_for_generation"
    return any(getattr(type(model), name) is not getattr(GenerationMixin, name) for name in steps)


def token_texts(tokenizer: PreTrainedTokenizerBase) -> dict[int, Any]:
    """Return what each token adds to a text, where stock looks for stop strings: all str, or all bytes."""
    mode = StopStringCriteria._get_stop_string_matching_mode(tokenizer)
    texts, ids = StopStringCriteria.clean_tokenizer_vocab(tokenizer, stop_string_matching_mode=mode)
    return dict(zip(ids, texts, strict=True))


# Pipelines


def pipeline_options(pipeline: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Return what it will pass to `generate`, but for its defaults."""
    kept = getattr(pipeline, "_generate_kwargs", None)
    if kept is None:  # older versions merge them into a config
        kept = {"generation_config": getattr(pipeline, "generation_config", None)}
    return kept | given


def generates_as(pipeline: Any, kind: Any) -> bool:
    """Tell whether a subclass has left the call to `generate` as it is."""
    return type(pipeline)._forward is kind._forward and type(pipeline).forward is kind.forward


# What a model says of itself


def attention_name(config: PreTrainedConfig) -> str:
    return config._attn_implementation


def has_attention_interface(model: Model) -> bool:
    return model._can_set_attn_implementation()


EXPERTS_FIELD = "_experts_implementation_internal"  # of a config; it names a function in a registry
GROUPED_PRODUCT = "_grouped_mm"  # in torch


def is_expert_parallel(layer: nn.Module) -> bool:
    return getattr(layer, "_is_expert_parallel", False)


def functions_of_experts(layer: Any) -> tuple[Any, Any]:
    """Return a layer's gate, and the norm of its experts' results or None."""
    if not getattr(layer, "has_post_expert_norm", False):
        return layer._apply_gate, None
    norm = getattr(layer, "_apply_post_expert_norm", None)  # it came in transformers 5.26
    return layer._apply_gate, norm or (lambda states, experts: layer.post_expert_norm(states))


@functools.lru_cache(maxsize=16)
def template_variables(template: str) -> frozenset[str]:
    """Name the arguments that a chat template reads."""
    environment = chat_template_utils._compile_jinja_template(template).environment
    return frozenset(jinja2.meta.find_undeclared_variables(environment.parse(template)))


def keeps_state_on_layers(model: Model) -> bool:
    """Tell whether it keeps recurrent state outside its cache, as RecurrentGemma does."""
    return any("recurrent_states" in vars(module) for module in modules_of(model))


def takes_default_cache(model: Model) -> bool:
    return model._supports_default_dynamic_cache()


# Modules and tensors


def hooks_of(module: nn.Module | None) -> list[Callable[..., object]]:
    """List its forward hooks, or those that every module has."""
    return [hook for table in hook_tables(module) for hook in table.values()]


def hook_tables(module: nn.Module | None) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the live tables of hooks before and after a module's forward, or every module's."""
    if module is None:
        everywhere = nn.modules.module
        return everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks
    return module._forward_pre_hooks, module._forward_hooks


CAST = torch.ops.aten._to_copy.default
PRE_HOOKS = "_forward_pre_hooks"  # the attribute that holds the first of those tables


def call_attribute(module: nn.Module) -> str:
    """Name the method that runs a module's forward together with its hooks."""
    is_compiled = vars(module).get("_compiled_call_impl") is not None
    return "_compiled_call_impl" if is_compiled else "_call_impl"


def parts_of(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the module's live tables of parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def modules_of(model: nn.Module) -> list[nn.Module]:
    """List what `model.modules()` would, in about half the time."""
    found: dict[int, nn.Module] = {}
    pending: list[Any] = [model]
    while pending:
        if (module := pending.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            pending += reversed(module._modules.values())
    return list(found.values())


def kernel_holders(modules: list[nn.Module]) -> list[nn.Module]:
    """List the modules, and the functions made modules, into which `kernels` may put a kernel."""
    kinds = {kind for kind in set(map(type, modules)) if hasattr(kind, "kernel_layer_name")}
    holders = [module for module in modules if type(module) in kinds]
    return holders + [one for module in modules for one in kernel_functions(module)]


def kernel_functions(module: nn.Module) -> Iterable[nn.Module]:
    return vars(module)[KERNEL_FUNCTIONS].values() if KERNEL_FUNCTIONS in vars(module) else ()


def twin_of(module: nn.Module, **parameters: Any) -> nn.Module:
    """Make a shallow copy with buffers of its own, and with these parameters."""
    twin = copy.copy(module)
    twin._parameters = module._parameters | parameters
    twin._buffers = {
        name: None if held is None else held.clone() for name, held in module._buffers.items()
    }
    twin._non_persistent_buffers_set = set(module._non_persistent_buffers_set)
    return twin


@functools.cache
def tensor_class(device: torch.device) -> type:
    """Return the class of a device's plain tensors. One that is written in Python has its own."""
    return type(torch.empty(0, device=device))


def versions_of(tensors: list[torch.Tensor]) -> list[int]:
    """Count each one's changes in place, except those through `.data` or in inference mode."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """List those that a subclass wraps, as a quantised weight does its integers and scales."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [part for name in names if torch.is_tensor(part := getattr(tensor, name))]


def is_compiled(module: nn.Module) -> bool:
    attributes = vars(module)
    in_place = attributes.get("_compiled_call_impl") is not None
    return in_place or uncompiled(attributes.get("forward")) is not None


def uncompiled(function: object) -> Any:
    """Return what `torch.compile` has made this function of, if it has."""
    return getattr(function, "_torchdynamo_orig_callable", None)


def inside_compiled(wrapper: object) -> nn.Module | None:
    return getattr(wrapper, "_orig_mod", None)


def execution_device(module: nn.Module) -> torch.device | None:
    """Return the device to which accelerate's hook moves the module's inputs."""
    device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    return None if device is None else torch.device(device)


def forward_name(module: nn.Module) -> str:
    """Name the attribute that does the module's work: accelerate's hook wraps it under another name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def calls_forward_by_name(function: object) -> bool:
    """Tell whether it is the wrapper by which accelerate's hook calls that attribute."""
    return getattr(function, "__qualname__", "") == "add_hook_to_module.<locals>.new_forward"


@functools.cache
def writes_to(operation: Any) -> list[int | str]:
    """List the arguments that an ATen operation changes, by position or by keyword."""
    return [
        argument.name if argument.kwarg_only else index
        for index, argument in enumerate(operation._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def arguments_of(operation: Any) -> dict[str, Any]:
    """Return the names of an ATen operation's arguments, with their defaults."""
    return {argument.name: argument.default_value for argument in operation._schema.arguments}


def reads_data(operation: Any, tensors: Sequence[Any]) -> bool:
    """Tell whether the numbers in an ATen operation's tensors decide a shape, or reach Python."""
    if operation is torch.ops.aten.index.Tensor:  # only with a mask
        return any(tensor.dtype in (torch.bool, torch.uint8) for tensor in tensors[1:])
    tags = operation.tags
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


def leaves_of(kind: type[T], nest: object) -> list[T]:
    """Find the things of this kind in nested lists, tuples and dicts."""
    if isinstance(nest, kind):
        return [nest]
    if isinstance(nest, dict):
        nest = list(nest.values())
    parts = nest if isinstance(nest, tuple | list) else ()
    return [leaf for part in parts for leaf in leaves_of(kind, part)]


def tensors_in(nest: object) -> list[torch.Tensor]:
    return leaves_of(torch.Tensor, nest)


def settings_of(autocast: torch.autocast) -> tuple[object, ...]:
    """Return the settings that it was made with, and not those that it saves when it is entered."""
    return autocast.device, autocast.fast_dtype, autocast._enabled


def has_modes() -> bool:
    """Tell whether someone intercepts this thread's operations, as a FLOP counter does."""
    return bool(torch._C._len_torch_dispatch_stack())


# oneDNN


def onednn_product(
    weight: torch.Tensor, bias: torch.Tensor | None
) -> Callable[[torch.Tensor], torch.Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 32)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


def onednn_has_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
