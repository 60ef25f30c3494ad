"""The set-ups in which people hold a model: under a trainer, adapted, steered or quantised."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

ADAPTERS = 4  # that are mixed


class SetUp(NamedTuple):
    model: Any
    options: Callable[[int], dict[str, Any]] = lambda rows: {}  # of `generate`, for so many rows
    is_autocast: bool = False  # the whole call runs under it


def no_drafts(model: Any) -> SetUp:
    return SetUp(model, lambda rows: {"drafts": False})


def autocast(model: Any) -> SetUp:
    return SetUp(model, is_autocast=True)


def wrapper(model: Any) -> SetUp:
    """Wrap it as a trainer does, so that accelerate enters autocast in each pass."""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=model.device.type == "cpu", mixed_precision="bf16")
    return SetUp(accelerator.prepare_model(model))


def lora(model: Any) -> SetUp:
    return SetUp(_with_adapters(model, 1))


def adapters(model: Any) -> SetUp:
    def names(rows: int) -> dict[str, Any]:
        return {"adapter_names": [f"a{row % ADAPTERS}" for row in range(rows)]}

    return SetUp(_with_adapters(model, ADAPTERS), names)


def steered(model: Any) -> SetUp:
    """Add each row's own vector to the middle layer, and capture the next at every position."""
    names = {module: name for name, module in model.named_modules()}
    layers = [names[layer] for layer in model.get_decoder().layers]
    middle, width = (len(layers) - 1) // 2, model.config.get_text_config().hidden_size
    vector = torch.randn(width, generator=torch.Generator().manual_seed(0))

    def options(rows: int) -> dict[str, Any]:
        steer = [{layers[middle]: vector * (1 + row) / rows} for row in range(rows)]
        return {"steer": steer, "capture": layers[middle + 1 : middle + 2]}

    return SetUp(model, options)


def int8(model: Any) -> SetUp:
    from torchao.quantization import Int8WeightOnlyConfig

    return _quantised(model, Int8WeightOnlyConfig())


def int4(model: Any) -> SetUp:
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup

    return _quantised(model, IntxWeightOnlyConfig(vars(torch)["int4"], PerGroup(32)))


def _quantised(model: Any, config: Any) -> SetUp:
    """Quantise all linear layers. A head that is tied to the embeddings gets a weight of its own."""
    from torchao.quantization import quantize_

    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    quantize_(model, config)
    return SetUp(model)


def _with_adapters(model: Any, count: int) -> Any:
    """Add adapters of rank 16 to every linear layer. They are not zero, and the first is active."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(model, config, adapter_name="a0")
    for number in range(1, count):
        adapted.add_adapter(f"a{number}", config)
    return adapted.eval()


SETUPS: dict[str, Callable[[Any], SetUp]] = {
    make.__name__: make
    for make in (no_drafts, autocast, wrapper, lora, adapters, steered, int8, int4)
}
QUANTISED = ("int8", "int4")  # OpenVINO has these too
