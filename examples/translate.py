"""Runs each line of a text file through a text-to-text model, and prints the answers in order."""

from __future__ import annotations

import argparse

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import hf_cb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", help="a text file in UTF-8")
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--prefix", default="Translate to German: ", help="goes before each line")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    arguments = parser.parse_args()
    model = AutoModelForSeq2SeqLM.from_pretrained(arguments.model)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    generator = hf_cb.ContinuousBatchGenerator(
        model, tokenizer, max_new_tokens=arguments.max_new_tokens, num_beams=1
    )
    with open(arguments.lines, encoding="utf-8-sig") as lines:
        texts = (arguments.prefix + line.strip() for line in lines if line.strip())
        for completion in generator.run(map(hf_cb.Request, texts), ordered=True):
            print(completion.error or completion.text)


if __name__ == "__main__":
    main()
