"""One check for any vision-language model, shared by the tests and the support table's script."""

import warnings

import torch
import zoo_media
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
BUDGETS = [5, 12, 3, 9, 14, 4, 7]


def assert_rows_as_alone(model, rows, budgets, ours=None, **options):
    """Tokens and scores, step by step. Returns our output."""
    options |= {"return_dict_in_generate": True, "output_scores": True}
    batch, ours = zoo_media.collate(model, rows), {"max_batch_size": 3} | (ours or {})
    output = model.generate(
        **batch, strategy="continuous", max_new_tokens=budgets, **options, **ours
    )
    start = batch["input_ids"].shape[1]
    for index, (row, budget) in enumerate(zip(rows, budgets, strict=True)):
        stock = model.generate(**row, max_new_tokens=budget, **options)
        scores = torch.stack([step[index] for step in output.scores[:budget]])
        torch.testing.assert_close(scores, torch.cat(stock.scores), atol=2e-3, rtol=1e-3)
        assert output.sequences[index, start : start + budget].equal(stock.sequences[0, -budget:])
    return output


def check(model):
    """Raises unless each row is as it is alone. Returns the stats."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return assert_rows_as_alone(model, zoo_media.rows(model), BUDGETS).stats


def save_small_smolvlm(folder):
    """The real model's processor and layout, with tiny layers and tiles."""
    config = AutoConfig.from_pretrained(REAL_MODEL)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.3}
    config.text_config.update(sizes | {"num_key_value_heads": 1, "head_dim": 16})
    config.vision_config.update(sizes | {"image_size": 32, "patch_size": 4})
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    processor = AutoProcessor.from_pretrained(REAL_MODEL, image_seq_len=4)
    processor.image_processor.size["longest_edge"] = 64
    processor.image_processor.max_image_size = {"longest_edge": 32}
    processor.save_pretrained(folder)
    return str(folder)
