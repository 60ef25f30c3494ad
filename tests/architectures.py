"""One check for any architecture, shared by the tests and by the script that writes the support table."""

import re
import warnings
from pathlib import Path

import zoo
from helpers import assert_as_alone, make_prompts

# Windows of 8 are crossed. There is a one-token prompt, a common prefix and a repeated prompt.
PROMPTS = make_prompts(20, 3, 11, 1, 7)
PROMPTS += [[*PROMPTS[0][:18], 5, 6, 7], PROMPTS[2]]
BUDGETS = [5, 16, 9, 12, 3, 6, 4]


# The zoo cannot shrink these, or stock cannot run the result. Any other failure to build is an error.
UNBUILDABLE = """blt cohere_compass_text dots3_note dots3_note_text gemma3n gemma4_assistant gemma4_unified_assistant
    musicgen musicgen_melody reformer xlstm xmod""".split()


def published_runners(section="Causal models"):
    """Model type -> its row in that section of docs/models.md."""
    page = (Path(__file__).parents[1] / "docs/models.md").read_text(encoding="utf-8")
    table = page.partition(f"## {section}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (\w+) \|.*\| \d+ \| (.*) \|$", table, re.MULTILINE)
    return {kind: runner for runner, kinds in rows for kind in kinds.split(", ")}


def check(kind, model):
    """Raises unless tokens and scores are those of each prompt alone. Returns the stats."""
    # Stock lets this one's state leak from call to call, so its reference needs a fresh model.
    reference = (lambda: zoo.tiny_model(kind)) if kind == "recurrent_gemma" else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return assert_as_alone(model, PROMPTS, BUDGETS, 3, reference).stats
