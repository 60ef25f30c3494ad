"""Ways to run the `hf-cb` command, and to read what it wrote."""

import json

from hf_cb.__main__ import main


def write(path, rows):
    """A string is a line as it stands."""
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def command(*arguments):
    """Returns what went wrong."""
    return main([*map(str, arguments)])


def generate(model, data, *flags, output=None):
    output = output or data.with_name("out.jsonl")
    budget = "--max-new-tokens", 6
    return command(
        "generate", "--model", model, "--data", data, "--output", output, *budget, *flags
    )


def generated(model, data, *flags, output=None):
    assert generate(model, data, *flags, output=output) is None
    return read(output or data.with_name("out.jsonl"))


def instructions(folder, count):
    rows = [{"instruction": f"row {i} {'ab' * (i % 7)}", "id": f"{i:03}"} for i in range(count)]
    return write(folder / "in.jsonl", rows)


def user(content):
    return [{"role": "user", "content": content}]


def request(custom_id, **body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def batch(model, folder, requests, *flags, output="out.jsonl"):
    given = write(folder / "requests.jsonl", requests)
    return command("batch", "--model", model, "--input", given, "--output", folder / output, *flags)


def responses(model, folder, requests, *flags, output="out.jsonl"):
    assert batch(model, folder, requests, *flags, output=output) is None
    return read(folder / output)


def choices(model, folder, *bodies, flags=()):
    """The first choice for each body, from a fresh output."""
    for name in ("out.jsonl", "out.jsonl.settings.json"):
        (folder / name).unlink(missing_ok=True)
    lines = responses(model, folder, [request(str(i), **b) for i, b in enumerate(bodies)], *flags)
    assert [line["error"] for line in lines] == [None] * len(bodies)
    return [line["response"]["body"]["choices"][0] for line in lines]


def checkpoint(folder, model, tokenizer, **generation):
    """Saves both, with these entries in the generation config."""
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | generation))
    return folder


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
