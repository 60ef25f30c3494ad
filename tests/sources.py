"""Ways to call an encoder-decoder model and its reference. Also for the support table's script."""

import warnings
from functools import cache

import torch
import zoo
import zoo_media

BUDGETS = [5, 16, 9, 12, 3, 6, 4]


def tiny_model(kind):
    return zoo_media.tiny_model(kind).to(zoo.DEVICE)


shared_model = cache(tiny_model)  # for tests that leave it as they found it


def rows_for(model):
    return [{k: value.to(zoo.DEVICE) for k, value in row.items()} for row in zoo_media.rows(model)]


def answers(output):
    start = output.sequences.shape[1] - max(output.lengths)
    rows = zip(output.sequences.tolist(), output.lengths, strict=True)
    return [row[start : start + length] for row, length in rows]


def continuous(model, rows, **options):
    options = {"max_batch_size": 3, "return_dict_in_generate": True, **options}
    return model.generate(**zoo_media.collate(model, rows) | options, strategy="continuous")


def alone(model, row, **options):
    """The new tokens, and the scores of each."""
    options |= {"return_dict_in_generate": True, "output_scores": True}
    output = model.generate(**row, **options)
    return output.sequences[0, -len(output.scores) :].tolist(), torch.cat(output.scores)


def assert_as_alone(model, rows, budgets=BUDGETS, ours=None, **options):
    """Tokens and scores. `ours` are options that stock does not get."""
    budgets = budgets[: len(rows)]
    output = continuous(
        model, rows, max_new_tokens=budgets, output_scores=True, **options | (ours or {})
    )
    for index, (row, answer) in enumerate(zip(rows, answers(output), strict=True)):
        tokens, scores = alone(model, row, max_new_tokens=budgets[index], **options)
        assert answer == tokens, f"row {index} parts from the reference"
        own = torch.stack([step[index] for step in output.scores[: len(tokens)]])
        torch.testing.assert_close(own, scores, atol=2e-3, rtol=1e-3)
    return output


def check(model):
    """Raises unless each row is as it is alone. Returns the stats."""
    rows = rows_for(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "strategy=")
        return assert_as_alone(model, [*rows[:6], rows[3]]).stats
