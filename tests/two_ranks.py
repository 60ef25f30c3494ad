"""What each of the two processes of test_distributed.py runs."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import zoo
from datasets import Dataset
from helpers import alone, completions, continuous, make_prompts, pad
from passes import as_a_librarys
from torch.distributed.fsdp import fully_shard
from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration
from trl import GRPOConfig, GRPOTrainer

import hf_cb


def sharded(kind, rank):
    model = zoo.tiny_model(kind)
    prompts = make_prompts(*[(9, 3, 20, 5, 5), (4,)][rank], seed=rank)
    budget, passes = (7, 2)[rank], []
    expected = alone(model, prompts, budget)
    for module in (*model.model.layers, model):
        fully_shard(module)
    model.register_forward_hook(as_a_librarys(lambda *_: passes.append(1)))
    output = continuous(model, prompts, max_new_tokens=budget, synced_gpus=True)
    assert completions(output) == expected and output.stats.fallback_reason is None
    assert not {"products", "fusion"} & set(output.stats.accelerators)

    generator = hf_cb.ContinuousBatchGenerator(
        model, max_new_tokens=budget
    )  # sharding is noticed, too
    mine = prompts if rank else []
    assert [c.tokens for c in generator.run(map(hf_cb.Request, mine))] == expected[: len(mine)]
    counts = [None, None]
    dist.all_gather_object(counts, len(passes))
    assert counts[0] == counts[1] > 0


def with_a_picture(rank):
    """One process goes to stock's loop, and the other refills rows."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision = CLIPVisionConfig(**sizes, num_hidden_layers=2, image_size=8, patch_size=4)
    text = zoo.tiny_model("llama").config.to_dict()
    config = LlavaConfig(vision_config=vision, text_config=text, image_token_index=1)
    model = LlavaForConditionalGeneration(config).eval()
    model.generation_config.eos_token_id = None
    prompts = make_prompts(9, 3, 5)
    picture = pad([[1] * 4 + prompts[0]]) | {"pixel_values": torch.randn(1, 3, 8, 8)}
    texts, described = alone(model, prompts, 30), model.generate(**picture, max_new_tokens=30)
    seeing = {
        *model.model.vision_tower.parameters(),
        *model.model.multi_modal_projector.parameters(),
    }
    for module in (*model.model.language_model.layers, model):
        fully_shard(module, ignored_params=seeing)  # stock encodes pictures outside `forward`
    for budgets in ((1, 4), (30, 1), (3, 3)):  # either may end first
        flags = {"max_new_tokens": budgets[rank], "synced_gpus": True}
        if rank:
            output = continuous(model, prompts, **flags)
            assert completions(output) == [tokens[: budgets[1]] for tokens in texts]
            assert output.stats.runner == "packed"
        else:
            output = model.generate(**picture, **flags, strategy="continuous")
            assert output.equal(described[:, : 13 + budgets[0]])


def with_a_hook_that_needs_stock(rank):
    """Only the wide batch shows that, and the other process has to come along."""
    model, batch = zoo.tiny_model("llama"), pad(make_prompts(*[(30, 4), (5, 3, 4)][rank]))
    model.model.norm.register_forward_hook(lambda _, args, h: -h if h.shape[1] == 30 else None)
    expected = model.generate(**batch, max_new_tokens=4)
    for module in (*model.model.layers, model):
        fully_shard(module)
    flags = {"max_new_tokens": 4, "synced_gpus": True, "strategy": "continuous"}
    assert model.generate(**batch, **flags).equal(expected)


def grpo(model, folder):
    seen = []

    def reward(completions, **_):
        seen.append(completions)
        return [float(len(completion)) for completion in completions]

    config = GRPOConfig(
        output_dir=folder,
        max_steps=2,
        per_device_train_batch_size=4,
        num_generations=8,  # so both ranks have the same prompt
        max_completion_length=12,
        generation_kwargs={"strategy": "continuous", "seed": 1, "allow_fallback": False},
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(
        model, reward, config, Dataset.from_dict({"prompt": ["one", "a longer one"]})
    ).train()
    both = [None, None]
    dist.all_gather_object(both, seen)
    assert len(seen) == 2 and both[0][0] != both[1][0]


if __name__ == "__main__":
    torch.set_num_threads(1)
    grpo(*sys.argv[1:])
    for kind in ("llama", "lfm2"):
        sharded(kind, dist.get_rank())
    with_a_picture(dist.get_rank())
    with_a_hook_that_needs_stock(dist.get_rank())
    Path(sys.argv[2], f"done-{dist.get_rank()}").touch()
    dist.destroy_process_group()
