"""One check for any vision-language model, shared by the tests and the support table's script."""

import warnings

import torch
import zoo_media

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
