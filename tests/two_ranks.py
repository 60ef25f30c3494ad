"""What each of the two processes of test_distributed.py runs."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import zoo
from datasets import Dataset
from helpers import alone, completions, continuous, make_prompts
from torch.distributed.fsdp import fully_shard
from trl import GRPOConfig, GRPOTrainer

import hf_cb


def sharded(kind, rank):
    model = zoo.tiny_model(kind)
    prompts = make_prompts(*[(9, 3, 20, 5, 5), (4,)][rank], seed=rank)
    budget, passes = (7, 2)[rank], []
    expected = alone(model, prompts, budget)
    for module in (*model.model.layers, model):
        fully_shard(module)
    model.register_forward_hook(lambda *_: passes.append(1))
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
    assert counts[0] == counts[1]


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
    Path(sys.argv[2], f"done-{dist.get_rank()}").touch()
    dist.destroy_process_group()
