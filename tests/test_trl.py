"""TRL's real trainers, for a few steps on a tiny model."""

import copy
import gc
import re

import pytest
import torch
from datasets import Dataset
from helpers import alive, real_tokenizer, teacher_forced
from peft import LoraConfig
from programs import run_here
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template

from hf_cb.api import call
from hf_cb.cache.pools import Layer
from hf_cb.trl import rollout_func

TEXTS = ["one", "a longer prompt", "two", "and another"]
FLAG = {"strategy": "continuous"}
TEMPLATE = "{% for m in messages %}{{ m.content }}:{% endfor %}"


def reward(completions, **_):
    return [float(len(str(completion)) % 5) for completion in completions]


@pytest.fixture
def calls(monkeypatch):
    """The jobs and stats of every call that the strategy has served."""
    seen, build = [], call.build_output
    monkeypatch.setattr(
        call, "build_output", lambda *given: seen.append((given[1], given[3])) or build(*given)
    )
    return seen


@pytest.fixture
def parts(saved_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(
        saved_model, padding_side="left", chat_template=TEMPLATE
    )
    common = {
        "output_dir": str(tmp_path),
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "report_to": "none",
    }
    common |= {
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "learning_rate": 1e-2,
    }
    return AutoModelForCausalLM.from_pretrained(saved_model), tokenizer, common


def grpo(parts, texts=TEXTS, trainer=None, **config):
    model, tokenizer, common = parts
    arguments = GRPOConfig(**common | {"num_generations": 2, "max_completion_length": 8} | config)
    return GRPOTrainer(
        model,
        reward,
        arguments,
        Dataset.from_dict({"prompt": texts}),
        processing_class=tokenizer,
        **trainer or {},
    )


def assert_served(calls):
    assert len(calls) >= 2 and all(
        stats.runner == "packed" and not stats.fallback_reason for _, stats in calls
    )


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("config", "trainer"),
    [
        ({}, {}),
        ({"bf16": True, "gradient_checkpointing": True, "cast_lm_head_to_fp32": True}, {}),
        ({"bf16": True}, {"peft_config": LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.5)}),
    ],
)
def test_grpo(parts, calls, config, trainer, either_path):
    trainer = grpo(parts, trainer=trainer, generation_kwargs=FLAG, **config)
    before = [weight.clone() for weight in trainer.model.parameters()]
    layers = alive(Layer)
    trainer.train()
    assert_served(calls)
    assert all(
        stats.prefill_tokens == sum(job.prompt.width for job in jobs) // 2 for jobs, stats in calls
    )
    assert not all(map(torch.equal, before, trainer.model.parameters()))
    gc.collect()
    assert alive(Layer).keys() == layers.keys()


def test_a_seed_in_the_config_is_not_replayed(parts, calls):
    def samples():
        calls.clear()
        grpo(parts, ["same"] * 4, generation_kwargs=FLAG | {"seed": 1}, learning_rate=0.0).train()
        return [[job.tokens for job in jobs] for jobs, _ in calls]

    first = samples()
    assert first[0] != first[1] and samples() == first


def test_a_seed_in_the_config_of_a_loop_of_ones_own_warns(parts):
    model = parts[0].train()
    vars(model.generation_config).update(FLAG, seed=1, do_sample=True)
    with pytest.warns(UserWarning, match="same noise"):
        model.generate(torch.tensor([[5]]), max_new_tokens=1)


def test_rollout_func(parts, calls):
    checked = []

    def checking(prompts, trainer):
        result = rollout_func(prompts, trainer)
        for prompt, tokens, logprobs in zip(
            *map(result.get, ("prompt_ids", "completion_ids", "logprobs")), strict=True
        ):
            expected = teacher_forced(trainer.model, prompt, tokens, 0.7)
            checked.append(
                torch.allclose(torch.tensor(logprobs), expected, atol=1e-3) and 2 not in tokens[:-1]
            )
        return result

    conversations = [[{"role": "user", "content": text}] for text in TEXTS]
    grpo(
        parts,
        conversations,
        {"rollout_func": checking},
        temperature=0.7,
        gradient_checkpointing=True,
    ).train()
    assert_served(calls)
    assert checked == [True] * 8


def multiply(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: A number.
        b: Another.
    """
    return a * b


@pytest.fixture
def caller(parts):
    """Parts whose model answers by calling the tool, and the options that make it do so."""
    model, _, common = parts
    tokenizer = copy.deepcopy(real_tokenizer())
    tokenizer.chat_template = qwen3_chat_template
    request = '{"name": "multiply", "arguments": {"a": 6, "b": 7}}'
    tokenizer.add_tokens([f"<tool_call>\n{request}\n</tool_call>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.max_position_embeddings = 1024
    tool, end = len(tokenizer) - 1, tokenizer.eos_token_id
    bias = {"sequence_bias": [[[tool], 50.0], [[tool, end], 100.0]]}
    return (model, tokenizer, common | {"per_device_train_batch_size": 2}), bias


def test_rollout_func_with_tools(caller, calls):
    parts, bias = caller
    trainer = grpo(
        parts,
        chats("user"),
        {"rollout_func": rollout_func, "tools": [multiply]},
        max_steps=1,
        max_completion_length=48,
        max_tool_calling_iterations=1,
        generation_kwargs=FLAG | bias,
    )
    trainer.train()
    assert_served(calls)
    assert all("42" in parts[1].decode(job.prompt.ids) for job in calls[1][0])
    assert trainer.state.global_step == 1


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("config", "trainer"),
    [
        ({"gradient_checkpointing": False}, {"rollout_func": rollout_func}),
        ({"bf16": True, "gradient_checkpointing": True, "cast_lm_head_to_fp32": True}, {}),
        ({"gradient_checkpointing": True}, {"peft_config": LoraConfig(task_type="CAUSAL_LM")}),
    ],
)
def test_a_tool_loop_prefills_only_what_each_turn_adds(caller, calls, config, trainer):
    parts, bias = caller
    grpo(
        parts,
        chats("user"),
        trainer | {"tools": [multiply]},
        max_completion_length=96,
        max_tool_calling_iterations=2,
        weight_decay=0.1,  # equal rewards alone would move no weight
        generation_kwargs=FLAG | bias | {"keep_cache": True},
        **config,
    ).train()
    assert_served(calls)
    assert len(calls) == 6
    for number, (jobs, stats) in enumerate(calls):
        known = calls[number - 1][0][0].length - 1 if number % 3 else 0  # a step drops all
        assert (stats.prefill_tokens, stats.reused_tokens) == (
            jobs[0].prompt.width - known,
            2 * known,
        )


@pytest.mark.slow
def test_the_example_with_tools(caller, tmp_path, capsys):
    (model, tokenizer, _), bias = caller
    model.generation_config.update(**bias)
    model.save_pretrained(tmp_path / "caller")
    tokenizer.save_pretrained(tmp_path / "caller")
    example = "examples/train_with_tools.py"
    assert run_here(example, "--model", tmp_path / "caller", "--steps", 1) is None
    turns = re.findall(r"(\d+) tokens prefilled, (\d+) reused", capsys.readouterr().out)
    assert len(turns) == 3 and all(10 * int(new) < int(old) for new, old in turns[1:])


def chats(role):
    return [[{"role": role, "content": text}] for text in TEXTS]


TRAINERS = {
    "RLOO": ("trl", {"num_generations": 2, "max_completion_length": 6}, "reward_funcs"),
    "OnlineDPO": ("trl.experimental.online_dpo", {"max_new_tokens": 6}, "reward_funcs"),
    "Distillation": ("trl", {"max_completion_length": 6}, "teacher_model"),
    "SDPO": (
        "trl.experimental.sdpo",
        {"num_generations": 2, "max_completion_length": 6},
        "reward_funcs",
    ),
    "SDFT": ("trl.experimental.sdft", {"num_generations": 1, "max_completion_length": 6}, None),
    "GKD": ("trl.experimental.gkd", {"lmbda": 1.0, "max_new_tokens": 6}, "teacher_model"),
    "GOLD": ("trl.experimental.gold", {"lmbda": 1.0, "max_completion_length": 6}, "teacher_model"),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", TRAINERS)
def test_other_trainers(parts, calls, saved_model, name):
    (model, tokenizer, common), (module, config, needs) = parts, TRAINERS[name]
    module = pytest.importorskip(module, reason="this version of TRL has dropped the trainer")
    config_class, trainer_class = (getattr(module, name + kind) for kind in ("Config", "Trainer"))
    if "generation_kwargs" in config_class.__dataclass_fields__:
        config, data = (
            config | {"generation_kwargs": FLAG},
            {"prompt": chats("user"), "privileged_context": TEXTS},
        )
    else:
        model.generation_config.strategy = "continuous"
        data = {"messages": [a + b for a, b in zip(chats("user"), chats("assistant"), strict=True)]}
    available = {
        "reward_funcs": reward,
        "teacher_model": AutoModelForCausalLM.from_pretrained(saved_model),
    }
    if name == "GOLD":  # it needs a byte-level tokenizer
        tokenizer = copy.deepcopy(real_tokenizer())
        for one in (model, available["teacher_model"]):
            one.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    given = {needs: available[needs]} if needs else {}
    arguments = config_class(**common, **config)
    trainer_class(
        model=model,
        args=arguments,
        train_dataset=Dataset.from_dict(data),
        processing_class=tokenizer,
        **given,
    ).train()
    assert_served(calls)
