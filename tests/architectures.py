"""One check for any architecture, shared by the tests and by the script that writes the support table."""

import warnings

import zoo
from helpers import assert_as_alone, make_prompts

# Windows of 8 are crossed. There is a one-token prompt, a common prefix and a repeated prompt.
PROMPTS = make_prompts(20, 3, 11, 1, 7)
PROMPTS += [[*PROMPTS[0][:18], 5, 6, 7], PROMPTS[2]]
BUDGETS = [5, 16, 9, 12, 3, 6, 4]


def build(kind):
    """None if the zoo cannot build it, or if stock cannot run it."""
    try:
        model = zoo.tiny_model(kind)
        zoo.greedy(model, PROMPTS[0], 2)
    except Exception:
        return None
    return model


def check(kind, model):
    """Raises unless tokens and scores are those of each prompt alone. Returns the stats."""
    # Stock lets this one's state leak from call to call, so its reference needs a fresh model.
    reference = (lambda: zoo.tiny_model(kind)) if kind == "recurrent_gemma" else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return assert_as_alone(model, PROMPTS, BUDGETS, 3, reference).stats
