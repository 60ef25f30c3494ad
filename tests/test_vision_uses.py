"""Images with a real processor: chats, the pipeline, GRPO, the manual, and real weights."""

import pytest
import torch
import vision
from datasets import Dataset
from PIL import Image, ImageDraw
from programs import run_here
from test_docs import snippets
from test_trl import FLAG, calls, reward  # noqa: F401
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline
from trl import GRPOConfig, GRPOTrainer

import hf_cb
from hf_cb.trl import rollout_func

TOKENIZED = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}


def drawing(colour, size=(64, 64)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((5, 5, 30, 28), fill=colour)
    return image


def chat(question, *images):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


RED, BLUE = drawing("red"), drawing("blue", (64, 32))
CHATS = [chat("What is it?", RED), chat("Hi"), chat("Which?", BLUE, RED), chat("Colour?", RED)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.save_small_smolvlm(tmp_path_factory.mktemp("smolvlm"))


def load(name):
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    return model, AutoProcessor.from_pretrained(name)


def assert_chats_as_alone(model, processor, chats):
    generator = hf_cb.ContinuousBatchGenerator(model, processor, max_new_tokens=8)
    for one, completion in zip(
        chats, generator.run(map(hf_cb.Request, chats), ordered=True), strict=True
    ):
        row = processor.apply_chat_template(one, **TOKENIZED, return_tensors="pt")
        stock = model.generate(**row, max_new_tokens=8)[0, row["input_ids"].shape[1] :]
        assert completion.tokens == stock.tolist()
        assert completion.text == processor.decode(stock, skip_special_tokens=True)
    assert generator.stats.runner == "packed"


def test_chats_with_images(folder):
    assert_chats_as_alone(*load(folder), CHATS)


@pytest.mark.slow
def test_real_weights():
    model, processor = load(vision.REAL_MODEL)
    processor.image_processor.do_image_splitting = False
    assert_chats_as_alone(model, processor, [CHATS[0], CHATS[1], CHATS[3]])


@pytest.mark.parametrize("key", ["url", "path", "image"])
def test_a_chat_cannot_name_a_file_or_an_address(folder, key):
    generator = hf_cb.ContinuousBatchGenerator(*load(folder))
    request = hf_cb.Request([{"role": "user", "content": [{"type": "image", key: "cat.png"}]}])
    with pytest.raises(ValueError, match="must hold its image, loaded"):
        generator.submit(request)


def test_a_pipelines_list_is_one_run(folder, calls):  # noqa: F811
    pipe, options = pipeline("image-text-to-text", folder), {"max_new_tokens": 6}
    stock = pipe(CHATS, return_full_text=False, generate_kwargs=options)
    assert pipe(CHATS, return_full_text=False, generate_kwargs=options | FLAG) == stock
    assert [stats.peak_batch_size for _, stats in calls] == [4] * 4


@pytest.mark.sample(1)
@pytest.mark.parametrize("uses_function", [False, True])
def test_grpo(folder, calls, tmp_path, uses_function):  # noqa: F811
    model, processor = load(folder)
    prompts = [[{"role": "user", "content": text}] for text in ("What is it?", "Why?")] * 2
    data = Dataset.from_dict({"prompt": prompts, "image": [RED, *map(drawing, ("blue", "tan", 0))]})
    options = {"max_steps": 2, "per_device_train_batch_size": 4, "num_generations": 2}
    options |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    options |= {"max_completion_length": 6, "generation_kwargs": None if uses_function else FLAG}
    GRPOTrainer(
        model,
        reward,
        GRPOConfig(str(tmp_path), **options),
        data,
        processing_class=processor,
        rollout_func=rollout_func if uses_function else None,
    ).train()
    assert len(calls) == 2
    for jobs, stats in calls:
        assert stats.runner == "packed" and all(job.prompt.media for job in jobs)
        assert stats.prefill_tokens <= sum(job.prompt.width for job in jobs) // 2


def test_the_manual_and_the_example(folder, tmp_path, capsys):
    names = {}
    exec(snippets("docs/images.md", "python")[0].replace(vision.REAL_MODEL, folder), names)
    answers = names["output"][:, names["batch"]["input_ids"].shape[1] :]
    assert names["texts"] == names["processor"].batch_decode(answers, skip_special_tokens=True)
    RED.save(path := tmp_path / "red.png")
    run_here("examples/label_pictures.py", path, "--model", folder, "--max-new-tokens", 2)
    assert capsys.readouterr().out.count(f"{path}: ") == 2


def test_the_example_of_grpo_on_images(folder, capsys):
    flags = "--model", folder, "--steps", 1, "--max-new-tokens", 3
    assert run_here("examples/train_grpo_on_images.py", *flags) is None
    assert "on the packed runner" in capsys.readouterr().out
