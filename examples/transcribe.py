"""Transcribes audio files with Whisper. The pipeline needs ffmpeg to read them."""

from __future__ import annotations

import argparse

from transformers import pipeline

import hf_cb  # noqa: F401 (it adds the strategy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="of any length")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", help="by default it is detected for each file")
    arguments = parser.parse_args()
    listen = pipeline("automatic-speech-recognition", arguments.model)
    # The pipeline's default is a beam search, which stock would run.
    options = {"strategy": "continuous", "num_beams": 1, "language": arguments.language}
    results = listen(arguments.files, return_timestamps=True, generate_kwargs=options)
    for path, result in zip(arguments.files, results, strict=True):
        print(path, result["text"].strip(), sep="\t")


if __name__ == "__main__":
    main()
