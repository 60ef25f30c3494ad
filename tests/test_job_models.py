"""Jobs on vision-language models, encoder-decoders and adapters."""

import base64
import copy
import io
import json
import os
import shutil

import datasets
import numpy as np
import pytest
import torch
from helpers import alone, teacher_forced
from jobs import (
    batch,
    choices,
    generate,
    generated,
    instructions,
    read,
    request,
    responses,
    user,
    write,
)
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor
from vision import save_small_smolvlm

from hf_cb import ContinuousBatchGenerator, Request
from hf_cb.api.frontend import Frontend
from hf_cb.data import answering
from hf_cb.inputs.image_files import ImageFolder, image_source, load_image

IMAGES = [
    Image.fromarray(np.random.default_rng(i).integers(256, size=(3, 4, 3), dtype=np.uint8))
    for i in range(3)
]
ROWS = [[0], [1], [], [2, 0]]  # the images of each


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return save_small_smolvlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="module")
def expected(vlm):
    """For each row, stock's answer and the width of its prompt."""
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(vlm),
        AutoProcessor.from_pretrained(vlm),
    )
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    answers, widths = [], []
    for row in ROWS:
        parts = [
            *({"type": "image", "image": IMAGES[i]} for i in row),
            {"type": "text", "text": "What?"},
        ]
        inputs = processor.apply_chat_template(user(parts), add_generation_prompt=True, **options)
        widths.append(inputs["input_ids"].shape[1])
        tokens = model.generate(**inputs, max_new_tokens=6)[0, widths[-1] :]
        answers.append(processor.decode(tokens, skip_special_tokens=True))
    assert len(set(answers)) == len(ROWS)
    return answers, widths


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def inline(image):
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"


def on_disk(folder):
    for index, image in enumerate(IMAGES):
        image.save(folder / f"{index}.png")
    rows = [{"instruction": "What?", "image": [f"{i}.png" for i in row]} for row in ROWS]
    return write(folder / "in.jsonl", rows)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["paths", "places in a chat", "parquet", "dataset"])
def test_a_column_of_images(vlm, expected, tmp_path, kind):
    data = on_disk(tmp_path)
    if kind == "places in a chat":
        text = {"type": "text", "text": "What?"}
        chats = [user([*[{"type": "image"}] * len(row), text]) for row in ROWS]
        images = [[inline(IMAGES[i]) for i in row] for row in ROWS]
        write(data, [{"instruction": c, "image": i} for c, i in zip(chats, images, strict=True)])
    elif kind != "paths":
        images = [[{"bytes": png(IMAGES[i]), "path": None} for i in row] for row in ROWS]
        table = datasets.Dataset.from_dict({"instruction": ["What?"] * 4, "image": images})
        table = table.cast_column("image", datasets.List(datasets.Image()))
        table.to_parquet(data := tmp_path / "set/train.parquet")
        data = data.parent if kind == "dataset" else data
    rows = generated(vlm, data, "--image-column", "image")
    assert [row["completion"] for row in rows] == expected[0]


def test_a_changed_image_is_refused_and_a_text_model_says_so(vlm, saved_model, tmp_path):
    flags = on_disk(tmp_path), "--image-column", "image"
    assert "line 1: it has an image, and" in generate(saved_model, *flags)
    generated(vlm, *flags)
    IMAGES[0].save(tmp_path / "1.png")
    assert "line 2: an image has changed" in generate(vlm, *flags)


def test_images_are_read_only_as_memory_allows(vlm, expected, tmp_path, monkeypatch):
    output, written, encode = tmp_path / "out.jsonl", [], Frontend.encode
    monkeypatch.setattr(answering, "MAX_PIXEL_BYTES", 0)
    monkeypatch.setattr(
        Frontend, "encode", lambda *a, **k: written.append(len(read(output))) or encode(*a, **k)
    )
    rows = generated(vlm, on_disk(tmp_path), "--image-column", "image")
    assert written == [0, 1, 2, 2] and [row["completion"] for row in rows] == expected[0]


def test_images_in_a_batch(vlm, expected, saved_model, tmp_path):
    on_disk(tmp_path)
    urls = [inline(IMAGES[0]), "1.png", (tmp_path / "2.png").as_uri()]
    requests = []
    for row in ROWS:
        parts = [{"type": "image_url", "image_url": {"url": urls[i]}} for i in row]
        messages = user([*parts, {"type": "text", "text": "What?"}] if row else "What?")
        requests.append(request(str(row), messages=messages, temperature=0, max_tokens=6))
    bodies = [line["response"]["body"] for line in responses(vlm, tmp_path, requests)]
    assert [body["choices"][0]["message"]["content"] for body in bodies] == expected[0]
    assert [body["usage"]["prompt_tokens"] for body in bodies] == expected[1]
    (line,) = responses(saved_model, tmp_path, requests[:1], output="text.jsonl")
    assert "reads only text" in line["error"]["message"]


def test_what_is_no_local_image(tmp_path):
    for address in ("http://example.invalid/a", " S3://a/b", "file://host/a", "\\\\host\\a"):
        with pytest.raises(ValueError, match="none is opened"):
            image_source({"bytes": None, "path": address}, ImageFolder(tmp_path))
    os.mkfifo(tmp_path / "pipe")
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    IMAGES[0].save(tmp_path / "program.eps")
    (tmp_path / "cut.png").write_bytes(png(IMAGES[0])[:60])
    for name, message in [
        ("pipe", "no such file"),
        ("huge.png", "limit of 80,000,000 pixels"),
        ("program.eps", "is none of PNG"),
        ("cut.png", "cannot be read"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_image(image_source(name, ImageFolder(tmp_path)))


def test_an_image_outside_the_root_is_refused_whether_or_not_it_exists(vlm, expected, tmp_path):
    for folder in (inside := tmp_path / "job", tmp_path / "job-2"):
        folder.mkdir()
    scan = tmp_path / "job-2/scan.png"
    (inside / "link.png").symlink_to(scan)
    (inside / "folder").symlink_to(scan.parent)
    names = ["../job-2/scan.png", str(scan), scan.as_uri(), "link.png", "folder/scan.png"]
    rows = [{"instruction": "What?", "image": name} for name in names]
    chats = [
        user([{"type": "image_url", "image_url": {"url": name}}, {"type": "text", "text": "What?"}])
        for name in names
    ]
    requests = [
        request(str(i), messages=chat, temperature=0, max_tokens=6) for i, chat in enumerate(chats)
    ]

    def refusals(*flags):
        said = [line["error"]["message"] for line in responses(vlm, inside, requests, *flags)]
        flags = "--image-column", "image", *flags
        for row in [*rows, *({"instruction": chat} for chat in chats)]:
            data = write(inside / "in.jsonl", [row])
            said.append(generate(vlm, data, *flags, output=inside / "rows.jsonl"))
        return said

    missing = refusals()
    IMAGES[0].save(scan)
    assert refusals() == missing and all("outside the input's folder" in one for one in missing)
    assert all("outside --image-root" in one for one in refusals("--image-root", inside))

    root = "--image-root", scan.parent
    data, output = write(inside / "in.jsonl", rows), inside / "rows.jsonl"
    lines = generated(vlm, data, "--image-column", "image", *root, output=output)
    bodies = [line["response"]["body"] for line in responses(vlm, inside, requests, *root)]
    answers = [line["completion"] for line in lines]
    answers += [body["choices"][0]["message"]["content"] for body in bodies]
    assert answers == expected[0][:1] * 10
    assert "line 1 was answered, but now the image" in batch(vlm, inside, requests)
    assert "--image-root must be a folder" in generate(vlm, data, "--image-root", scan)


def test_an_image_that_becomes_a_link_is_not_followed(tmp_path):
    IMAGES[0].save(tmp_path / "scan.png")
    (inside := tmp_path / "job").mkdir()
    source = image_source("a.png", ImageFolder(inside))
    (inside / "a.png").symlink_to(tmp_path / "scan.png")
    with pytest.raises(ValueError, match="has become a link"):
        load_image(source)


def test_beams_see_images(vlm, tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(vlm)
    processor = AutoProcessor.from_pretrained(vlm)
    chat = user([{"type": "image", "image": IMAGES[0]}, {"type": "text", "text": "What?"}])
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(chat, add_generation_prompt=True, **options)
    tokens = model.generate(**inputs, max_new_tokens=6, num_beams=2)[0, -6:]
    flags = "--image-column", "image", "--num-beams", 2, "--limit", 1
    (row,) = generated(vlm, on_disk(tmp_path), *flags)
    assert row["completion"] == processor.decode(tokens, skip_special_tokens=True)


@pytest.mark.sample(1)
def test_a_text_row_under_two_templates(vlm, expected, tmp_path, either_path):
    """The processor's template reads parts, and the tokenizer's reads strings."""
    folder = shutil.copytree(vlm, tmp_path / "model")
    plain = "{% for m in messages %}{{ 'Q: ' + m.content }}{% endfor %}"
    template = AutoProcessor.from_pretrained(folder).chat_template
    (folder / "chat_template.jinja").unlink()
    for name, value in (("tokenizer_config.json", plain), ("processor_config.json", template)):
        config = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(config | {"chat_template": value}))
    processor = AutoProcessor.from_pretrained(folder)
    assert (processor.tokenizer.chat_template, processor.chat_template) == (plain, template)
    model = AutoModelForImageTextToText.from_pretrained(folder)
    (tokens,) = alone(model, [processor.tokenizer.encode("Q: What?")], 6)
    text = processor.decode(tokens, skip_special_tokens=True)
    rows = generated(folder, on_disk(tmp_path), "--image-column", "image")
    assert [row["completion"] for row in rows] == [*expected[0][:2], text, expected[0][3]]
    body = {"messages": user("What?"), "temperature": 0, "max_tokens": 6}
    assert choices(folder, tmp_path, body)[0]["message"]["content"] == text
    generator = ContinuousBatchGenerator(model, processor, max_new_tokens=6)
    assert next(generator.run([Request(user("What?"))])).text == expected[0][2]


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    IMAGES[0].save(tmp_path / "a.jpg", exif=exif)
    assert load_image(str(tmp_path / "a.jpg")).size == IMAGES[0].size[::-1]


ADAPTERS = {
    "LoRA": ({}, 0),
    "DoRA": ({"use_dora": True}, 0),
    "DoRA beside its base": ({"use_dora": True}, 0),
    "saved embeddings": ({"modules_to_save": ["embed_tokens", "lm_head"]}, 2),
    "adapted embeddings": ({"target_modules": ["embed_tokens", "v_proj"]}, 2),
    "padded embeddings": ({}, 64),
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_the_folder_of_an_adapter(saved_model, tokenizer, tmp_path, kind, either_path):
    (options, added), tokenizer = ADAPTERS[kind], copy.deepcopy(tokenizer)
    base, folder = AutoModelForCausalLM.from_pretrained(saved_model), tmp_path / "adapter"
    torch.manual_seed(0)
    if "beside" in kind:
        base.save_pretrained(folder)
    if added:
        tokenizer.add_tokens(["<one>", "<two>"])
        base.resize_token_embeddings(base.config.vocab_size + added, mean_resizing=False)
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=32, **options)
    model = get_peft_model(base, config).eval()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data *= 1 + torch.rand_like(weight)  # as training would
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    text, new = "row <two>" if added else "row", str(len(tokenizer) - 1)
    data = write(tmp_path / "in.jsonl", [{"instruction": text}])
    (row,) = generated(folder, data, "--logprobs")
    ids = tokenizer.encode(text)
    assert [row["token_ids"]] == alone(model, [ids], 6)
    assert row["logprobs"] == pytest.approx(teacher_forced(model, ids, row["token_ids"]), abs=1e-3)
    (choice,) = choices(
        folder, tmp_path, {"prompt": text, "max_tokens": 1, "logit_bias": {new: 100}}
    )
    assert choice["text"] == tokenizer.decode(int(new))


def test_an_adapter_that_lacks_weights_is_refused(saved_model, tmp_path):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(saved_model), LoraConfig())
    model.save_pretrained(folder := tmp_path / "adapter")
    LoraConfig(base_model_name_or_path=saved_model, target_modules=["k_proj"]).save_pretrained(
        folder
    )
    assert "missing adapter keys" in generate(folder, instructions(tmp_path, 1))
