"""Asks a vision-language model the same questions about each of some pictures."""

from __future__ import annotations

import argparse

from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_cb

QUESTIONS = ["Describe this picture in one sentence.", "Is there a person in it?"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="+", help="image files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--questions", nargs="+", default=QUESTIONS)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    arguments = parser.parse_args()
    model = AutoModelForImageTextToText.from_pretrained(arguments.model)
    processor = AutoProcessor.from_pretrained(arguments.model)

    def request(path: str, question: str) -> hf_cb.Request:
        # With the picture first, all questions about it share one prefill.
        picture = {"type": "image", "image": Image.open(path).convert("RGB")}
        chat = [{"role": "user", "content": [picture, {"type": "text", "text": question}]}]
        return hf_cb.Request(chat, id=f"{path}: {question}")

    generator = hf_cb.ContinuousBatchGenerator(
        model, processor, max_new_tokens=arguments.max_new_tokens
    )
    requests = (request(path, q) for path in arguments.pictures for q in arguments.questions)
    for completion in generator.run(requests, ordered=True):
        print(completion.id, completion.error or completion.text, sep="\t")


if __name__ == "__main__":
    main()
